#include "core/cost_model.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string_view>
#include <unordered_map>

namespace sgemm {
namespace {

// The correction is a network with one hidden layer, whose input weights all variants share.
constexpr int kHidden = 48;

struct Weights {
  double amounts[kAmountCount];
  float biases[kHidden], outputs[kHidden];
};

struct FittedWeights {
  std::string_view kernel;
  Tile tile;
  Weights weights;
};

// Defines kInputWeights, and kFitted, whose first row is for variants that have not been fitted.
#include "core/cost_weights.inc"

const Weights& weights_of(const Variant& variant) {
  static const auto by_variant = [] {
    std::unordered_map<const Variant*, const Weights*> found;
    for (const FittedWeights& row : kFitted) {
      const Kernel* named = find_kernel(row.kernel);
      if (!named) continue;
      for (const Variant& candidate : named->variants) {
        if (candidate.tile == row.tile) found[&candidate] = &row.weights;
      }
    }
    return found;
  }();
  const auto found = by_variant.find(&variant);
  return found == by_variant.end() ? kFitted[0].weights : *found->second;
}

// How much of the tensor cores' peak mma.sync can reach. On a B200, whose float16 peak is 2,250
// TFLOP/s, FlashAttention-2 gets 381 (github.com/Dao-AILab/flash-attention/issues/1589). It does
// more than multiply, so the limit is taken as a quarter, which is an A100's rate per SM and clock.
double mma_sync_share(int capability) {
  if (capability == 90) return 0.6;        // the rest takes wgmma
  if (capability / 10 == 10) return 0.25;  // the rest takes tcgen05
  return 1;
}

// Float32 FLOP/s, if all three products ran at the tensor cores' peak.
double peak_flops(Arithmetic arithmetic, const Device& device) {
  const double share = device.has_wgmma ? 1 : mma_sync_share(device.capability);
  const double tf32x3 = device.fma_flops * device.tensor_ratio * share / 3;
  return arithmetic == Arithmetic::kFloat32  ? device.fma_flops
         : arithmetic == Arithmetic::kTf32x3 ? tf32x3
                                             : 2 * tf32x3;
}

template <class T>
bool is_unaligned(const View<T>& view) {
  return !view.has_aligned_rows() && !view.transposed().has_aligned_rows();
}

// A straight line between powers of two: close enough, and far cheaper than a logarithm.
float rough_log2(float x) {
  int32_t bits;
  std::memcpy(&bits, &x, sizeof(bits));
  return bits * 0x1p-23f - 127;
}

// Beyond the sizes that were fitted, the correction should stay as it was at the edge.
float log_within(double x, float low, float high) { return std::clamp(rough_log2(x), low, high); }

double correction(const Workload& workload, const Weights& weights) {
  float hidden[kHidden];
  std::copy_n(weights.biases, kHidden, hidden);
  for (int trait = 0; trait < kTraitCount; ++trait) {
    for (int i = 0; i < kHidden; ++i) hidden[i] += kInputWeights[trait][i] * workload.traits[trait];
  }
  float exponent = 0;
  for (int i = 0; i < kHidden; ++i)
    exponent += weights.outputs[i] * hidden[i] / (1 + std::abs(hidden[i]));
  return std::exp(exponent);
}

}  // namespace

Workload workload_of(const Problem& p, const Kernel& kernel, const Variant& variant,
                     const Device& device) {
  constexpr double kMicrosecond = 1e-6;
  const Tile& tile = variant.tile;
  const int64_t rows = ceil_div(p.m, tile.m), cols = ceil_div(p.n, tile.n);
  const int64_t blocks = ceil_div(p.batch, tile.matrices) * p.k_slices * rows * cols;
  const int resident = std::clamp<size_t>(device.shared_per_sm / (variant.shared_bytes + 1024), 1,
                                          variant.resident_blocks);
  const double per_sm = ceil_div(blocks, device.sm_count);
  const double waves = ceil_div(blocks, device.sm_count * resident);
  const int64_t depth = p.k_slices > 1 ? p.slice_k : p.k;
  const double steps = ceil_div(depth, tile.k);
  const double step = 2.0 * tile.matrices * tile.m * tile.n * tile.k * device.sm_count /
                      peak_flops(kernel.arithmetic, device);

  const double per_float = sizeof(float) / device.bytes_per_second;
  const auto floats = [&](const Input& view, int64_t size) {
    return 1.0 * (view.batch_stride == 0 ? 1 : p.batch) * size * p.k;
  };
  const double operands = (floats(p.a, p.m) + floats(p.b, p.n)) * per_float;
  const double results = 1.0 * p.parts() * p.m * p.n * per_float;
  const double prepared = kernel.workspace_bytes ? kernel.workspace_bytes(p) : 0;

  Workload workload;
  auto& amounts = workload.amounts;
  amounts[kLaunch] = kMicrosecond;
  amounts[kPreparedBytes] = prepared ? operands + prepared / device.bytes_per_second : 0;
  amounts[kSumLaunch] = p.k_slices > 1 ? kMicrosecond : 0;
  amounts[kSummedBytes] = p.k_slices > 1 ? results + results / p.k_slices : 0;
  amounts[kSteps] = per_sm * steps * step;
  amounts[kTiles] = per_sm * step;
  amounts[kSerialSteps] = waves * steps * kMicrosecond;
  amounts[kSerialTiles] = waves * kMicrosecond;
  amounts[kOperandBytes] = operands;
  amounts[kRereadBytes] = 1.0 * p.batch * p.k * (p.m * cols + p.n * rows) * per_float;
  amounts[kResultBytes] = results;

  const auto flag = [](bool value) { return value ? 1.f : 0.f; };
  const auto share = [](double used, double offered) { return log_within(used / offered, -6, 0); };
  const auto time = [&](Amount amount) {
    return log_within(amounts[amount] / kMicrosecond, -4, 9);
  };
  const double whole_tiles = 1.0 * (p.m / tile.m) * (p.n / tile.n);
  // clang-format off
  workload.traits = {
      flag(p.a.is_row_major()), flag(p.b.is_row_major()), flag(p.d.is_row_major()),
      flag(is_unaligned(p.a)), flag(is_unaligned(p.b)), flag(is_unaligned(p.d)),
      flag(p.m % 4 == 0), flag(p.n % 4 == 0), flag(p.k % 4 == 0),
      flag(p.m % 32 == 0), flag(p.n % 32 == 0), flag(p.k % 32 == 0),
      share(p.m, rows * tile.m), share(p.n, cols * tile.n), share(depth, steps * tile.k),
      share(blocks, per_sm * device.sm_count), static_cast<float>(whole_tiles / (rows * cols)),
      log_within(p.batch, 0, 16), log_within(p.m, 0, 20), log_within(p.n, 0, 20),
      log_within(p.k, 0, 20), log_within(p.k_slices, 0, 10), log_within(per_sm, 0, 10),
      log_within(rows, 0, 3), log_within(cols, 0, 3), log_within(steps, 0, 5),
      time(kSteps), time(kSerialSteps), time(kSerialTiles),
      time(kOperandBytes), time(kRereadBytes), time(kResultBytes)};
  // clang-format on
  return workload;
}

double predict_seconds(const Workload& workload, const Variant& variant) {
  const Weights& weights = weights_of(variant);
  const auto cost = [&](int first, int end) {
    double sum = 0;
    for (int i = first; i < end; ++i) sum += weights.amounts[i] * workload.amounts[i];
    return sum;
  };
  const double throughput = cost(kSteps, kSerialSteps), latency = cost(kSerialSteps, kOperandBytes);
  const double memory = cost(kOperandBytes, kAmountCount);
  const double overlapped =
      std::sqrt(throughput * throughput + latency * latency + memory * memory);
  return (cost(kLaunch, kSteps) + overlapped) * correction(workload, weights);
}

}  // namespace sgemm
