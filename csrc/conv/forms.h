// Convolutions that an implicit GEMM over the channels would serve badly. Plain C++.
#pragma once

#include <algorithm>

#include "conv/convolution.h"

namespace sgemm::conv {

inline double product_over_axes(const Problem& p, int64_t Axis::* size) {
  double product = 1;
  for (const Axis& x : p.axes) product *= x.*size;
  return product;
}

// torch's double backward finds a weight's gradient so: it filters the input by the output.
inline bool has_image_sized_filter(const Problem& p) {
  const auto all = [&](int64_t Axis::* size) { return product_over_axes(p, size); };
  const double covered = std::min(all(&Axis::taps), all(&Axis::inputs) / all(&Axis::stride));
  return p.result == Result::kOutput && p.groups == 1 && !p.bias &&
         covered > 2 * all(&Axis::outputs);
}

// The same terms, as the weight's sum where the filter is image-sized. Outputs and taps trade
// places, and so do the images and the input's channels.
inline Problem with_small_filter(Problem p) {
  if (!has_image_sized_filter(p)) return p;
  p.result = Result::kWeight;
  std::swap(p.batch, p.in_channels);
  std::swap(p.weight, p.output);
  for (Strided* x : {&p.input, &p.weight, &p.output}) std::swap(x->outer_stride, x->channel_stride);
  for (Axis& x : p.axes) std::swap(x.outputs, x.taps), std::swap(x.stride, x.dilation);
  return p;
}

inline bool is_depthwise(const Problem& p) {
  return p.groups > 1 && std::min(p.in_channels, p.out_channels) == 1;
}

// A depthwise weight's sum has a kernel of its own, which launch_convolution() chooses.
namespace depthwise {

// Its indices have 32 bits.
inline bool suits(const Problem& p) {
  constexpr double kLimit = 1 << 28;
  if (p.result != Result::kWeight || !is_depthwise(p)) return false;
  for (int i = 0; i < kAxes; ++i) {
    const Axis& x = p.axes[i];
    const double stride = std::max({p.input.strides[i], p.output.strides[i], int64_t{1}});
    const double span = (16. * x.stride + x.taps) * x.dilation + 1. * x.outputs * x.stride;
    if (span + x.inputs + std::abs(x.padding) >= kLimit) return false;
    if (stride * x.stride * x.dilation >= kLimit) return false;
  }
  const double weights = product_over_axes(p, &Axis::taps) * p.in_channels * p.out_channels;
  return p.groups * weights < kLimit && p.batch * product_over_axes(p, &Axis::outputs) < kLimit;
}

// What the cost model must know of it. Both sums are over all warps.
struct Work {
  size_t workspace_bytes;
  double instructions, cache_lines;
  double rounds;  // of each thread's loop
};

Work work_of(const Problem& p, const Device& device);

void launch_weight_sums(const Problem& p, const Context& context);

}  // namespace depthwise
}  // namespace sgemm::conv
