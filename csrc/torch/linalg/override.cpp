// Our solvers in front of aten's, for enable() and for calls by name.
#include "torch/common/torch_private.h"
#include "torch/linalg/calls.h"

namespace sgemm {
namespace {

// With the batch sizes of the result.
Tensor broadcast(const Tensor& x, const SolverCall& call) {
  c10::DimVector sizes = result_sizes(call);
  sizes.end()[-2] = x.size(-2), sizes.end()[-1] = x.size(-1);
  return x.expand(sizes);
}

template <class Result, class Run>
Result route_solver(const Route<Result>& route, const SolverCall& call, const Run& run) {
  const Tensor& out = call.out;
  const bool is_in_place = out.defined() && (out.is_alias_of(call.a) || out.is_alias_of(call.b));
  return route([&] { return judge(call, route); }, run, is_in_place);
}

std::tuple<Tensor, Tensor> run_cholesky(const SolverCall& call, bool upper, bool check_errors) {
  const Tensor& a = call.a;
  const at::IntArrayRef batch_sizes = a.sizes().slice(0, a.dim() - 2);
  const Tensor info = at::empty(batch_sizes, a.options().dtype(at::kInt));
  const Tensor factor = linalg::cholesky(a, upper, call.out, info);
  if (call.info.defined()) call.info.resize_(batch_sizes).copy_(info);
  if (check_errors) torch_private::raise_if_failed(info, "linalg.cholesky_ex", a.dim() == 2);
  return {factor, info};
}

Tensor run_solve(const SolverCall& call, bool upper, bool unitriangular) {
  return linalg::solve_triangular(broadcast(call.a.resolve_neg(), call),
                                  broadcast(call.b.resolve_neg(), call), upper, call.left,
                                  unitriangular, call.out);
}

using TwoResults = std::tuple<Tensor, Tensor>;
using TwoOutputs = std::tuple<Tensor&, Tensor&>;

TwoResults cholesky(const Route<TwoResults>& route, const Tensor& a, bool upper, bool checks) {
  const SolverCall call{a, a};
  return route_solver(route, call, [&] { return run_cholesky(call, upper, checks); });
}

TwoOutputs cholesky_out(const Route<TwoOutputs>& route, const Tensor& a, bool upper, bool checks,
                        Tensor& out, Tensor& info) {
  const SolverCall call{a, a, out, info};
  return route_solver(route, call, [&] {
    run_cholesky(call, upper, checks);
    return TwoOutputs(out, info);
  });
}

Tensor solve(const Route<Tensor>& route, const Tensor& a, const Tensor& b, bool upper, bool left,
             bool unit) {
  const SolverCall call{a, b, {}, {}, left};
  return route_solver(route, call, [&] { return run_solve(call, upper, unit); });
}

Tensor& solve_out(const Route<Tensor&>& route, const Tensor& a, const Tensor& b, bool upper,
                  bool left, bool unit, Tensor& out) {
  const SolverCall call{a, b, out, {}, left};
  return route_solver(route, call, [&]() -> Tensor& {
    run_solve(call, upper, unit);
    return out;
  });
}

Tensor solve_factored(const Route<Tensor>& route, const Tensor& b, const Tensor& a, bool upper) {
  const SolverCall call{a, b};
  return route_solver(route, call, [&] {
    return linalg::cholesky_solve(broadcast(a, call), broadcast(b, call), upper);
  });
}

Tensor invert(const Route<Tensor>& route, const Tensor& a, bool upper) {
  return route_solver(route, {a, a}, [&] { return linalg::cholesky_inverse(a, upper, {}); });
}

Tensor& invert_out(const Route<Tensor&>& route, const Tensor& a, bool upper, Tensor& out) {
  return route_solver(route, {a, a, out}, [&]() -> Tensor& {
    linalg::cholesky_inverse(a, upper, out);
    return out;
  });
}

constexpr Line solver_line(const char* name) { return {name, kNeedsAuto, kNoWorkspace, true}; }

}  // namespace

void override_solvers() {
  static const Line factors = solver_line("cholesky"), triangles = solver_line("solve_triangular"),
                    factored = solver_line("cholesky_solve"),
                    inverses = solver_line("cholesky_inverse");
  override_op("linalg_cholesky_ex", factors, cholesky);
  override_op("linalg_cholesky_ex.L", factors, cholesky_out);
  override_op("linalg_solve_triangular", triangles, solve);
  override_op("linalg_solve_triangular.out", triangles, solve_out);
  override_op("_cholesky_solve_helper", factored, solve_factored);
  override_op("cholesky_inverse", inverses, invert);
  override_op("cholesky_inverse.out", inverses, invert_out);
  override_lu();
  override_qr();
}

}  // namespace sgemm
