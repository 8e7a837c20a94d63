// Restates any convolution as one of stride 1 along a single line of points:
//
//     output(point, k) = sum over shifts s and channels c of input(point + s, c) weight(k, s; c)
//
// docs/architecture.md draws the two steps, which fold the stride and flatten the axes.
#pragma once

#include <numeric>

#include "conv/matrix.cuh"

namespace sgemm::conv {

// Tap `phase + shift * period` of output o reads the input's point `o + shift * shift_step` in that
// phase, where point q of a phase is the input at `q * stride + phase * dilation - padding`.
struct FoldedAxis {
  int64_t period, phases, shifts, whole_shifts, shift_step;
  int64_t pitch;  // points from one line to the next

  explicit FoldedAxis(const Axis& x) {
    const int64_t common = std::gcd(x.stride, x.dilation);
    period = x.stride / common, shift_step = x.dilation / common;
    phases = std::min(period, x.taps), shifts = ceil_div(x.taps, period);
    whole_shifts = (x.taps - phases) / period + 1;

    // The padding that a line begins with can also end the line before it.
    const auto points_in = [&](int64_t span) {
      return ceil_div(std::max<int64_t>(span, 0), x.stride);
    };
    const int64_t points = x.outputs + reach();
    const int64_t leading = points_in(x.padding - (phases - 1) * x.dilation);
    const int64_t trailing = std::max<int64_t>(points - points_in(x.inputs + x.padding), 0);
    pitch = points - std::min({leading, trailing, reach()});
  }

  int64_t reach() const { return (shifts - 1) * shift_step; }
};

// Whether 32 bits can index the problem as a Geometry, with its padding and its tiles.
inline bool is_indexable(const Problem& p) {
  double points = p.batch, reach = 0, line = 1, channels = p.in_channels, shifts = 1;
  for (int i = kAxes - 1; i >= 0; --i) {
    const Axis& x = p.axes[i];
    const double span = 1.0 * x.outputs * x.stride + 1.0 * x.taps * x.dilation;
    if (span + x.inputs + std::abs(1.0 * x.padding) >= kCoordinateLimit) return false;
    const FoldedAxis folded(x);
    reach += folded.reach() * line;
    line *= folded.pitch, channels *= folded.phases, shifts *= folded.shifts;
  }
  points = points * line + reach;
  constexpr double kPadding = 128, kLimit = 1 << 30;
  const double widest = std::max<double>(channels, p.out_channels) + kPadding;
  return points < kCoordinateLimit &&
         p.groups * (p.out_channels + kPadding) * (channels + kPadding) * shifts < kLimit &&
         p.groups * widest * (points + kPadding) < 64 * kLimit;
}

class Geometry {
  const Problem& p_;
  const FoldedAxis axes_[kAxes];

 public:
  // The problem must be indexable.
  explicit Geometry(const Problem& p)
      : p_(p), axes_{FoldedAxis(p.axes[0]), FoldedAxis(p.axes[1]), FoldedAxis(p.axes[2])} {}

  // A channel for each of the tensor's in each phase.
  Matrix input() const {
    const Strided& x = p_.input;
    return {
        x.data, p_.in_channels * x.channel_stride,
        Lattice(p_.batch, x.outer_stride,
                [&](int i) {
                  return ticks(axes_[i].pitch, p_.axes[i].stride, x.strides[i],
                               -p_.axes[i].padding);
                }),
        Lattice(p_.in_channels, x.channel_stride,
                [&](int i) { return ticks(axes_[i].phases, p_.axes[i].dilation, x.strides[i]); }),
        bounds(&Axis::inputs)};
  }

  // On the input's points, of which those beyond the end of a line are absent.
  Matrix output() const {
    const Strided& x = p_.output;
    return {x.data, p_.out_channels * x.channel_stride,
            Lattice(p_.batch, x.outer_stride,
                    [&](int i) { return ticks(axes_[i].pitch, 1, x.strides[i]); }),
            Lattice(p_.out_channels, x.channel_stride, [](int) { return ticks(1, 0, 0); }),
            bounds(&Axis::outputs)};
  }

  // A point for each shift of each of the output's channels, and the input's channels. Some phases
  // may lack the last shift.
  Matrix weight() const {
    const Strided& x = p_.weight;
    return {x.data, p_.out_channels * x.outer_stride,
            Lattice(p_.out_channels, x.outer_stride,
                    [&](int i) { return ticks(axes_[i].shifts, axes_[i].period, x.strides[i]); }),
            Lattice(p_.in_channels, x.channel_stride,
                    [&](int i) { return ticks(axes_[i].phases, 1, x.strides[i]); }),
            bounds(&Axis::taps)};
  }

  // Its offsets count points.
  Lattice shifts() const {
    return Lattice(1, 0,
                   [&](int i) { return ticks(axes_[i].shifts, axes_[i].shift_step, line(i)); });
  }

  // The places of shifts() that no phase lacks.
  Bounds whole_shifts() const {
    Bounds bounds;
    for (int i = 0; i < kAxes; ++i) bounds.sizes[i] = axes_[i].whole_shifts * axes_[i].shift_step;
    return bounds;
  }

  // The share of the folded weights that exist.
  float weight_density() const {
    float share = 1;
    for (int i = 0; i < kAxes; ++i)
      share *= 1.f * p_.axes[i].taps / (axes_[i].phases * axes_[i].shifts);
    return share;
  }

  float outputs_in_channel() const {
    float count = p_.batch;
    for (const Axis& x : p_.axes) count *= x.outputs;
    return count;
  }

  // Of the pairs of an output and a tap, those that read no padding.
  float share_inside() const {
    float share = 1;
    for (const Axis& x : p_.axes) {
      int64_t inside = 0;
      for (int64_t tap = 0; tap < x.taps; ++tap) {
        const auto outputs_before = [&](int64_t input) {
          const int64_t span = std::max<int64_t>(input + x.padding - tap * x.dilation, 0);
          return std::min(ceil_div(span, x.stride), x.outputs);
        };
        inside += outputs_before(x.inputs) - outputs_before(0);
      }
      share *= 1.f * inside / x.taps / x.outputs;
    }
    return share;
  }

  // About how many entries one of the input's channels has in each phase.
  float points_in_phase() const {
    float count = p_.batch;
    for (int i = 0; i < kAxes; ++i)
      count *= std::min(axes_[i].pitch, ceil_div(p_.axes[i].inputs, p_.axes[i].stride));
    return count;
  }

  // The last shift's offset.
  int64_t reach() const {
    int64_t sum = 0;
    for (int i = 0; i < kAxes; ++i) sum += axes_[i].reach() * line(i);
    return sum;
  }

 private:
  static Ticks ticks(int64_t count, int64_t step, int64_t stride, int64_t first = 0) {
    return {Divisor(count), static_cast<int>(first), static_cast<int>(step), stride};
  }

  Bounds bounds(int64_t Axis::* size) const {
    Bounds bounds;
    for (int i = 0; i < kAxes; ++i) bounds.sizes[i] = p_.axes[i].*size;
    return bounds;
  }

  // The points in one step along that axis.
  int64_t line(int axis) const {
    return axis + 1 == kAxes ? 1 : axes_[axis + 1].pitch * line(axis + 1);
  }
};

}  // namespace sgemm::conv
