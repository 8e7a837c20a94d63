// Our solvers in front of aten's, for enable() and for calls by name. Like the products' overrides
// they are registered for BackendSelect, so torch's own rules for autograd, vmap and tracing serve.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_cholesky_solve_helper_ops.h>
#include <ATen/ops/_linalg_check_errors.h>
#include <ATen/ops/cholesky_inverse_ops.h>
#include <ATen/ops/linalg_cholesky_ex_ops.h>
#include <ATen/ops/linalg_solve_triangular_ops.h>
#include <torch/library.h>

#include <atomic>
#include <mutex>

#include "torch/gpu.h"
#include "torch/outcomes.h"
#include "torch/scoped.h"
#include "torch/solver_hooks.h"
#include "torch/solver_lowering.h"
#include "torch/switch.h"

namespace sgemm {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using linalg::Steps;

std::atomic<int64_t> forced_leaf_order{0};
thread_local bool is_by_name = false;
thread_local const Steps* intercepted_steps = nullptr;

Steps gpu_steps([[maybe_unused]] c10::Device device) {
#ifdef SGEMM_WITHOUT_CUDA
  return {};
#else
  const auto on_gpu = [device](auto* launcher) {
    return [=](const auto& step) {
      with_gpu_context(device, [&](const Context& context) { launcher(step, context); });
    };
  };
  const auto multiply = [device](Problem p, linalg::Sums sums) {
    // Tensor cores sum in short chunks, and "invariant" always runs on them.
    const bool avoids_fma =
        sums == linalg::Sums::kShort &&
        remembered_plan({p}, gpu_facts(device)).kernel->arithmetic == Arithmetic::kFloat32;
    run_on_gpu(p, {avoids_fma ? Policy::kInvariant : Policy::kAuto}, device);
  };
  return {multiply, on_gpu(linalg::launch_substitution), on_gpu(linalg::launch_cholesky),
          on_gpu(linalg::launch_copy)};
#endif
}

Steps steps_for(c10::Device device) {
  Steps steps = device.is_cuda() ? gpu_steps(device) : *intercepted_steps;
  if (const int64_t order = forced_leaf_order) steps.leaf_order = order;
  return steps;
}

enum class Solver { kCholesky, kTriangular, kFactored, kInverse };

// A call of any of the solvers. One that has no right-hand sides has `a` for `b`.
struct SolverCall {
  Solver solver;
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

// kTaken, or why the call is left to torch, which refuses an invalid one in its own words.
Outcome judge(const SolverCall& call) {
  const Tensor& a = call.a;
  if (a.scalar_type() != at::kFloat || call.b.scalar_type() != at::kFloat) {
    return Outcome::kNotFloat32;
  }
  for (const Tensor* x : {&a, &call.b, &call.out, &call.info}) {
    if (x->defined() && x->device() != a.device()) return Outcome::kUnusual;
  }
  const c10::DimVector sizes = result_sizes(call);
  if (sizes.empty()) return Outcome::kUnusual;
  const at::IntArrayRef batch_sizes(sizes.data(), sizes.size() - 2);
  if (!is_valid_output(call.out, sizes, at::kFloat) ||
      !is_valid_output(call.info, batch_sizes, at::kInt)) {
    return Outcome::kUnusual;
  }
  if (a.is_cuda() ? !gpu_facts(a.device()).has_wgmma : !intercepted_steps) return Outcome::kNoWgmma;
  if (!is_by_name && user_allows_tf32()) {
    warn_of_tf32();
    return Outcome::kTf32;
  }
  const int64_t batch = c10::multiply_integers(batch_sizes);
  const int64_t columns = call.b.size(call.left ? -1 : -2);
  const auto [least, most] = std::minmax({batch, a.size(-1), columns});
  if (least == 0 || most > INT32_MAX) return Outcome::kEmptyOrHuge;
  const linalg::Sizes whole{batch, a.size(-1), columns, shortest_run(call, sizes)};
  return forced_leaf_order || beats_torch(whole) ? Outcome::kTaken : Outcome::kSmall;
}

// Whether the call is ours. If it is not, `keys` become those that reach torch's kernel.
bool takes(const SolverCall& call, DispatchKeySet& keys) {
  static Tally* const tallies[] = {&tally_of("cholesky"), &tally_of("solve_triangular"),
                                   &tally_of("cholesky_solve"), &tally_of("cholesky_inverse")};
  keys = past_overrides(keys);
  if (is_by_name) {
    const DispatchKey backend = intercepted_steps ? DispatchKey::CPU : DispatchKey::CUDA;
    return keys.highestPriorityTypeId() == backend && judge(call) == Outcome::kTaken;
  }
  const std::optional<Choice> choice = Switch::choice_for(keys);
  if (!choice) return false;
  const Outcome outcome = choice->policy == Policy::kAuto ? judge(call) : Outcome::kNeedsAuto;
  count(*tallies[static_cast<int>(call.solver)], outcome);
  return outcome == Outcome::kTaken;
}

std::tuple<Tensor, Tensor> our_cholesky(const SolverCall& call, bool upper, bool check_errors) {
  const Tensor& a = call.a;
  const at::IntArrayRef batch_sizes = a.sizes().slice(0, a.dim() - 2);
  const Tensor info = at::empty(batch_sizes, a.options().dtype(at::kInt));
  const Tensor factor = linalg::cholesky(a, upper, call.out, info, steps_for(a.device()));
  if (call.info.defined()) call.info.resize_(batch_sizes).copy_(info);
  if (check_errors) at::_linalg_check_errors(info, "linalg.cholesky_ex", a.dim() == 2);
  return {factor, info};
}

Tensor our_solve(const SolverCall& call, bool upper, bool unitriangular) {
  return linalg::solve_triangular(broadcast(call.a.resolve_neg(), call),
                                  broadcast(call.b.resolve_neg(), call), upper, call.left,
                                  unitriangular, call.out, steps_for(call.a.device()));
}

std::tuple<Tensor, Tensor> cholesky(DispatchKeySet keys, const Tensor& a, bool upper, bool checks) {
  const SolverCall call{Solver::kCholesky, a, a};
  if (takes(call, keys)) return our_cholesky(call, upper, checks);
  return at::_ops::linalg_cholesky_ex::redispatch(keys, a, upper, checks);
}

std::tuple<Tensor&, Tensor&> cholesky_out(DispatchKeySet keys, const Tensor& a, bool upper,
                                          bool checks, Tensor& out, Tensor& info) {
  const SolverCall call{Solver::kCholesky, a, a, out, info};
  if (!takes(call, keys)) {
    return at::_ops::linalg_cholesky_ex_L::redispatch(keys, a, upper, checks, out, info);
  }
  our_cholesky(call, upper, checks);
  return {out, info};
}

Tensor solve(DispatchKeySet keys, const Tensor& a, const Tensor& b, bool upper, bool left,
             bool unit) {
  const SolverCall call{Solver::kTriangular, a, b, {}, {}, left};
  if (takes(call, keys)) return our_solve(call, upper, unit);
  return at::_ops::linalg_solve_triangular::redispatch(keys, a, b, upper, left, unit);
}

Tensor& solve_out(DispatchKeySet keys, const Tensor& a, const Tensor& b, bool upper, bool left,
                  bool unit, Tensor& out) {
  const SolverCall call{Solver::kTriangular, a, b, out, {}, left};
  if (!takes(call, keys)) {
    return at::_ops::linalg_solve_triangular_out::redispatch(keys, a, b, upper, left, unit, out);
  }
  our_solve(call, upper, unit);
  return out;
}

Tensor solve_factored(DispatchKeySet keys, const Tensor& b, const Tensor& a, bool upper) {
  const SolverCall call{Solver::kFactored, a, b};
  if (!takes(call, keys)) return at::_ops::_cholesky_solve_helper::redispatch(keys, b, a, upper);
  return linalg::cholesky_solve(broadcast(a, call), broadcast(b, call), upper,
                                steps_for(a.device()));
}

Tensor invert(DispatchKeySet keys, const Tensor& a, bool upper) {
  if (!takes({Solver::kInverse, a, a}, keys)) {
    return at::_ops::cholesky_inverse::redispatch(keys, a, upper);
  }
  return linalg::cholesky_inverse(a, upper, {}, steps_for(a.device()));
}

Tensor& invert_out(DispatchKeySet keys, const Tensor& a, bool upper, Tensor& out) {
  if (!takes({Solver::kInverse, a, a, out}, keys)) {
    return at::_ops::cholesky_inverse_out::redispatch(keys, a, upper, out);
  }
  linalg::cholesky_inverse(a, upper, out, steps_for(a.device()));
  return out;
}

}  // namespace

void override_solvers() {
  static std::once_flag registered;
  std::call_once(registered, [] {
    torch::Library& library = lasting_aten_library(DispatchKey::BackendSelect);
    library.impl("linalg_cholesky_ex", TORCH_FN(cholesky));
    library.impl("linalg_cholesky_ex.L", TORCH_FN(cholesky_out));
    library.impl("linalg_solve_triangular", TORCH_FN(solve));
    library.impl("linalg_solve_triangular.out", TORCH_FN(solve_out));
    library.impl("_cholesky_solve_helper", TORCH_FN(solve_factored));
    library.impl("cholesky_inverse", TORCH_FN(invert));
    library.impl("cholesky_inverse.out", TORCH_FN(invert_out));
  });
}

void solve_by_name(const std::function<void()>& work) {
  override_solvers();
  const auto restore = set_for_scope(is_by_name, true);
  work();
}

bool may_take_solver(int64_t order, int64_t columns) {
  return forced_leaf_order || linalg::beats_torch({2, order, columns, 2});
}

void force_solvers(int64_t leaf_order) {
  TORCH_CHECK_VALUE(leaf_order >= 0 && leaf_order <= linalg::kLeafOrder, "no such leaf");
  forced_leaf_order = leaf_order;
}

void intercept_solvers(const Steps& steps, const std::function<void()>& work) {
  const auto restore = set_for_scope(intercepted_steps, &steps);
  work();
}

}  // namespace sgemm
