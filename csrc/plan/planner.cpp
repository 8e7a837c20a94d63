#include "plan/planner.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <stdexcept>

#include "core/reshape.h"
#include "plan/cost_model.h"

namespace sgemm {
namespace {

constexpr std::pair<const char*, Policy> kPolicies[] = {
    {"auto", Policy::kAuto}, {"ieee", Policy::kIeee}, {"invariant", Policy::kInvariant}};

constexpr int64_t kMostPerLaunch = int64_t{1} << 30;  // rows, columns or tiles
constexpr int64_t kShortestSlice = 128, kDeepEnough = 1024;

int64_t count_tiles(const Problem& p, const Tile& tile) {
  return p.batch * ceil_div(p.m, tile.m) * ceil_div(p.n, tile.n);
}

// Calls visit(k_slices) for 1, and for the counts that just fill one, two or more waves of blocks.
template <class Visit>
void for_each_slicing(const Problem& p, const Variant& variant, const Device& device, Visit visit) {
  visit(1);
  int64_t blocks = ceil_div(count_tiles(p, variant.tile), variant.tile.matrices);
  if (variant.mirrors && p.is_gram())
    blocks = (blocks + p.batch * ceil_div(p.m, variant.tile.m)) / 2;
  const int64_t most = p.k / std::max<int64_t>(kShortestSlice, variant.tile.k);
  int64_t last = 1;
  for (const int waves : {1, 2, 3, 4, 5, 8, 16}) {
    const int64_t slices = std::min(waves * device.sm_count / blocks, most);
    if (slices > last) visit(static_cast<int>(last = slices));
  }
}

// On a narrow win tensor cores are not worth it, because results that they cannot give are computed
// twice. Under K = 64 that costs the most, and they are also a little less accurate than FMA.
constexpr double kMargin = 1.2, kMarginForShortK = 1.5;
// Under K = 96 storing sets the pace of three float16 products, and failures slow that most.
constexpr double kMarginForShortFloat16 = 2;
constexpr double kSecondsWithoutMargin = 20e-6;  // too short for a repair to matter much

double margin_of(Arithmetic arithmetic, int64_t k) {
  if (arithmetic == Arithmetic::kFloat32) return 1;
  if (arithmetic == Arithmetic::kFp16x3 && k < 96) return kMarginForShortFloat16;
  return k < 64 ? kMarginForShortK : kMargin;
}

// What plans are ranked by.
double handicapped_seconds(const Plan& plan) {
  const double margin = margin_of(plan.kernel->arithmetic, plan.panel.k);
  return plan.seconds + (margin - 1) * std::max(plan.seconds - kSecondsWithoutMargin, 0.0);
}

bool is_better(const Plan& a, const Plan& b) {
  return handicapped_seconds(a) < handicapped_seconds(b);
}

// "invariant" needs one arithmetic and one order of K whatever M is, so it gets one kernel.
const Kernel* invariant_kernel(const Device& device) {
  const Kernel* fastest = nullptr;
  for (const Kernel& kernel : kernel_table()) {
    if (!kernel.keeps_order || !may_pay(kernel, device) || !is_usable(kernel, device)) continue;
    if (!fastest || kernel.arithmetic != Arithmetic::kFloat32) fastest = &kernel;
  }
  return fastest;
}

bool competes(const Kernel& kernel, const Device& device, Choice choice) {
  if (choice.policy == Policy::kNamed) return &kernel == choice.kernel;
  if (choice.policy == Policy::kInvariant)
    return kernel.keeps_order && &kernel == invariant_kernel(device);
  if (kernel.role != Role::kTuned) return false;
  return choice.policy == Policy::kAuto ? may_pay(kernel, device)
                                        : kernel.arithmetic == Arithmetic::kFloat32;
}

// Passes every legal plan to visit(), but for some that cannot take less than `seconds_to_beat`.
struct Search {
  const Request& request;
  const Device& device;
  std::function<void(const Plan&)> visit;
  double seconds_to_beat = INFINITY;

  void run() const {
    const Choice choice = request.choice;
    Problem p = simplified(request.problem);
    if (p.batch == 0 || p.m == 0 || p.n == 0 || p.k == 0) p.batch = p.m = p.n = p.k = 1;
    const Problem transposed = p.transposed();
    // The kernels for large products come last, and are the likeliest to rule others out.
    for (auto kernel = kernel_table().rbegin(); kernel != kernel_table().rend(); ++kernel) {
      if (!competes(*kernel, device, choice) || !is_usable(*kernel, device)) continue;
      const bool tuned = kernel->role == Role::kTuned;
      const bool may_slice = tuned && choice.policy != Policy::kInvariant;
      for (const Variant& variant : kernel->variants) {
        if (variant.shared_bytes > device.shared_per_block) continue;
        const CostModel model(*kernel, variant, device);
        offer({&*kernel, &variant, false}, p, model, may_slice);
        if (tuned) offer({&*kernel, &variant, true}, transposed, model, may_slice);
      }
    }
  }

  // `plan` has only its kernel, variant and orientation so far.
  void offer(Plan plan, const Problem& whole, const CostModel& model, bool may_slice) const {
    const Variant& variant = *plan.variant;
    if (model.least_seconds(whole) > seconds_to_beat || (variant.takes && !variant.takes(whole)))
      return;
    const std::optional<Problem> panel = fitting_panel(plan, whole);
    if (!panel) return;
    plan.panel = {panel->batch, panel->m, panel->n, panel->k};
    const double launches = 1.0 * ceil_div(whole.batch, panel->batch) *
                            ceil_div(whole.m, panel->m) * ceil_div(whole.n, panel->n) *
                            ceil_div(whole.k, panel->k);
    const auto offer_slices = [&](int k_slices) {
      const Slices slices = slices_of(panel->k, k_slices);
      settle_workspace(plan, whole, *panel, slices);
      if (plan.workspace_bytes > request.workspace_cap) return;
      plan.k_slices = k_slices;
      plan.amounts = model.amounts(*panel, slices, of_b(plan, whole, *panel));
      plan.seconds = launches * model.seconds(plan.amounts);
      visit(plan);
    };
    if (may_slice && launches == 1) {
      for_each_slicing(*panel, variant, device, offer_slices);
    } else {
      offer_slices(1);
    }
  }

  static OfB of_b(const Plan& plan, const Problem& whole, const Problem& panel) {
    if (plan.uses_prepared_b) return OfB::kPrepared;
    return whole.is_gram() && panel.m == whole.m && panel.n == whole.n ? OfB::kIsA : OfB::kSplit;
  }

  // A prepared B is of use only as it is: whole, not transposed, and shared by the batch.
  void settle_workspace(Plan& plan, const Problem& whole, const Problem& panel,
                        Slices slices) const {
    const auto own_bytes = plan.kernel->workspace_bytes;
    plan.uses_prepared_b = request.b_is_prepared && own_bytes && !plan.transposed &&
                           whole.b.batch_stride == 0 && panel.n == whole.n &&
                           slices.length == whole.k;
    const bool b_needs_no_room = of_b(plan, whole, panel) != OfB::kSplit;
    plan.workspace_bytes =
        partials_bytes(panel, slices) +
        (own_bytes ? own_bytes(panel, plan.variant->tile, slices, b_needs_no_room) : 0);
  }

  // The largest panel that one launch can index and whose workspace fits the cap.
  std::optional<Problem> fitting_panel(Plan& plan, const Problem& whole) const {
    const Tile& tile = plan.variant->tile;
    const auto halve = [](int64_t& size, int64_t unit) {
      size = round_up(ceil_div(size, 2), unit);
    };
    for (Problem p = whole;;) {
      const bool indexable = std::max({p.m, p.n, count_tiles(p, tile)}) <= kMostPerLaunch;
      if (indexable) settle_workspace(plan, whole, p, {1, p.k});
      if (indexable && plan.workspace_bytes <= request.workspace_cap) return p;
      // Cutting K splits no operand twice but rewrites D, so it pays only where K is the longest,
      // or where it keeps a triangle whole.
      const int64_t deepest =
          p.is_gram() && plan.variant->mirrors ? kDeepEnough : std::max<int64_t>({p.m, p.n, 64});
      if (p.batch > 1) {
        halve(p.batch, 1);
      } else if (indexable && p.k > deepest) {
        halve(p.k, 64);
      } else if (p.m > tile.m && (p.m >= p.n || p.n <= tile.n)) {
        halve(p.m, tile.m);
      } else if (p.n > tile.n) {
        halve(p.n, tile.n);
      } else {
        return std::nullopt;
      }
    }
  }
};

}  // namespace

bool may_pay(const Kernel& kernel, const Device& device) {
  return kernel.arithmetic == Arithmetic::kFloat32 ||
         peak_flops(kernel.arithmetic, device) > kMargin * device.fma_flops;
}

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

std::vector<Plan> candidates(const Request& request, const Device& device) {
  std::vector<Plan> plans;
  Search{request, device, [&](const Plan& plan) { plans.push_back(plan); }}.run();
  std::stable_sort(plans.begin(), plans.end(), is_better);
  return plans;
}

Plan plan(const Request& request, const Device& device) {
  std::optional<Plan> best;
  Search search{request, device};
  search.visit = [&](const Plan& plan) {
    if (best && !is_better(plan, *best)) return;
    best = plan;
    search.seconds_to_beat = handicapped_seconds(plan);
  };
  search.run();
  if (best) return *best;
  const Choice choice = request.choice;
  const Kernel& kernel = choice.kernel ? *choice.kernel : kernel_table().front();
  std::string reason = why_unusable(kernel, device);
  if (reason.empty()) reason = "it needs more shared memory or workspace than there is";
  throw std::runtime_error(
      (choice.kernel ? "kernel '" + std::string(kernel.name) + "'" : "a product") +
      " cannot run: " + reason);
}

}  // namespace sgemm
