#include "plan/costs/products.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "core/reshape.h"

namespace sgemm {
namespace {

// In the order of Amount.
Model new_model(const Variant& variant) {
  constexpr Limit kAdded = Limit::kAdded, kThroughput = Limit::kThroughput,
                  kLatency = Limit::kLatency, kMemory = Limit::kMemory;
  const auto [m, n, k, matrices] = variant.tile;
  const std::string family = std::string("products/") + variant.cost.name;
  std::string own = family + "/" + std::to_string(m);
  for (const int size : {n, k, matrices}) own += "x" + std::to_string(size);
  return {"products",
          {{"launch", 4, kAdded, own},
           {"steps", 1, kThroughput, own},
           {"tiles", 1, kThroughput, own},
           {"serial steps", 0.4, kLatency, own},
           {"unpadded steps", 0.5, kThroughput, family},
           {"narrow loads", 0.1, kThroughput, family},
           {"narrow stores", 0.3, kThroughput, family},
           {"column stores", 0.3, kThroughput, family},
           {"narrow store code", 0.2, kAdded, family},
           {"serial loads", 0.1, kLatency, family},
           {"serial narrow loads", 0.1, kLatency, family},
           {"operand bytes", 1, kMemory, family},
           {"reread bytes", 0.1, kMemory, family},
           {"unaligned bytes", 0.1, kMemory, family},
           {"operand runs", 0.1, kMemory, family},
           {"result runs", 0.3, kMemory, family},
           {"reads of one line", 0.001, kMemory, family},
           {"prepared bytes", 1.2},
           {"unaligned result bytes", 0.1, kMemory},
           {"sum launch", 2},
           {"summed bytes", 1.5},
           {"summed column bytes", 5},
           {"serial sums", 0.1}}};
}

// How many separate stretches of memory a tile touches, for each 32 floats that it takes.
double runs_in_line(bool row_major, int64_t rows, int64_t cols, int tile_rows, int tile_cols) {
  if (!row_major) std::swap(rows, cols), std::swap(tile_rows, tile_cols);
  return 32.0 / (cols <= tile_cols ? cols * at_most(rows, tile_rows) : tile_cols);
}

// The rate by which FMA code is priced. Other SMs come nearer to their peak than Hopper's, whose
// weights they borrow, or less near.
double priced_fma_flops(const Device& device) {
  constexpr double kShareByWeights = 0.9;  // of the peak, for a large product
  const Architecture& own = device.architecture();
  return device.fma_flops * (&own == &architecture_of(90) ? 1 : own.sgemm_share / kShareByWeights);
}

}  // namespace

const Model& model_of(const Variant& variant) {
  static const auto& by_variant = *[] {
    auto* models = new std::unordered_map<const Variant*, Model>;
    for (const Kernel& kernel : kernel_table()) {
      for (const Variant& each : kernel.variants) models->emplace(&each, new_model(each));
    }
    return models;
  }();
  return by_variant.at(&variant);
}

double peak_flops(Arithmetic arithmetic, const Device& device) {
  const double share = device.has(kWgmma) ? 1 : device.architecture().mma_sync_share;
  const double tf32x3 = device.fma_flops * device.tensor_ratio * share / 3;
  return arithmetic == Arithmetic::kFloat32  ? device.fma_flops
         : arithmetic == Arithmetic::kTf32x3 ? tf32x3
                                             : 2 * tf32x3;
}

CostModel::CostModel(const Kernel& kernel, const Variant& variant, const Device& device)
    : kernel_(kernel),
      variant_(variant),
      device_(device),
      model_(model_of(variant)),
      weights_(model_.weights(device)) {
  const auto [m, n, k, matrices] = variant.tile;
  const bool is_fma = kernel.arithmetic == Arithmetic::kFloat32;
  const double flops = is_fma ? priced_fma_flops(device) : peak_flops(kernel.arithmetic, device);
  step_seconds_ = 2.0 * matrices * m * n * k * device.sm_count / flops;
}

Amounts CostModel::amounts(const Problem& whole, Slices slices, OfB of_b) const {
  const Problem p = into_partials(whole, slices, nullptr);
  const Tile& tile = variant_.tile;
  const NarrowAccess narrow = variant_.cost.narrow_access(p, variant_);
  Amounts x{};

  // How the blocks fill the GPU.
  const auto count = [](double size, double unit) { return std::ceil(size / unit); };
  const double rows = count(p.m, tile.m), cols = count(p.n, tile.n);
  const bool mirrors = variant_.mirrors && of_b == OfB::kIsA;
  const double tiles = mirrors ? rows * (rows + 1) / 2 : rows * cols;
  const double blocks = count(p.batch, tile.matrices) * slices.count * tiles;
  const double fit = std::floor(device_.shared_per_sm / (variant_.shared_bytes + 1024.0));
  const double per_sm = count(blocks, device_.sm_count);
  const double waves = count(per_sm, std::clamp<double>(fit, 1, variant_.resident_blocks));
  const double depth = slices.length, steps = count(depth, tile.k);

  // What a block moves, as the time for an SM's share of the memory's speed.
  const double per_float = sizeof(float) / device_.bytes_per_second;
  const double sm_float = per_float * device_.sm_count;
  const double used_m = at_most(p.m, tile.m), used_n = at_most(p.n, tile.n);
  const double used_float = at_most(p.batch, tile.matrices) * sm_float;
  const double narrow_per_k = tile.matrices * (tile.m * narrow.a + tile.n * narrow.b) * sm_float;
  const double stores = per_sm * used_m * used_n * used_float;

  x[kLaunch] = kMicrosecond;
  x[kNarrowStoreCode] = narrow.d * kMicrosecond;
  x[kSteps] = per_sm * steps * step_seconds_;
  x[kUnpaddedSteps] = per_sm * depth / tile.k * step_seconds_;
  x[kTiles] = rows * cols / tiles * per_sm * tile.matrices * tile.m * tile.n * sm_float;
  x[kNarrowLoads] = per_sm * steps * tile.k * narrow_per_k;
  x[kNarrowStores] = narrow.d * stores;
  x[kColumnStores] = !p.d.is_row_major() * stores;
  x[kSerialSteps] = waves * steps * kMicrosecond;
  x[kSerialLoads] = waves * depth * (used_m + used_n) * used_float;
  x[kSerialNarrowLoads] = waves * depth * narrow_per_k;

  // What the whole launch moves.
  const double a = (p.a.batch_stride ? p.batch : 1) * per_float * p.m * p.k;
  const double b = (p.b.batch_stride ? p.batch : 1) * per_float * p.n * p.k;
  const double d = p.batch * slices.count * per_float * p.m * p.n;
  x[kOperandBytes] = a + b;
  x[kRereadBytes] = p.batch * per_float * p.k * (p.m * cols + p.n * rows) * tiles / (rows * cols);
  x[kUnalignedBytes] = a * !p.a.has_aligned_runs(p.m, p.k) + b * !p.b.has_aligned_runs(p.k, p.n);
  x[kUnalignedResultBytes] = d * !p.d.has_aligned_runs(p.m, p.n);
  x[kOperandRuns] = a * runs_in_line(p.a.is_row_major(), p.m, p.k, tile.m, tile.k) +
                    b * runs_in_line(p.b.is_row_major(), p.k, p.n, tile.k, tile.n);
  x[kResultRuns] = d * runs_in_line(p.d.is_row_major(), p.m, p.n, tile.m, tile.n);
  x[kReadsOfOneLine] = std::max(cols * !narrow.a, rows * !narrow.b) * kMicrosecond;

  if (kernel_.workspace_bytes) {
    x[kPreparedBytes] = a * (variant_.path_of_a == PathOfA::kPrepared) +
                        b * (of_b == OfB::kSplit || of_b == OfB::kPrepared) +
                        kernel_.workspace_bytes(p, variant_, slices, of_b != OfB::kSplit) /
                            device_.bytes_per_second;
  }
  if (slices.count > 1) {
    x[kSumLaunch] = kMicrosecond;
    x[kSummedBytes] = d + d / slices.count;
    x[kSummedColumnBytes] = !whole.d.is_row_major() * d / slices.count;
    x[kSerialSums] = kMicrosecond * slices.count / threads_for_each_sum(slices.count);
  }
  return x;
}

double CostModel::least_seconds(const Problem& p) const {
  const auto tiles = [](double size, int tile) { return std::max(size / tile, 1.0); };
  const auto [m, n, k, matrices] = variant_.tile;
  const double share = variant_.mirrors && p.is_gram() ? 0.5 : 1;
  const double steps = share * tiles(p.batch, matrices) * tiles(p.m, m) * tiles(p.n, n) * p.k / k;
  return weights_[kLaunch] * kMicrosecond +
         (weights_[kSteps] + weights_[kUnpaddedSteps]) * steps * step_seconds_ / device_.sm_count;
}

}  // namespace sgemm
