// Cholesky and triangular solves in front of aten's, for enable() and for calls by name. Each works
// in its result, so it needs no memory but its products' workspace.
#include "torch/common/torch_private.h"
#include "torch/linalg/calls.h"

namespace sgemm {
namespace linalg {
namespace {

ResultShape shape_of(const SolverCall& call) {
  return {result_sizes(call), at::kFloat, /*is_by_columns=*/true, /*takes_any_strides=*/true};
}

// With the batch sizes of the result. torch leaves solve_triangular its lazy negations.
Tensor broadcast(const Tensor& x, const Tensor& result) {
  return x.resolve_neg().expand(ResultShape::like(result, {x.size(-2), x.size(-1)}).sizes);
}

template <class Result, class... Outs>
Result cholesky(const Route<Result>& route, const Tensor& a, bool upper, bool check_errors,
                Outs&... outs) {
  if (a.dim() < 2) return route.pass_on();
  const SolverCall call{a, a};
  const auto work = [&](const Tensor& x, const Tensor& info) {
    const Tensor lower = transposed_if(upper, x);
    copy_part(transposed_if(upper, a), lower, Part::kLower);
    factor(Factoring{info.numel(), a.size(-1), view_of(lower), info.zero_().data_ptr<int>()},
           steps_on({&x, &info}));
    if (check_errors) torch_private::raise_if_failed(info, "linalg.cholesky_ex", a.dim() == 2);
  };
  return route_results(
      route, {a}, {shape_of(call), ResultShape::like(a, {}, at::kInt)},
      [&] { return judge(call, route); }, work, outs...);
}

// X A = B is A^T X^T = B^T.
template <class Result, class... Outs>
Result solve_triangular(const Route<Result>& route, const Tensor& a, const Tensor& b, bool upper,
                        bool left, bool unitriangular, Outs&... outs) {
  const SolverCall call{a, b, left};
  const auto work = [&](const Tensor& x) {
    const Tensor triangle = transposed_if(!left, broadcast(a, x));
    copy_part(broadcast(b, x), x, Part::kAll);
    run(solve, triangle, transposed_if(!left, x), upper == left, unitriangular);
  };
  return route_results(
      route, {b, a}, {shape_of(call)}, [&] { return judge(call, route); }, work, outs...);
}

Tensor cholesky_solve(const Route<Tensor>& route, const Tensor& b, const Tensor& a, bool upper) {
  const SolverCall call{a, b};
  const auto work = [&](const Tensor& x) {
    copy_part(broadcast(b, x), x, Part::kAll);
    run(solve_factored, transposed_if(upper, broadcast(a, x)), x, false, false);
  };
  return route_results(route, {b, a}, {shape_of(call)}, [&] { return judge(call, route); }, work);
}

// It reads `a` to the end, and so names it as the second input too.
template <class Result, class... Outs>
Result cholesky_inverse(const Route<Result>& route, const Tensor& a, bool upper, Outs&... outs) {
  const SolverCall call{a, a};
  const auto work = [&](const Tensor& x) {
    x.zero_().diagonal(0, -2, -1).fill_(1);
    run(invert_factored, transposed_if(upper, a), x, false, false);
  };
  return route_results(
      route, {a, a}, {shape_of(call)}, [&] { return judge(call, route); }, work, outs...);
}

constexpr Line solver_line(const char* name) { return {name, kNeedsAuto, kNoWorkspace, true}; }

}  // namespace
}  // namespace linalg

void override_solvers() {
  using namespace linalg;
  using T = Tensor;
  static const Line factors = solver_line("cholesky"), triangles = solver_line("solve_triangular"),
                    factored = solver_line("cholesky_solve"),
                    inverses = solver_line("cholesky_inverse");
  override_op("linalg_cholesky_ex", factors, cholesky<std::tuple<T, T>>);
  override_op("linalg_cholesky_ex.L", factors, cholesky<std::tuple<T&, T&>, T, T>);
  override_op("linalg_solve_triangular", triangles, solve_triangular<T>);
  override_op("linalg_solve_triangular.out", triangles, solve_triangular<T&, T>);
  override_op("_cholesky_solve_helper", factored, cholesky_solve);
  override_op("cholesky_inverse", inverses, cholesky_inverse<T>);
  override_op("cholesky_inverse.out", inverses, cholesky_inverse<T&, T>);
}

}  // namespace sgemm
