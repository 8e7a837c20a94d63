#include "plan/grouped.h"

#include <algorithm>

namespace sgemm {
namespace {

constexpr int64_t kMostTiles = 1 << 27;  // for one launch, with room for the scheduler's bands
constexpr int kLeastPanel = 128;         // rows or columns

size_t workspace_bytes(GroupPanel panel, const Kernel& kernel) {
  Arena arena{};
  panel.lay_out_list(arena);
  return arena.bytes + (kernel.groups.workspace_bytes ? kernel.groups.workspace_bytes(panel) : 0);
}

// Halves the panel until one launch can index it and its workspace fits the cap. A cut between
// groups or rows costs least, because little is split twice.
bool fit_panel(const GroupedProblem& p, GroupedPlan& plan, size_t cap) {
  Panel& size = plan.panel = {p.groups, p.m, p.n, p.k};
  const auto halve = [](int64_t& x) { x = round_up(ceil_div(x, 2), kLeastPanel); };
  for (const bool by_rows = p.axis == GroupedAxis::kRows;;) {
    const GroupPanel panel = group_panel(p, plan, {});
    const double tiles =
        1.0 * panel.most_pieces() * ceil_div(size.n, 16) * (by_rows ? 1 : ceil_div(size.m, 16));
    if (tiles <= kMostTiles) {
      plan.workspace_bytes = workspace_bytes(panel, *plan.kernel);
      if (!plan.kernel->groups.workspace_bytes || plan.workspace_bytes <= cap) return true;
    }
    if (size.batch > 1 && (by_rows ? size.batch * size.n > size.m : tiles > kMostTiles)) {
      size.batch = ceil_div(size.batch, 2);
    } else if (std::max(size.m, size.n) > kLeastPanel) {
      halve(size.m > size.n ? size.m : size.n);
    } else if (size.batch > 1) {
      size.batch = ceil_div(size.batch, 2);
    } else {
      return false;
    }
  }
}

}  // namespace

bool runs_groups(const Device& device) {
  // Only tf32x3 can do without workspace.
  return has_fast_tensor_cores(device) && is_usable(Arithmetic::kTf32x3, device);
}

int64_t slice_length(const GroupedProblem& p, const Device& device) {
  constexpr int64_t kLeastLength = 2048, kWaves = 4, kLeastSlices = 4;  // of a mean group
  const int64_t tiles = ceil_div(p.m, kLeastPanel) * ceil_div(p.n, kLeastPanel);
  const int64_t length = std::max(
      kLeastLength, round_up(p.k / ceil_div(kWaves * device.sm_count, tiles), kGroupChunk));
  return p.axis == GroupedAxis::kDepth && p.k / p.groups >= kLeastSlices * length ? length : 0;
}

GroupPanel group_panel(const GroupedProblem& whole, const GroupedPlan& plan, const Panel& first) {
  Problem p{whole.groups, whole.m, whole.n, whole.k, 1, 0, whole.a, whole.b, {}, whole.d};
  p = p.from(first.batch, first.m, first.n);
  p.batch = at_most(p.batch, plan.panel.batch);
  p.m = at_most(p.m, plan.panel.m), p.n = at_most(p.n, plan.panel.n);
  const int piece_length = whole.axis == GroupedAxis::kDepth ? whole.k
                           : plan.transposed                 ? plan.variant->tile.n
                                                             : plan.variant->tile.m;
  return {whole.axis, p, int(first.batch), int(first.m), piece_length, plan.transposed};
}

std::vector<GroupedPlan> group_candidates(const GroupedProblem& problem, const Device& device,
                                          size_t workspace_cap) {
  std::vector<GroupedPlan> plans;
  for (const Kernel& kernel : kernel_table()) {
    for (const Variant& variant : kernel.variants) {
      if (!variant.takes_groups || !device.meets(variant.needs())) continue;
      const CostModel model(kernel, variant, device);
      for (const bool transposed : {false, true}) {
        GroupedPlan plan{&kernel, &variant, transposed};
        if (!fit_panel(problem, plan, workspace_cap)) continue;
        plan.seconds = predicted_seconds(problem, plan, model);
        plans.push_back(plan);
      }
    }
  }
  std::stable_sort(plans.begin(), plans.end(),
                   [](const auto& a, const auto& b) { return a.seconds < b.seconds; });
  return plans;
}

}  // namespace sgemm
