// Each Launch as Python sees it: a namespace of its fields, whose `kind` names the stand-in for it.
// A view is a tuple of its address and its strides, in the order in which C++ has them.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "torch/common/backend.h"

namespace sgemm {

inline uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

namespace records {

using namespace pybind11::literals;
using pybind11::object;

template <class... Fields>
object record(const char* kind, Fields... fields) {
  static const object& type =
      *new object(pybind11::module_::import("types").attr("SimpleNamespace"));
  return type("kind"_a = kind, std::move(fields)...);
}

template <class T>
auto view(const View<T>& x) {
  return std::tuple(address_of(x.data), x.row_stride, x.col_stride, x.batch_stride);
}

template <class T>
auto view(const attention::Heads<T>& x) {
  return std::tuple(address_of(x.data), x.batch_stride, x.head_stride, x.row_stride, x.col_stride);
}

inline auto view(const conv::Strided& x) {
  return std::tuple(address_of(x.data), x.outer_stride, x.channel_stride, x.strides[0],
                    x.strides[1], x.strides[2]);
}

inline auto view(const linalg::Pivots& x) { return std::pair(address_of(x.data), x.batch_stride); }

inline object of(const ProductLaunch& x) {
  return record("product", "problem"_a = Problem(x.problem), "kernel"_a = x.plan.kernel->name);
}

inline object of(const GroupedLaunch& x) {
  const GroupedProblem& p = x.problem;
  return record("groups", "cuts_k"_a = p.axis == GroupedAxis::kDepth, "groups"_a = p.groups,
                "m"_a = p.m, "n"_a = p.n, "k"_a = p.k, "ends"_a = address_of(p.ends),
                "a"_a = view(p.a), "b"_a = view(p.b), "d"_a = view(p.d),
                "kernel"_a = x.plan.kernel->name);
}

inline object of(const AttentionLaunch& x) {
  constexpr const char* kSteps[] = {"forward", "backward_split", "query_gradients", "key_gradients",
                                    "dropout_mask"};
  const attention::Problem& p = x.problem;
  const attention::Window& w = x.window;
  return record(
      "attention", "step"_a = kSteps[static_cast<int>(x.step)], "batch"_a = p.batch,
      "heads"_a = p.heads, "kv_heads"_a = p.kv_heads, "queries"_a = p.queries, "keys"_a = p.keys,
      "head_size"_a = p.head_size, "value_size"_a = p.value_size, "scale"_a = p.scale,
      "is_causal"_a = p.is_causal, "q"_a = view(p.q), "k"_a = view(p.k), "v"_a = view(p.v),
      "bias"_a = view(p.bias), "allowed"_a = view(p.allowed), "out"_a = view(p.out),
      "log_sums"_a = view(p.log_sums), "kept_log_sums"_a = p.kept_log_sums,
      "starts"_a = std::pair(address_of(p.packing.query_starts), address_of(p.packing.key_starts)),
      "aligns_ends"_a = p.packing.aligns_ends, "dropout_p"_a = p.dropout.probability,
      "seed"_a = p.dropout.seed.get(), "offset"_a = p.dropout.offset.get(),
      "first_head"_a = p.dropout.first_head, "heads_per_batch"_a = p.dropout.heads_per_batch,
      "grad"_a = view(x.gradients.out), "dq"_a = view(x.gradients.q), "dk"_a = view(x.gradients.k),
      "dv"_a = view(x.gradients.v),
      "window"_a = std::tuple(w.first_head, w.heads, w.first_query, w.queries),
      "logits"_a = address_of(w.logits), "pitch"_a = w.pitch, "kept"_a = address_of(x.kept));
}

inline object of(const ConvolutionLaunch& x) {
  constexpr const char* kResults[] = {"output", "input", "weight"};
  const conv::Problem& p = x.problem;
  std::vector<object> axes;
  for (const conv::Axis& a : p.axes) {
    axes.push_back(record("axis", "inputs"_a = a.inputs, "outputs"_a = a.outputs, "taps"_a = a.taps,
                          "stride"_a = a.stride, "padding"_a = a.padding,
                          "dilation"_a = a.dilation));
  }
  return record("convolution", "result"_a = kResults[static_cast<int>(p.result)],
                "batch"_a = p.batch, "groups"_a = p.groups, "in_channels"_a = p.in_channels,
                "out_channels"_a = p.out_channels, "axes"_a = axes, "input"_a = view(p.input),
                "weight"_a = view(p.weight), "output"_a = view(p.output),
                "bias"_a = std::pair(address_of(p.bias), p.bias_stride), "cap"_a = x.workspace_cap);
}

inline object of(const TransposeLaunch& x) {
  return record("transpose", "source"_a = view(x.from), "target"_a = address_of(x.to),
                "batch"_a = x.batch, "rows"_a = x.rows, "cols"_a = x.cols);
}

inline object of(const AddLaunch& x) {
  return record("add", "a"_a = address_of(x.a), "b"_a = address_of(x.b),
                "sum"_a = address_of(x.sum), "count"_a = x.count);
}

inline object of(const ComplexBlocks& x) {
  return record("complex_blocks", "batch"_a = x.batch, "rows"_a = x.rows, "cols"_a = x.cols,
                "entries"_a = view(x.entries), "blocks"_a = address_of(x.blocks), "c"_a = x.c,
                "t"_a = x.t, "makes_blocks"_a = x.makes_blocks);
}

inline object of(const Lift& x) {
  return record("lift", "batch"_a = x.batch, "rows"_a = x.rows, "cols"_a = x.cols,
                "points"_a = view(x.points), "lifted"_a = address_of(x.lifted),
                "is_left"_a = x.is_left);
}

inline object of(const linalg::System& x) {
  return record("substitute", "batch"_a = x.batch, "order"_a = x.order, "columns"_a = x.columns,
                "triangle"_a = view(x.triangle), "x"_a = view(x.x), "is_upper"_a = x.is_upper,
                "has_unit_diagonal"_a = x.has_unit_diagonal);
}

inline object of(const linalg::Factoring& x) {
  return record("factor", "batch"_a = x.batch, "order"_a = x.order, "matrix"_a = view(x.matrix),
                "info"_a = address_of(x.info), "first_row"_a = x.first_row);
}

inline object of(const linalg::Copy& x) {
  return record("copy", "batch"_a = x.batch, "rows"_a = x.rows, "cols"_a = x.cols,
                "source"_a = view(x.from), "target"_a = view(x.to),
                "part"_a = static_cast<int>(x.part), "info"_a = address_of(x.info));
}

inline object of(const linalg::LuPanel& x) {
  return record("lu_panel", "batch"_a = x.batch, "rows"_a = x.rows, "first"_a = x.first,
                "cols"_a = x.cols, "matrix"_a = view(x.matrix), "pivots"_a = view(x.pivots),
                "info"_a = address_of(x.info));
}

inline object of(const linalg::RowSwaps& x) {
  return record("row_swaps", "batch"_a = x.batch, "rows"_a = x.rows, "columns"_a = x.columns,
                "x"_a = view(x.x), "pivots"_a = view(x.pivots), "first"_a = x.first,
                "end"_a = x.end, "is_backward"_a = x.is_backward);
}

inline object of(const linalg::QrPanel& x) {
  return record("qr_panel", "batch"_a = x.batch, "rows"_a = x.rows, "first"_a = x.first,
                "cols"_a = x.cols, "matrix"_a = view(x.matrix), "r"_a = view(x.r),
                "taus"_a = view(x.taus), "triangle"_a = view(x.triangle));
}

}  // namespace records

inline pybind11::object record_of(const Launch& launch) {
  return std::visit([](const auto& x) { return records::of(x); }, launch);
}

}  // namespace sgemm
