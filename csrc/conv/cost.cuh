// Predicts our time and cuDNN's, so that enable() can choose. The constants come from
// `python -m benchmarks.convolutions sweep` on an H100.
#pragma once

#include "conv/products.cuh"

namespace sgemm::conv {

inline double seconds_to_move(double bytes, const Device& device) {
  constexpr double kShareOfMemorySpeed = 0.8;
  return bytes / (kShareOfMemorySpeed * device.bytes_per_second);
}

inline double product_over_axes(const Problem& p, int64_t Axis::* size) {
  double product = 1;
  for (const Axis& x : p.axes) product *= x.*size;
  return product;
}

inline double bytes_of(const Problem& p, Result tensor) {
  const double of_group = tensor == Result::kOutput
                              ? product_over_axes(p, &Axis::outputs) * p.batch * p.out_channels
                          : tensor == Result::kInput
                              ? product_over_axes(p, &Axis::inputs) * p.batch * p.in_channels
                              : product_over_axes(p, &Axis::taps) * p.in_channels * p.out_channels;
  return sizeof(float) * of_group * p.groups;
}

// Of one panel. The survey and the split each read about as much as the split writes, partly from
// L2.
template <class Product>
double expected_seconds(const Product& product, size_t workspace_bytes, const Device& device) {
  constexpr double kFixedSeconds = std::is_same_v<Product, WeightSums> ? 31e-6 : 21e-6;
  constexpr double kPasses = 2.5, kShareOfTf32Peak = 0.48, kHalfTileShare = 0.66, kStepsForTile = 5;
  const double flops = kShareOfTf32Peak * device.tensor_ratio * device.fma_flops / device.sm_count;
  const double step = 2.0 * kTile * kTile * kStepK / flops;
  constexpr double kStepsToStore = 14;  // with a shorter K, the certifiers set the pace
  const double steps =
      std::max(1.0 * product.steps / product.tiles.slices() + kStepsForTile, kStepsToStore);
  const double multiply = ceil_div(product.tiles.tiles(), device.sm_count) * steps * step *
                          (product.tile_rows < kTile ? kHalfTileShare : 1);
  return kFixedSeconds + seconds_to_move(kPasses * workspace_bytes, device) + multiply;
}

// Once for all panels.
inline double seconds_to_store(const Problem& p, const Device& device) {
  constexpr double kPasses = 1.3;  // the stores are scattered
  return seconds_to_move(kPasses * bytes_of(p, p.result), device);
}

// Whether cuDNN may use Winograd's method or an FFT, which save arithmetic and cost traffic.
inline bool has_fast_transform(const Problem& p) {
  const auto is_dense = [](const Axis& x) {
    return x.taps > 1 && x.stride == 1 && x.dilation == 1;
  };
  return p.axes[0].inputs == 1 && is_dense(p.axes[1]) && is_dense(p.axes[2]);
}

// On the low side, since a call that we take must not be slower.
inline double cudnn_seconds(const Problem& p, const Device& device) {
  constexpr double kFixedSeconds = 10e-6, kShareOfFmaPeak = 0.5;
  constexpr int kLeastOutChannels = 32;
  constexpr double kTransformPasses = 5, kMostSaving = 6;
  constexpr double kSecondsForTerm = 25e-9;  // one block sums all the terms of an output
  const double taps = product_over_axes(p, &Axis::taps);
  const double out_channels =
      p.result == Result::kInput ? p.out_channels : round_up(p.out_channels, kLeastOutChannels);
  const double flops = 2 * product_over_axes(p, &Axis::outputs) * taps * p.batch * p.groups *
                       p.in_channels * out_channels;
  const double arithmetic = flops / (kShareOfFmaPeak * device.fma_flops);
  double of_input = bytes_of(p, Result::kInput);
  for (const Axis& x : p.axes) {
    if (p.result != Result::kInput && x.taps < x.stride) of_input *= 1.0 * x.taps / x.stride;
  }
  const double traffic = seconds_to_move(
      bytes_of(p, Result::kOutput) + of_input + bytes_of(p, Result::kWeight), device);
  double seconds = arithmetic + traffic;
  if (has_fast_transform(p)) {
    const double saving = std::min(taps * 4 / 9, kMostSaving);
    seconds = std::min(seconds, arithmetic / saving + kTransformPasses * traffic);
  }
  const double chain = p.result == Result::kOutput ? taps * p.in_channels * kSecondsForTerm : 0;
  return std::max(kFixedSeconds + seconds, chain);
}

}  // namespace sgemm::conv
