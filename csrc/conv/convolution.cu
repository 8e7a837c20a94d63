// Runs a convolution panel by panel.
#include "conv/forms.h"
#include "conv/panels.h"
#include "conv/products.cuh"

namespace sgemm::conv {
namespace {

template <class Product>
constexpr bool kSumsSlices = std::is_same_v<Product, WeightSums>;

struct Panel {
  size_t workspace_bytes;
  bool adds;  // to the weight's sums from earlier panels
};

// Calls visit(the product, its Panel) for each one. Returns false once one cannot be made to fit.
template <class Product, class Visit>
bool for_each_panel_as(const Problem& p, size_t cap, const Context& context, bool adds,
                       Visit& visit) {
  bool by_channels = false;
  if (is_indexable(p)) {
    Arena arena{context.workspace};
    const Product product(p, context.device, arena);
    if (arena.bytes <= cap) return visit(product, Panel{arena.bytes, adds}), true;
    if constexpr (kSumsSlices<Product>) {
      by_channels =
          product.is_mostly_repeats() && p.in_channels > WeightSums::run_on(context.device);
    }
  }
  const std::optional<Halved> halved = halve(p, by_channels);
  return halved && for_each_panel_as<Product>(halved->first, cap, context, adds, visit) &&
         for_each_panel_as<Product>(halved->second, cap, context, adds || halved->share_results,
                                    visit);
}

template <class Visit>
bool for_each_panel(const Problem& p, size_t cap, const Context& context, Visit visit) {
  return p.result == Result::kWeight
             ? for_each_panel_as<WeightSums>(p, cap, context, false, visit)
             : for_each_panel_as<Correlation>(p, cap, context, false, visit);
}

}  // namespace

std::optional<size_t> workspace_bytes(const Problem& p, size_t cap, const Device& device) {
  if (depthwise::suits(p)) {
    const size_t bytes = depthwise::work_of(p, device).workspace_bytes;
    return bytes <= cap ? std::optional(bytes) : std::nullopt;
  }
  size_t most = 0;
  const bool fits = for_each_panel(p, cap, {device}, [&](const auto&, const Panel& panel) {
    most = std::max(most, panel.workspace_bytes);
  });
  return fits ? std::optional(most) : std::nullopt;
}

void launch_convolution(const Problem& p, size_t cap, const Context& context) {
  if (depthwise::suits(p)) return depthwise::launch_weight_sums(p, context);
  for_each_panel(p, cap, context, [&](const auto& product, const Panel& panel) {
    launch_split(product, context);
    context.device.has(kWgmma) ? launch_multiply(product, context)
                               : launch_multiply_ampere(product, context);
    constexpr bool kHasSlices = kSumsSlices<std::decay_t<decltype(product)>>;
    if constexpr (kHasSlices) launch_guard_totals(product, context);
    launch_repair(product, context);
    if constexpr (kHasSlices) launch_sum_slices(product, panel.adds, context);
  });
}

std::vector<PanelWork> work_of_panels(const Problem& p, size_t cap, const Device& device) {
  std::vector<PanelWork> work;
  const bool fits = for_each_panel(p, cap, {device}, [&](const auto& product, const Panel& panel) {
    work.push_back({panel.workspace_bytes, product.tiles.tiles(),
                    1.0 * product.steps / product.tiles.slices(), 2.0 * kTile * kTile * kStepK,
                    product.tile_rows < kTile});
  });
  if (!fits) work.clear();
  return work;
}

}  // namespace sgemm::conv
