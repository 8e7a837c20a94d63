// Our solvers in front of aten's, for enable() and for calls by name.
#include <ATen/ExpandUtils.h>

#include "plan/costs/choices.h"
#include "torch/common/enable.h"
#include "torch/common/route.h"
#include "torch/common/torch_private.h"
#include "torch/linalg/lowering.h"

namespace sgemm {
namespace {

// A call of any of the solvers. One that has no right-hand sides has `a` for `b`.
struct SolverCall {
  const Tensor &a, &b;
  Tensor out = {}, info = {};
  bool left = true;
};

// Empty if torch would refuse the operands.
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

bool is_valid_output(const Tensor& out, at::IntArrayRef sizes, at::ScalarType dtype) {
  return !out.defined() || (out.scalar_type() == dtype &&
                            (out.numel() == 0 || (out.sizes() == sizes && !overlaps_itself(out))));
}

// With the batch sizes of the result.
Tensor broadcast(const Tensor& x, const SolverCall& call) {
  c10::DimVector sizes = result_sizes(call);
  sizes.end()[-2] = x.size(-2), sizes.end()[-1] = x.size(-1);
  return x.expand(sizes);
}

// The fewest matrices that for_each_run() may visit at once. `sizes` are the result's.
int64_t shortest_run(const SolverCall& call, at::IntArrayRef sizes) {
  const at::IntArrayRef batch_sizes = sizes.slice(0, sizes.size() - 2);
  for (const Tensor* x : {&call.a, &call.b, &call.out}) {
    if (x->defined() && x->numel() > 0 && !batch_stride_of(*x, sizes)) {
      return *std::max_element(batch_sizes.begin(), batch_sizes.end());
    }
  }
  return c10::multiply_integers(batch_sizes);
}

// With more right-hand sides, cuBLAS's batched solver overflows a grid, and is silently wrong.
bool torch_is_wrong(const linalg::Sizes& s) { return s.batch > 1 && s.columns > 8 * 65535; }

// kTaken, or why the call is left to torch, which refuses an invalid one in its own words.
Reason judge(const SolverCall& call, const Attempt& attempt) {
  const Tensor& a = call.a;
  if (a.scalar_type() != at::kFloat || call.b.scalar_type() != at::kFloat) {
    return kNotFloat32;
  }
  for (const Tensor* x : {&a, &call.b, &call.out, &call.info}) {
    if (x->defined() && x->device() != a.device()) return kUnusual;
  }
  const c10::DimVector sizes = result_sizes(call);
  if (sizes.empty()) return kUnusual;
  const at::IntArrayRef batch_sizes(sizes.data(), sizes.size() - 2);
  if (!is_valid_output(call.out, sizes, at::kFloat) ||
      !is_valid_output(call.info, batch_sizes, at::kInt)) {
    return kUnusual;
  }
  const Device& facts = backend().facts(a.device());
  if (const Reason reason = judge_gpu(facts, linalg::kNeeds)) return reason;
  if (!attempt.is_by_name) {
    if (const Reason reason = judge_tf32()) return reason;
  }
  const int64_t batch = c10::multiply_integers(batch_sizes);
  const int64_t columns = call.b.size(call.left ? -1 : -2);
  const auto [least, most] = std::minmax({batch, a.size(-1), columns});
  if (least == 0 || most > INT32_MAX) return kEmptyOrHuge;
  const linalg::Sizes whole{batch, a.size(-1), columns, shortest_run(call, sizes)};
  if (torch_is_wrong(whole)) return kTaken;
  if (!has_fast_tensor_cores(facts)) return kSlowTensorCores;
  const bool is_won =
      linalg::beats_torch(whole, facts) &&
      (attempt.is_by_name || is_measured(Op::kSolver, facts) || is_clear_win(whole, facts));
  return backend().decide(Decision::kTake, is_won) ? kTaken : why_lost(Op::kSolver, facts);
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

bool may_take_solver(int64_t order, int64_t columns) {
  const linalg::Sizes batch{2, order, columns, 2};
  return torch_is_wrong(batch) || backend().decide(Decision::kTake, linalg::beats_torch(batch));
}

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
}

}  // namespace sgemm
