#include "torch/linalg/calls.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>

#include "torch/common/enable.h"
#include "torch/common/overlap.h"

namespace sgemm {
namespace {

constexpr Reason kTooTall = "a panel has more rows than the GPU's registers hold";

// The fewest matrices that for_each_run() may visit at once. `sizes` are the result's.
int64_t shortest_run(const SolverCall& call, at::IntArrayRef sizes) {
  const at::IntArrayRef batch_sizes = sizes.slice(0, sizes.size() - 2);
  const bool is_one_run = batch_stride_of(call.a, sizes) && batch_stride_of(call.b, sizes);
  return is_one_run ? c10::multiply_integers(batch_sizes)
                    : *std::max_element(batch_sizes.begin(), batch_sizes.end());
}

// With more right-hand sides, cuBLAS's batched solver overflows a grid, and is silently wrong.
bool torch_is_wrong(const linalg::Sizes& s) { return s.batch > 1 && s.columns > 8 * 65535; }

// What holds whichever is faster.
Reason judge_without_contest(std::initializer_list<int64_t> sizes, const Device& facts,
                             bool is_by_name) {
  if (const Reason reason = judge_gpu(facts, linalg::kNeeds)) return reason;
  if (const Reason reason = is_by_name ? kTaken : judge_tf32()) return reason;
  return std::min(sizes) == 0 || std::max(sizes) > INT32_MAX ? kEmptyOrHuge : kTaken;
}

c10::DimVector swapped_if(bool condition, c10::DimVector sizes) {
  if (condition) std::swap(sizes.end()[-1], sizes.end()[-2]);
  return sizes;
}

}  // namespace

c10::DimVector result_sizes(const SolverCall& call) {
  const at::IntArrayRef a = call.a.sizes(), b = call.b.sizes();
  if (a.size() < 2 || b.size() < 2 || a.back() != a.end()[-2] ||
      a.back() != b.end()[call.left ? -2 : -1]) {
    return {};
  }
  const at::IntArrayRef a_batch = a.slice(0, a.size() - 2), b_batch = b.slice(0, b.size() - 2);
  if (!at::are_expandable(a_batch, b_batch)) return {};
  c10::DimVector sizes = at::infer_size_dimvector(a_batch, b_batch);
  sizes.append(b.end() - 2, b.end());
  return sizes;
}

Reason judge(const SolverCall& call, const Attempt& attempt) {
  const Tensor& a = call.a;
  if (a.scalar_type() != at::kFloat || call.b.scalar_type() != at::kFloat) return kNotFloat32;
  const c10::DimVector sizes = result_sizes(call);
  if (sizes.empty() || call.b.device() != a.device()) return kUnusual;
  const Device& facts = backend().facts(a.device());
  const int64_t batch = c10::multiply_integers(sizes.begin(), sizes.end() - 2), order = a.size(-1);
  const int64_t columns = call.b.size(call.left ? -1 : -2);
  const Reason reason = judge_without_contest({batch, order, columns}, facts, attempt.is_by_name);
  if (reason) return reason;
  const linalg::Sizes whole{batch, order, columns, shortest_run(call, sizes)};
  if (torch_is_wrong(whole)) return kTaken;
  if (!has_fast_tensor_cores(facts)) return kSlowTensorCores;
  const bool is_won =
      linalg::beats_torch(whole, facts) &&
      (attempt.is_by_name || is_measured(Op::kSolver, facts) || is_clear_win(whole, facts));
  return backend().decide(Decision::kTake, is_won) ? kTaken : why_lost(Op::kSolver, facts);
}

Reason judge(linalg::Decomposition decomposition, const Tensor& a,
             c10::function_ref<bool(const Device&)> fits) {
  if (a.scalar_type() != at::kFloat) return kNotFloat32;
  const Device& facts = backend().facts(a.device());
  const linalg::Matrices m{c10::multiply_integers(a.sizes().slice(0, a.dim() - 2)), a.size(-2),
                           a.size(-1)};
  const Reason reason = judge_without_contest({m.batch, m.rows, m.cols}, facts, false);
  if (reason) return reason;
  const bool is_won = linalg::beats_torch(decomposition, m, facts) &&
                      (is_measured(Op::kSolver, facts) || is_clear_win(decomposition, m, facts));
  if (!backend().decide(Decision::kTake, is_won)) return why_lost(Op::kSolver, facts);
  return fits(Stream({&a}).context().device) ? kTaken : kTooTall;
}

bool may_take_solver(int64_t order, int64_t columns) {
  const linalg::Sizes batch{2, order, columns, 2};
  return torch_is_wrong(batch) || backend().decide(Decision::kTake, linalg::beats_torch(batch));
}

ResultShape ResultShape::like(const Tensor& a, at::IntArrayRef last, at::ScalarType dtype) {
  c10::DimVector sizes(a.sizes().slice(0, a.dim() - 2));
  sizes.append(last.begin(), last.end());
  return {sizes, dtype};
}

ResultShape ResultShape::matrices(const Tensor& a, int64_t rows, int64_t cols) {
  return {like(a, {rows, cols}).sizes, at::kFloat, true};
}

bool ResultShape::suits(const Tensor& out, c10::Device device) const {
  return !out.defined() || (out.scalar_type() == dtype && out.device() == device &&
                            (out.numel() == 0 || (out.sizes() == sizes && !overlaps_itself(out))));
}

Tensor ResultShape::allocate(const Tensor& like) const {
  const Tensor x = at::empty(swapped_if(is_by_columns, sizes), like.options().dtype(dtype));
  if (is_by_columns) x.transpose_(-2, -1);
  return x;
}

Tensor ResultShape::place_for(const Tensor& out, at::TensorList inputs) const {
  if (!out.defined()) return allocate(inputs[0]);
  if (out.numel() == 0) {
    out.resize_(swapped_if(is_by_columns, sizes));
    if (is_by_columns) out.transpose_(-2, -1);
  }
  if (!out.sizes().equals(sizes)) return allocate(out);  // it was given for another result too
  stop_sharing(out);
  const auto is_safe = [&](const Tensor& input) {
    return (&input == inputs.begin() && is_same_view(input, out)) || !overlap(out, input);
  };
  const bool fits = takes_any_strides ? batch_stride_of(out, sizes).has_value()
                                      : linalg::transposed_if(is_by_columns, out).is_contiguous();
  return fits && !out.is_neg() && std::all_of(inputs.begin(), inputs.end(), is_safe)
             ? out
             : allocate(out);
}

bool is_any_alias(at::TensorList outs, at::TensorList inputs) {
  return std::find_first_of(outs.begin(), outs.end(), inputs.begin(), inputs.end(),
                            std::mem_fn(&Tensor::is_alias_of)) != outs.end();
}

}  // namespace sgemm
