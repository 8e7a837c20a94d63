#include "plan/planner.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <stdexcept>

#include "core/reshape.h"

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
// Under K = 96 storing sets the pace of three float16 products. Failures slow that most where a
// block has an SM to itself.
constexpr double kMarginForShortFloat16 = 2;
constexpr double kSecondsWithoutMargin = 20e-6;  // too short for a repair to matter much

double margin_of(const Plan& plan, int64_t k) {
  const Arithmetic arithmetic = plan.kernel->arithmetic;
  if (arithmetic == Arithmetic::kFloat32) return 1;
  if (arithmetic == Arithmetic::kFp16x3 && k < 96 && plan.variant->path_of_a != PathOfA::kHeld)
    return kMarginForShortFloat16;
  return k < 64 ? kMarginForShortK : kMargin;
}

// What plans are ranked by.
double handicapped_seconds(const Plan& plan) {
  double margin = margin_of(plan, plan.panel.k);
  if (plan.rest) margin = std::max(margin, margin_of(*plan.rest, plan.panel.k));
  return plan.seconds + (margin - 1) * std::max(plan.seconds - kSecondsWithoutMargin, 0.0);
}

bool is_better(const Plan& a, const Plan& b) {
  return handicapped_seconds(a) < handicapped_seconds(b);
}

// "invariant" needs one arithmetic and one order of K whatever M is, so it gets one kernel.
const Kernel* invariant_kernel(const Device& device) {
  const Kernel* fastest = nullptr;
  for (const Kernel& kernel : kernel_table()) {
    if (!kernel.keeps_order || !may_pay(kernel.arithmetic, device) || !is_usable(kernel, device))
      continue;
    if (!fastest || kernel.arithmetic != Arithmetic::kFloat32) fastest = &kernel;
  }
  return fastest;
}

bool competes(const Kernel& kernel, const Device& device, Choice choice) {
  if (choice.policy == Policy::kNamed) return &kernel == choice.kernel;
  if (choice.policy == Policy::kInvariant)
    return kernel.keeps_order && &kernel == invariant_kernel(device);
  if (kernel.role != Role::kTuned) return false;
  return choice.policy == Policy::kAuto ? may_pay(kernel.arithmetic, device)
                                        : kernel.arithmetic == Arithmetic::kFloat32;
}

bool may_slice(const Kernel& kernel, Choice choice) {
  return kernel.role == Role::kTuned && choice.policy != Policy::kInvariant;
}

// Passes every legal plan to visit(), but for some that cannot take less than `seconds_to_beat`.
struct Search {
  const Request& request;
  const Device& device;
  std::function<void(const Plan&)> visit;
  double seconds_to_beat = INFINITY;
  OfB of_ready_b = OfB::kPrepared;

  void run() const {
    const Choice choice = request.choice;
    Problem p = simplified(request.problem);
    if (p.batch == 0 || p.m == 0 || p.n == 0 || p.k == 0) p.batch = p.m = p.n = p.k = 1;
    const Problem transposed = p.transposed();
    // The kernels for large products come last, and are the likeliest to rule others out.
    for (auto kernel = kernel_table().rbegin(); kernel != kernel_table().rend(); ++kernel) {
      if (!competes(*kernel, device, choice)) continue;
      for (const Variant& variant : kernel->variants) {
        if (!device.meets(variant.needs())) continue;
        const CostModel model(*kernel, variant, device);
        offer({&*kernel, &variant, false}, p, model);
        if (kernel->role == Role::kTuned) offer({&*kernel, &variant, true}, transposed, model);
      }
    }
  }

  // `plan` has only its kernel, variant and orientation so far.
  void offer(Plan plan, const Problem& whole, const CostModel& model) const {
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
    if (may_slice(*plan.kernel, request.choice) && launches == 1) {
      for_each_slicing(*panel, variant, device, offer_slices);
    } else {
      offer_slices(1);
    }
  }

  OfB of_b(const Plan& plan, const Problem& whole, const Problem& panel) const {
    if (plan.uses_prepared_b) return of_ready_b;
    const bool is_whole = panel.m == whole.m && panel.n == whole.n;
    const bool prepares_a = plan.variant->path_of_a == PathOfA::kPrepared;
    return whole.is_gram() && is_whole && prepares_a ? OfB::kIsA : OfB::kSplit;
  }

  // A prepared B is of use only as it is: whole, not transposed, and shared by the batch.
  void settle_workspace(Plan& plan, const Problem& whole, const Problem& panel,
                        Slices slices) const {
    const auto own_bytes = plan.kernel->workspace_bytes;
    plan.uses_prepared_b = request.b_is_prepared && own_bytes && !plan.transposed &&
                           whole.b.batch_stride == 0 && panel.n == whole.n &&
                           (of_ready_b == OfB::kLeft ? panel.k : slices.length) == whole.k;
    const bool b_needs_no_room = of_b(plan, whole, panel) != OfB::kSplit;
    plan.workspace_bytes =
        partials_bytes(panel, slices) +
        (own_bytes ? own_bytes(panel, *plan.variant, slices, b_needs_no_room) : 0);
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

std::optional<Plan> best_uncut_plan(const Request& request, const Device& device,
                                    OfB of_ready_b = OfB::kPrepared) {
  std::optional<Plan> best;
  Search search{request, device};
  search.of_ready_b = of_ready_b;
  search.visit = [&](const Plan& plan) {
    if (best && !is_better(plan, *best)) return;
    best = plan;
    search.seconds_to_beat = handicapped_seconds(plan);
  };
  search.run();
  return best;
}

// The bytes of the B that this plan splits in one piece, if it does.
size_t bytes_of_whole_b(const Plan& plan, const Problem& p) {
  const auto bytes = plan.kernel->workspace_bytes;
  if (!bytes || plan.k_slices > 1 || plan.panel.n < p.n || plan.panel.k < p.k) return 0;
  return bytes(p, *plan.variant, {1, p.k}, false) - bytes(p, *plan.variant, {1, p.k}, true);
}

// A last wave that leaves most SMs idle takes as long as a full one. Slicing all of K would fill
// it, but sends every result through memory several times. So the tiles of that wave may become a
// product of their own, as in stream-K, which uses the B that the first part has split.
std::optional<Plan> plan_with_cut(const Request& request, const Device& device, const Plan& uncut) {
  constexpr int kMostWaves = 8;
  const Problem p = simplified(request.problem);
  // A square result may have to be symmetric.
  if (p.batch != 1 || p.m == p.n || p.k < kDeepEnough || uncut.uses_prepared_b ||
      !may_slice(*uncut.kernel, request.choice))
    return std::nullopt;
  Tile tile = uncut.variant->tile;
  if (uncut.transposed) std::swap(tile.m, tile.n);
  const int64_t rows = ceil_div(p.m, tile.m), cols = ceil_div(p.n, tile.n);
  const int64_t left_over = rows * cols % device.sm_count, in_waves = rows * cols - left_over;
  if (left_over == 0 || 2 * left_over > device.sm_count || in_waves > kMostWaves * device.sm_count)
    return std::nullopt;

  std::optional<Plan> best;
  for (const Cut cut :
       {Cut{true, in_waves / cols * tile.m}, Cut{false, in_waves / rows * tile.n}}) {
    const auto [first, rest] = parts_of(p, cut);
    // A square part could be a Gram matrix, whose plan would not suit the next call of this shape.
    if (cut.at == 0 || first.m == first.n || rest.m == rest.n) continue;
    auto plan = best_uncut_plan({first, request.choice, request.workspace_cap}, device);
    if (!plan) continue;
    const auto as_run = [&](const Problem& x) { return plan->transposed ? x.transposed() : x; };
    const size_t of_b =
        cut.is_of_rows != plan->transposed ? bytes_of_whole_b(*plan, as_run(first)) : 0;
    auto of_rest = best_uncut_plan(
        {as_run(rest), request.choice, request.workspace_cap - of_b, of_b > 0}, device, OfB::kLeft);
    if (!of_rest) continue;
    of_rest->transposed ^= plan->transposed;
    plan->seconds += of_rest->seconds;
    plan->bytes_left_to_rest = of_rest->uses_prepared_b ? of_b : 0;
    plan->workspace_bytes =
        std::max(plan->workspace_bytes, plan->bytes_left_to_rest + of_rest->workspace_bytes);
    plan->rest = std::make_shared<Plan>(*of_rest), plan->cut = cut;
    if (!best || is_better(*plan, *best)) best = plan;
  }
  return best;
}

bool pays(const Plan& cut, const Plan& uncut) {
  constexpr double kLeastGain = 1.05;
  return kLeastGain * handicapped_seconds(cut) < handicapped_seconds(uncut);
}

}  // namespace

bool may_pay(Arithmetic arithmetic, const Device& device) {
  return arithmetic == Arithmetic::kFloat32 ||
         peak_flops(arithmetic, device) > kMargin * device.fma_flops;
}

Arithmetic best_arithmetic(const Device& device) {
  for (const Arithmetic arithmetic : {Arithmetic::kFp16x3, Arithmetic::kTf32x3}) {
    if (may_pay(arithmetic, device) && is_usable(arithmetic, device)) return arithmetic;
  }
  return Arithmetic::kFloat32;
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
  if (plans.empty()) return plans;
  if (const auto cut = plan_with_cut(request, device, plans.front()))
    plans.insert(pays(*cut, plans.front()) ? plans.begin() : plans.end(), *cut);
  return plans;
}

Plan plan(const Request& request, const Device& device) {
  if (const auto uncut = best_uncut_plan(request, device)) {
    const auto cut = plan_with_cut(request, device, *uncut);
    return cut && pays(*cut, *uncut) ? *cut : *uncut;
  }
  const Choice choice = request.choice;
  const Kernel& kernel = choice.kernel ? *choice.kernel : kernel_table().front();
  std::string reason = why_unusable(kernel, device);
  if (reason.empty()) reason = "it needs more shared memory or workspace than there is";
  throw std::runtime_error(
      (choice.kernel ? "kernel '" + std::string(kernel.name) + "'" : "a product") +
      " cannot run: " + reason);
}

}  // namespace sgemm
