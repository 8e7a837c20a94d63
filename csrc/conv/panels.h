// Cuts a convolution in two, for one whose workspace or indices would be too large.
#pragma once

#include <algorithm>
#include <optional>

#include "conv/convolution.h"

namespace sgemm::conv {

inline Problem some_images(Problem p, int64_t first, int64_t end) {
  p.batch = end - first;
  for (Strided* x : {&p.input, &p.output}) x->data += first * x->outer_stride;
  return p;
}

inline Problem some_groups(Problem p, int64_t first, int64_t end) {
  p.groups = end - first;
  p.input.data += first * p.in_channels * p.input.channel_stride;
  p.output.data += first * p.out_channels * p.output.channel_stride;
  p.weight.data += first * p.out_channels * p.weight.outer_stride;
  const int64_t biases = p.result == Result::kInput ? p.in_channels : p.out_channels;
  if (p.bias) p.bias += first * biases * p.bias_stride;
  return p;
}

// For the weight of one group.
inline Problem some_in_channels(Problem p, int64_t first, int64_t end) {
  p.in_channels = end - first;
  for (Strided* x : {&p.input, &p.weight}) x->data += first * x->channel_stride;
  return p;
}

// The length that a cut along this axis divides: the input's where that is the result.
inline int64_t length_of(const Problem& p, int axis) {
  return p.result == Result::kInput ? p.axes[axis].inputs : p.axes[axis].outputs;
}

// A range of that length, with all of the other tensor that the filter joins to it.
inline Problem some_positions(Problem p, int axis, int64_t first, int64_t end) {
  struct Range {
    int64_t first, end;
  };
  const auto within = [](int64_t size, int64_t first, int64_t end) -> Range {  // never empty
    first = std::clamp<int64_t>(first, 0, size - 1);
    return {first, std::clamp(end, first + 1, size)};
  };
  Axis& x = p.axes[axis];
  const int64_t reach = (x.taps - 1) * x.dilation;
  Range inputs{first, end}, outputs{first, end};
  if (p.result == Result::kInput) {
    outputs = within(x.outputs, ceil_div(first + x.padding - reach, x.stride),
                     ceil_div(end + x.padding, x.stride));
  } else {
    inputs = within(x.inputs, first * x.stride - x.padding,
                    (end - 1) * x.stride - x.padding + reach + 1);
  }
  x.inputs = inputs.end - inputs.first, x.outputs = outputs.end - outputs.first;
  x.padding += inputs.first - outputs.first * x.stride;
  p.input.data += inputs.first * p.input.strides[axis];
  p.output.data += outputs.first * p.output.strides[axis];
  return p;
}

struct Halved {
  Problem first, second;
  bool share_results;  // the second's sums must be added to the first's
};

// By groups, then by images, and then across the longest axis, which keeps the overlaps small.
// `by_channels` is for a weight whose workspace fewer points would hardly shrink.
inline std::optional<Halved> halve(const Problem& p, bool by_channels = false) {
  const auto by = [&](int64_t size, bool share_results, auto part) {
    return Halved{part(p, 0, size / 2), part(p, size / 2, size), share_results};
  };
  const bool is_weight = p.result == Result::kWeight;
  if (p.groups > 1) return by(p.groups, false, some_groups);
  if (by_channels) return by(p.in_channels, false, some_in_channels);
  if (p.batch > 1) return by(p.batch, is_weight, some_images);
  int axis = 0;
  for (int i = 1; i < kAxes; ++i) {
    if (length_of(p, i) > length_of(p, axis)) axis = i;
  }
  if (length_of(p, axis) == 1) return {};
  return by(length_of(p, axis), is_weight, [&](const Problem& whole, int64_t first, int64_t end) {
    return some_positions(whole, axis, first, end);
  });
}

}  // namespace sgemm::conv
