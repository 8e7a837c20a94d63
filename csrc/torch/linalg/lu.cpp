// LU in front of aten's. torch's solve, inv, det and lu call the out forms of these two ops.
#include "plan/decompositions.h"
#include "torch/common/torch_private.h"
#include "torch/linalg/calls.h"

namespace sgemm {
namespace linalg {
namespace {

template <class Result, class... Outs>
Result lu_factor(const Route<Result>& route, const Tensor& a, bool pivot, bool check_errors,
                 Outs&... outs) {
  if (a.dim() < 2) return route.pass_on();
  const int64_t rows = a.size(-2), cols = a.size(-1), order = std::min(rows, cols);
  const auto fits = [&](const Device& share) { return rows <= most_lu_rows(share); };
  return route_results(
      route, {a},
      {ResultShape::matrices(a, rows, cols), ResultShape::like(a, {order}, at::kInt),
       ResultShape::like(a, {}, at::kInt)},
      [&] { return pivot ? judge(Decomposition::kLu, a, fits) : "pivot is False"; },
      [&](const Tensor& lu, const Tensor& pivots, const Tensor& info) {
        copy_part(a, lu, Part::kAll);
        const Pivots swaps{pivots.mutable_data_ptr<int>(), order};
        factor(Lu{info.numel(), rows, cols, view_of(lu), swaps, info.zero_().data_ptr<int>()},
               steps_on({&lu, &pivots, &info}));
        if (!check_errors) return;
        torch_private::raise_if_failed(info, "torch.linalg.lu_factor_ex", a.dim() == 2);
      },
      outs...);
}

// A copy, unless one stride steps through x's matrices as it is broadcast to the batch of `like`.
Tensor in_one_run(const Tensor& x, const Tensor& like) {
  if (batch_stride_of(x, like.sizes())) return x;
  return x.expand(ResultShape::like(like, {x.size(-2), x.size(-1)}).sizes).contiguous();
}

// X A = B is A^T X^T = B^T.
template <class Result, class... Outs>
Result lu_solve(const Route<Result>& route, const Tensor& lu, const Tensor& pivots, const Tensor& b,
                bool left, bool adjoint, Outs&... outs) {
  const SolverCall call{lu, b, left};
  const auto judge_call = [&] {
    if (const Reason reason = judge(call, route)) return reason;
    const bool are_pivots = pivots.scalar_type() == at::kInt && pivots.device() == lu.device();
    return are_pivots && pivots.sizes() == lu.sizes().slice(0, lu.dim() - 1) ? kTaken : kUnusual;
  };
  const auto work = [&](const Tensor& result) {
    const Tensor x = transposed_if(!left, result), factors = in_one_run(lu, x);
    const Tensor rows = in_one_run(pivots.contiguous().unsqueeze(-2), x);
    copy_part(b.expand_as(result), result, Part::kAll);
    solve_lu({count_matrices(x), x.size(-2), x.size(-1), as_input(view_of(factors, x)), view_of(x)},
             {const_cast<int*>(rows.const_data_ptr<int>()), *batch_stride_of(rows, x.sizes())},
             adjoint == left, steps_on({&x, &factors, &rows}));
  };
  return route_results(route, {b, lu, pivots}, {{result_sizes(call), at::kFloat, left}}, judge_call,
                       work, outs...);
}

}  // namespace
}  // namespace linalg

void override_lu() {
  static const Line factors{"lu_factor"}, solutions{"lu_solve"};
  using T = Tensor;
  override_op("linalg_lu_factor_ex", factors, linalg::lu_factor<std::tuple<T, T, T>>);
  override_op("linalg_lu_factor_ex.out", factors,
              linalg::lu_factor<std::tuple<T&, T&, T&>, T, T, T>);
  override_op("linalg_lu_solve", solutions, linalg::lu_solve<T>);
  override_op("linalg_lu_solve.out", solutions, linalg::lu_solve<T&, T>);
}

}  // namespace sgemm
