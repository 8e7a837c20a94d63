// Hands attention's launches to a Python object in place of the GPU, so that tests can compute
// them.
#pragma once

#include <pybind11/pybind11.h>

#include "torch/attention_kernels.h"

namespace sgemm {

// The object has a method for each function in attention/attention.h. A struct becomes a dict, and
// Heads a tuple of the address and the strides.
class AttentionStandIn final : public AttentionKernels {
 public:
  explicit AttentionStandIn(pybind11::handle object) : object_(object) {}

  bool beats_torch(const attention::Problem& p, bool torch_fuses, c10::Device) const override {
    const pybind11::gil_scoped_acquire gil;
    return object_.attr("beats_torch")(to_dict(p), torch_fuses).cast<bool>();
  }

  bool is_faster_unfused(const attention::Problem& p, c10::Device) const override {
    const pybind11::gil_scoped_acquire gil;
    return object_.attr("is_faster_unfused")(to_dict(p)).cast<bool>();
  }

  void with_random_numbers(int64_t count, c10::Device, UseGenerator use) const override {
    const pybind11::gil_scoped_acquire gil;
    const auto [seed, offset] = object_.attr("draw")(count).cast<std::pair<uint64_t, uint64_t>>();
    use({seed}, {offset});
  }

  size_t workspace_bytes(const attention::Problem& p, bool is_backward,
                         c10::Device) const override {
    const pybind11::gil_scoped_acquire gil;
    const pybind11::object bytes = object_.attr("workspace_bytes")(to_dict(p), is_backward);
    // The CPU's allocator never raises the error of a full GPU, so None stands for it.
    TORCH_CHECK_WITH(OutOfMemoryError, !bytes.is_none(), "the stand-in has no room");
    return bytes.cast<size_t>();
  }

  void launch(const AttentionLaunch& launch, c10::Device) const override {
    using namespace pybind11::literals;
    const pybind11::gil_scoped_acquire gil;
    constexpr const char* kMethods[] = {"forward", "backward_split", "query_gradients",
                                        "key_gradients", "dropout_mask"};
    const auto& [out, q, k, v] = launch.gradients;
    const auto& [first_head, heads, first_query, queries, logits, pitch] = launch.window;
    object_.attr(kMethods[static_cast<int>(launch.step)])(
        to_dict(launch.problem), "grad"_a = to_tuple(out), "dq"_a = to_tuple(q),
        "dk"_a = to_tuple(k), "dv"_a = to_tuple(v),
        "window"_a = pybind11::make_tuple(first_head, heads, first_query, queries),
        "logits"_a = address(logits), "pitch"_a = pitch, "kept"_a = address(launch.kept),
        "workspace"_a = address(launch.workspace));
  }

 private:
  static uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

  template <class T>
  static pybind11::tuple to_tuple(const attention::Heads<T>& x) {
    return pybind11::make_tuple(address(x.data), x.batch_stride, x.head_stride, x.row_stride,
                                x.col_stride);
  }

  static pybind11::dict to_dict(const attention::Problem& p) {
    using namespace pybind11::literals;
    return pybind11::dict(
        "batch"_a = p.batch, "heads"_a = p.heads, "kv_heads"_a = p.kv_heads,
        "queries"_a = p.queries, "keys"_a = p.keys, "head_size"_a = p.head_size,
        "value_size"_a = p.value_size, "scale"_a = p.scale, "is_causal"_a = p.is_causal,
        "q"_a = to_tuple(p.q), "k"_a = to_tuple(p.k), "v"_a = to_tuple(p.v),
        "bias"_a = to_tuple(p.bias), "allowed"_a = to_tuple(p.allowed), "out"_a = to_tuple(p.out),
        "log_sums"_a = to_tuple(p.log_sums), "kept_log_sums"_a = p.kept_log_sums,
        "dropout_p"_a = p.dropout.probability, "seed"_a = p.dropout.seed.get(),
        "offset"_a = p.dropout.offset.get(), "first_head"_a = p.dropout.first_head,
        "heads_per_batch"_a = p.dropout.heads_per_batch);
  }

  pybind11::handle object_;
};

}  // namespace sgemm
