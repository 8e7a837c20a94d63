#include "core/planner.h"

#include <algorithm>
#include <stdexcept>

#include "core/cost_model.h"
#include "core/reshape.h"

namespace sgemm {
namespace {

constexpr std::pair<const char*, Policy> kPolicies[] = {
    {"auto", Policy::kAuto}, {"ieee", Policy::kIeee}, {"invariant", Policy::kInvariant}};

constexpr int64_t kMostPerLaunch = int64_t{1} << 30;  // rows, columns or tiles
constexpr int64_t kShortestSlice = 128;

int64_t count_tiles(const Problem& p, const Tile& tile) {
  return p.batch * ceil_div(p.m, tile.m) * ceil_div(p.n, tile.n);
}

// The largest panel that one launch can index and whose workspace fits the cap.
std::optional<Problem> fitting_panel(Problem p, const Kernel& kernel, const Tile& tile,
                                     size_t workspace_cap) {
  const auto halve = [](int64_t& size, int64_t unit) { size = round_up(ceil_div(size, 2), unit); };
  while (true) {
    const bool indexable = std::max({p.m, p.n, count_tiles(p, tile)}) <= kMostPerLaunch;
    if (indexable && (!kernel.workspace_bytes || kernel.workspace_bytes(p) <= workspace_cap)) {
      return p;
    }
    // Cutting K splits no operand twice but rewrites D, so it pays only where K is the longest.
    if (p.batch > 1) {
      halve(p.batch, 1);
    } else if (indexable && p.k > std::max<int64_t>({p.m, p.n, 64})) {
      halve(p.k, 64);
      p.kept_b = nullptr;
    } else if (p.m > tile.m && (p.m >= p.n || p.n <= tile.n)) {
      halve(p.m, tile.m);
    } else if (p.n > tile.n) {
      halve(p.n, tile.n);
      p.kept_b = nullptr;
    } else {
      return std::nullopt;
    }
  }
}

// Calls visit(k_slices) for 1, and for the counts that just fill one, two or more waves of blocks.
template <class Visit>
void for_each_slicing(const Problem& p, const Variant& variant, const Device& device, Visit visit) {
  visit(1);
  const int64_t blocks = ceil_div(count_tiles(p, variant.tile), variant.tile.matrices);
  const int64_t most = p.k / std::max<int64_t>(kShortestSlice, variant.tile.k);
  int64_t last = 1;
  for (const int waves : {1, 2, 3, 4, 5, 8, 16}) {
    const int64_t slices = std::min(waves * device.sm_count / blocks, most);
    if (slices > last) visit(static_cast<int>(last = slices));
  }
}

// Three TF32 products must beat one of FMAs.
bool tensor_cores_pay(const Device& device) { return device.tensor_ratio > 3; }

// The predicted time, with a handicap for tensor cores. On a narrow win they are not worth it,
// because results that they cannot give are computed twice. Under K = 64 that costs the most, and
// they are also a little less accurate than FMA.
double handicapped_seconds(const Plan& plan) {
  if (plan.kernel->arithmetic == Arithmetic::kFloat32) return plan.seconds;
  return plan.seconds * (plan.panel.k < 64 ? 1.5 : 1.2);
}

bool is_better(const Plan& a, const Plan& b) {
  return handicapped_seconds(a) < handicapped_seconds(b);
}

// "invariant" needs one arithmetic and one order of K whatever M is, so it gets one kernel.
const Kernel* invariant_kernel(const Device& device) {
  const Kernel* tensor = find_kernel("tf32x3");
  const bool pays = tensor_cores_pay(device) && why_unusable(*tensor, device).empty();
  return pays ? tensor : find_kernel("pipelined");
}

bool competes(const Kernel& kernel, const Device& device, Choice choice) {
  if (choice.policy == Policy::kNamed) return &kernel == choice.kernel;
  if (choice.policy == Policy::kInvariant) return &kernel == invariant_kernel(device);
  if (kernel.role != Role::kTuned) return false;
  if (kernel.arithmetic == Arithmetic::kFloat32) return true;
  return choice.policy == Policy::kAuto && tensor_cores_pay(device);
}

template <class Visit>
void for_each_plan_of(const Kernel& kernel, const Problem& whole, bool transposed, bool may_slice,
                      const Device& device, size_t workspace_cap, Visit visit) {
  for (const Variant& variant : kernel.variants) {
    if (variant.shared_bytes > device.shared_per_block) continue;
    if (variant.takes && !variant.takes(whole)) continue;
    const std::optional<Problem> panel = fitting_panel(whole, kernel, variant.tile, workspace_cap);
    if (!panel) continue;
    const double launches = 1.0 * ceil_div(whole.batch, panel->batch) *
                            ceil_div(whole.m, panel->m) * ceil_div(whole.n, panel->n) *
                            ceil_div(whole.k, panel->k);
    const auto offer = [&](int k_slices) {
      const Problem p = sliced(*panel, k_slices, nullptr);
      const size_t workspace =
          partials_bytes(p) + (kernel.workspace_bytes ? kernel.workspace_bytes(p) : 0);
      if (workspace > workspace_cap) return;
      const Workload workload = workload_of(p, kernel, variant, device);
      visit(Plan{&kernel, &variant, transposed, k_slices, Panel{p.batch, p.m, p.n, p.k}, workspace,
                 workload, launches * predict_seconds(workload, variant)});
    };
    if (may_slice && launches == 1) {
      for_each_slicing(*panel, variant, device, offer);
    } else {
      offer(1);
    }
  }
}

template <class Visit>
void for_each_plan(const Problem& problem, const Device& device, Choice choice,
                   size_t workspace_cap, Visit visit) {
  Problem p = simplified(problem);
  if (p.batch == 0 || p.m == 0 || p.n == 0 || p.k == 0) p.batch = p.m = p.n = p.k = 1;
  const bool invariant = choice.policy == Policy::kInvariant;
  for (const Kernel& kernel : kernel_table()) {
    if (!competes(kernel, device, choice) || !why_unusable(kernel, device).empty()) continue;
    const bool tuned = kernel.role == Role::kTuned;
    const bool may_slice = tuned && !invariant;
    for_each_plan_of(kernel, p, false, may_slice, device, workspace_cap, visit);
    if (tuned)
      for_each_plan_of(kernel, p.transposed(), true, may_slice, device, workspace_cap, visit);
  }
}

}  // namespace

std::optional<Choice> parse_choice(std::string_view name) {
  for (const auto& [policy_name, policy] : kPolicies) {
    if (name == policy_name) return Choice{policy};
  }
  if (const Kernel* kernel = find_kernel(name)) return Choice{Policy::kNamed, kernel};
  return std::nullopt;
}

std::string choice_names() {
  std::string names;
  for (const auto& policy : kPolicies) names += std::string(policy.first) + ", ";
  for (const Kernel& kernel : kernel_table()) names += std::string(kernel.name) + ", ";
  return names.substr(0, names.size() - 2);
}

std::vector<Plan> candidates(const Problem& problem, const Device& device, Choice choice,
                             size_t workspace_cap) {
  std::vector<Plan> plans;
  for_each_plan(problem, device, choice, workspace_cap,
                [&](const Plan& plan) { plans.push_back(plan); });
  std::stable_sort(plans.begin(), plans.end(), is_better);
  return plans;
}

Plan plan(const Problem& problem, const Device& device, Choice choice, size_t workspace_cap) {
  std::optional<Plan> best;
  for_each_plan(problem, device, choice, workspace_cap, [&](const Plan& plan) {
    if (!best || is_better(plan, *best)) best = plan;
  });
  if (best) return *best;
  const Kernel& kernel = choice.kernel ? *choice.kernel : kernel_table().front();
  std::string reason = why_unusable(kernel, device);
  if (reason.empty()) reason = "it needs more shared memory or workspace than there is";
  throw std::runtime_error(
      (choice.kernel ? "kernel '" + std::string(kernel.name) + "'" : "a product") +
      " cannot run: " + reason);
}

}  // namespace sgemm
