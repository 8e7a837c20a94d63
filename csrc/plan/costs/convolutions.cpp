// Predicts our time and cuDNN's, for each of a convolution's three sums.
#ifndef SGEMM_WITHOUT_CUDA

#include <algorithm>
#include <cmath>

#include "plan/costs/choices.h"
#include "plan/planner.h"

namespace sgemm::conv {
namespace {

enum Margin { kAgainstDirect, kAgainstTransformed };

// In the order of Result.
const Model* models_of(const std::string& row, const std::vector<Term>& terms) {
  return new Model[3]{{row + "/output", terms}, {row + "/input", terms}, {row + "/weight", terms}};
}

double product_over_axes(const Problem& p, int64_t Axis::* size) {
  double product = 1;
  for (const Axis& x : p.axes) product *= x.*size;
  return product;
}

// The sizes of a problem, and the time to move each of its tensors once.
struct Sizes {
  double taps, inputs, outputs;  // of one channel; the last two count the batch
  double input, weight, output;

  Sizes(const Problem& p, const Device& device)
      : taps(product_over_axes(p, &Axis::taps)),
        inputs(product_over_axes(p, &Axis::inputs) * p.batch),
        outputs(product_over_axes(p, &Axis::outputs) * p.batch) {
    const double per_float = p.groups * sizeof(float) / device.bytes_per_second;
    input = per_float * inputs * p.in_channels;
    weight = per_float * taps * p.in_channels * p.out_channels;
    output = per_float * outputs * p.out_channels;
  }
};

// The survey and the split each read about as much as the split writes, partly from L2. The weight
// is read and written across its rows, and so slowly.
Estimate ours(const Problem& p, const std::vector<PanelWork>& panels, const Device& device) {
  // clang-format off
  static const Model* const models = models_of("convolutions/ours", {
      {"launches", 23}, {"taps", 0.07}, {"workspace", 3.6}, {"input", 1.5}, {"weight", 15},
      {"output", 1.5}, {"steps", 2}, {"half steps", 1.2}});
  // clang-format on
  // With a K shorter than the second, Hopper's epilogue warps set the pace. Elsewhere there are
  // none, and a tile's epilogue follows its steps.
  constexpr double kStepsForTile = 5, kStepsToStore = 14, kStepsWithEpilogue = 8;
  const auto with_ends = [&](double steps) {
    return device.has(kWgmma) ? std::max(steps + kStepsForTile, kStepsToStore)
                              : steps + kStepsWithEpilogue;
  };
  const double sm_flops = 3 * peak_flops(Arithmetic::kTf32x3, device) / device.sm_count;
  double workspace = 0, steps[2] = {};
  for (const PanelWork& panel : panels) {
    workspace += panel.workspace_bytes / device.bytes_per_second;
    steps[panel.has_half_tiles] += ceil_div(panel.tiles, device.sm_count) * panel.step_flops *
                                   with_ends(panel.steps) / sm_flops;
  }
  const Sizes s(p, device);
  return {&models[static_cast<int>(p.result)],
          {panels.size() * kMicrosecond, s.taps * kMicrosecond, workspace, s.input, s.weight,
           s.output, steps[0], steps[1]}};
}

bool has_channels_last(const Problem& p) {
  return p.input.channel_stride == 1 && p.groups * p.in_channels > 1 &&
         product_over_axes(p, &Axis::inputs) > 1;
}

// Whether cuDNN may use Winograd's method or an FFT, which save arithmetic and cost traffic.
bool has_fast_transform(const Problem& p) {
  const auto is_dense = [](const Axis& x) {
    return x.taps > 1 && x.stride == 1 && x.dilation == 1;
  };
  return p.axes[0].inputs == 1 && is_dense(p.axes[1]) && is_dense(p.axes[2]) &&
         !has_channels_last(p);
}

// An implicit GEMM of m x n x k for each group. Which of its many kernels cuDNN will pick is not
// known, so the weights are fitted to its better times.
Estimate cudnn(const Problem& p, const Device& device) {
  // clang-format off
  constexpr Limit kLatency = Limit::kLatency, kThroughput = Limit::kThroughput;
  static const Model* const direct = models_of("convolutions/cudnn/direct", {
      {"launches", 14}, {"groups", 4, kLatency}, {"arithmetic", 1, kThroughput},
      {"padded arithmetic", 1, kThroughput}, {"traffic", 2}, {"chain", 0.02, kLatency},
      {"gathers", 0.5, kThroughput}, {"transposes", 3}, {"transposed traffic", 2}});
  static const Model* const transformed = models_of("convolutions/cudnn/transformed", {
      {"launches", 14}, {"groups", 4, kLatency}, {"arithmetic", 3, kThroughput},
      {"padded arithmetic", 1, kThroughput}, {"traffic", 6}, {"chain", 0.05, kLatency}});
  // clang-format on
  const Sizes s(p, device);
  double m = s.outputs, n = p.out_channels, k = s.taps * p.in_channels;
  if (p.result == Result::kWeight) std::swap(m, k);
  if (p.result == Result::kInput) {
    m = s.inputs, n = p.in_channels;
    k = s.taps * p.out_channels / product_over_axes(p, &Axis::stride);
  }
  double traffic = s.input;
  for (const Axis& x : p.axes) traffic *= std::min(1.0 * x.taps / x.stride, 1.0);
  traffic += s.weight + s.output;

  const bool transforms = has_fast_transform(p), transposes = has_channels_last(p);
  const double terms = transforms ? k / (s.taps * 4 / 9) : k;
  const double pace = device.architecture().sgemm_share / architecture_of(90).sgemm_share;
  const double arithmetic = 2 * p.groups * m * n * terms / (pace * device.fma_flops);
  // Winograd's products are channels by channels, on squares of 4 x 4 pixels.
  const auto padding = [](double size, int tile) { return std::ceil(size / tile) * tile / size; };
  const double padded = transforms
                            ? padding(p.in_channels, 64) * padding(p.out_channels, 64) *
                                  padding(p.axes[1].outputs, 4) * padding(p.axes[2].outputs, 4)
                            : padding(m, 128) * padding(n, 32);
  // Most kernels are launched for each group; those for one tap take a batch.
  const double groups = s.taps > 1 ? p.groups - 1 : 0;
  const double chain = p.result == Result::kOutput ? terms : 0;  // one block sums them all
  const double gathers = transforms ? 0 : p.groups * m * k * sizeof(float);
  return {&(transforms ? transformed : direct)[static_cast<int>(p.result)],
          {kMicrosecond, groups * kMicrosecond, arithmetic, arithmetic * padded, traffic,
           chain * kMicrosecond, gathers / device.bytes_per_second, transposes * kMicrosecond,
           transposes * traffic}};
}

}  // namespace

Contest contest(const Problem& p, const Device& device) {
  const std::vector<PanelWork> panels = work_of_panels(p, kWorkspaceCap, device);
  Contest contest{Op::kConvolution, ours(p, panels, device), cudnn(p, device),
                  has_fast_transform(p) ? kAgainstTransformed : kAgainstDirect};
  if (p.groups > 1) contest.clear_margin = 2;  // cuDNN may take half its estimate for groups
  if (panels.empty() || !device.meets(kNeeds) || !may_pay(Arithmetic::kFp16x3, device)) {
    contest.verdict = false;
  }
  return contest;
}

bool beats_torch(const Problem& p, const Device& device) {
  return contest(p, device).is_won(device);
}

}  // namespace sgemm::conv

#endif
