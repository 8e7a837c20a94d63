// A convolution and its two gradients: what a caller gives, and what it can launch. Plain C++.
// As with products, launchers neither allocate nor synchronise.
#pragma once

#include <optional>

#include "core/kernel.h"
#include "kit/halves/slab.h"

namespace sgemm::conv {

constexpr int kAxes = 3;  // a convolution of fewer has leading axes of size 1

// Output o and tap i of the filter meet input o * stride + i * dilation - padding, which counts as
// zero if it lies outside. So any number of outputs is valid, and the padding may be negative.
struct Axis {
  int64_t inputs = 1, outputs = 1, taps = 1;
  int64_t stride = 1, padding = 0, dilation = 1;
};

// Strides count elements, and those of a tensor that is only read may be zero.
struct Strided {
  float* data = nullptr;
  int64_t outer_stride = 0, channel_stride = 0, strides[kAxes] = {};
};

// Each of the three tensors is a sum of products of the other two. A transposed convolution is the
// same three sums, with the input and the output swapped.
enum class Result { kOutput, kInput, kWeight };

constexpr Needs kNeeds = fp16x3::needs_of(fp16x3::kTile / 2);

// Every size is at least 1, and the GPU must meet kNeeds. The result overlaps nothing.
struct Problem {
  Result result;
  int64_t batch, groups, in_channels, out_channels;  // the channels are those of one group
  Axis axes[kAxes];
  Strided input;   // batch x (groups * in_channels) x inputs
  Strided weight;  // (groups * out_channels) x in_channels x taps
  Strided output;  // batch x (groups * out_channels) x outputs
  // One for each of the result's channels, unless that is the weight; or null.
  const float* bias = nullptr;
  int64_t bias_stride = 0;
};

// If this is false, Result::kInput may leave entries that have no terms as they are, so the caller
// first fills it with the bias, or with zeros.
inline bool reaches_every_input(const Problem& p) {
  for (const Axis& x : p.axes) {
    const bool is_dense = x.dilation == 1 || x.taps == 1;
    const bool has_gaps =
        is_dense ? x.taps < x.stride && x.outputs > 1 : x.stride > 1 || x.outputs < x.dilation;
    const int64_t last = (x.outputs - 1) * x.stride + (x.taps - 1) * x.dilation - x.padding;
    if (has_gaps || x.padding < 0 || last < x.inputs - 1) return false;
  }
  return true;
}

// At most `cap`, for which the problem is cut into panels. None if not even one output's fits.
std::optional<size_t> workspace_bytes(const Problem& p, size_t cap, const Device& device);

// Context::workspace has workspace_bytes() for the same cap.
void launch_convolution(const Problem& p, size_t cap, const Context& context);

// What the cost model must know of one panel.
struct PanelWork {
  size_t workspace_bytes;
  int64_t tiles;
  double steps;       // of each tile
  double step_flops;  // of a tile of full height
  bool has_half_tiles;
};

// Empty where workspace_bytes() is none.
std::vector<PanelWork> work_of_panels(const Problem& p, size_t cap, const Device& device);

}  // namespace sgemm::conv
