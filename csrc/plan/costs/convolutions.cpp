// Predicts our time and cuDNN's, for each of a convolution's three sums.
#ifndef SGEMM_WITHOUT_CUDA

#include <algorithm>
#include <cmath>

#include "conv/forms.h"
#include "plan/costs/choices.h"
#include "plan/planner.h"

namespace sgemm::conv {
namespace {

// How cuDNN may compute a sum at best.
enum Method { kDirect, kFusedWinograd, kWinograd, kFft };

// In the order of thresholds_of(). The estimates err most where our tiles are half padding. The
// FFT for a weight shares that margin, since cuDNN picks it too seldom for a close fit.
constexpr int kDepthwiseMargin = 18;
int margin_for(const Problem& p, Method method) {
  const int kind = method != kDirect ? 2 : p.groups > 1;
  const bool is_thin = std::min(p.in_channels, p.out_channels) <= 32 ||
                       (method == kFft && p.result == Result::kWeight);
  return 3 * (2 * kind + is_thin) + static_cast<int>(p.result);
}

// In the order of Result.
const Model* models_of(const std::string& row, const std::vector<Term>& terms) {
  return new Model[3]{{row + "/output", terms}, {row + "/input", terms}, {row + "/weight", terms}};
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
      {"output", 1.5}, {"steps", 2}, {"half steps", 1.2}, {"weight's rows", 0.4}});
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
  const int64_t rows = round_up(p.result == Result::kInput ? p.in_channels : p.out_channels, 64);
  return {&models[static_cast<int>(p.result)],
          {panels.size() * kMicrosecond, s.taps * kMicrosecond, workspace, s.input, s.weight,
           s.output, steps[0], steps[1], kMicrosecond * p.groups * rows / device.sm_count}};
}

bool has_channels_last(const Problem& p) {
  return p.input.channel_stride == 1 && p.groups * p.in_channels > 1 &&
         product_over_axes(p, &Axis::inputs) > 1;
}

bool is_square(const Problem& p, int taps) {
  return p.axes[0].taps == 1 && p.axes[1].taps == taps && p.axes[2].taps == taps;
}

double padding(double size, int tile) { return std::ceil(size / tile) * tile / size; }

// The times of one group's GEMM of m x n x k, at the pace of cuBLAS.
struct ImplicitGemm {
  double arithmetic, padded_arithmetic, gathers;
  double chain;  // forward, one block sums all the terms

  ImplicitGemm(const Problem& p, const Sizes& s, double flops, const Device& device) {
    double m = s.outputs, n = p.out_channels, k = s.taps * p.in_channels;
    if (p.result == Result::kWeight) std::swap(m, k);
    if (p.result == Result::kInput) {
      m = s.inputs, n = p.in_channels;
      k = s.taps * p.out_channels / product_over_axes(p, &Axis::stride);
    }
    arithmetic = 2 * p.groups * m * n * k / flops;
    padded_arithmetic = arithmetic * padding(m, 128) * padding(n, 32);
    gathers = p.groups * m * k * sizeof(float) / device.bytes_per_second;
    chain = p.result == Result::kOutput ? k * kMicrosecond : 0;
  }

  double rough_seconds() const { return 1.7 * padded_arithmetic + 0.024 * chain; }
};

// Winograd's method and an FFT transform square tiles of the images into memory. They then take a
// product over the channels for each point of a tile.
struct Transform {
  bool is_winograd;
  bool is_seldom_chosen;  // by cuDNN's heuristics, which tile an FFT only for the input's gradient
  double arithmetic, traffic, chain;

  Transform(const Problem& p, bool searches, double flops, const Device& device) {
    const Axis &y = p.axes[1], &x = p.axes[2];
    const int64_t span = std::max(y.outputs + y.taps, x.outputs + x.taps) - 1;
    const bool is_weight_of_5x5 = is_square(p, 5) && p.result == Result::kWeight && span > 32;
    is_winograd = is_square(p, 3) || (is_weight_of_5x5 && searches);
    int side = is_winograd ? (x.taps == 3 ? 6 : 13) : span > 16 ? 32 : 16;
    if (is_weight_of_5x5 && !searches) side = 64;
    is_seldom_chosen = !is_winograd && span > side && p.result != Result::kInput;
    const auto tiles_along = [&](const Axis& a) { return ceil_div(a.outputs, side - a.taps + 1); };
    const double tiles = 1. * p.batch * tiles_along(y) * tiles_along(x);
    const double floats = p.groups * side * (is_winograd ? side : side + 2);
    const double ins = p.in_channels, outs = p.out_channels, sums[] = {ins, outs, tiles};
    arithmetic = (is_winograd ? 2 : 4) * floats * tiles * ins * outs / flops;
    traffic =
        2 * sizeof(float) * floats * (tiles * (ins + outs) + ins * outs) / device.bytes_per_second;
    chain = sums[static_cast<int>(p.result)] * kMicrosecond;
  }

  static bool suits(const Problem& p) {
    const auto is_dense = [](const Axis& x) {
      return x.taps > 1 && x.taps <= 32 && x.stride == 1 && x.dilation == 1;
    };
    return p.axes[0].inputs == 1 && is_dense(p.axes[1]) && is_dense(p.axes[2]);
  }
};

// Unless it searches, cuDNN often misses its best method, and we cannot know when. So the weights
// are fitted to its better times.
std::pair<Method, Estimate> cudnn(const Problem& p, bool searches, const Device& device) {
  // clang-format off
  constexpr Limit kLatency = Limit::kLatency, kThroughput = Limit::kThroughput;
  static const std::vector<Term> terms = {
      {"launches", 14}, {"groups", 4, kLatency}, {"traffic", 2}, {"transposes", 3},
      {"transposed traffic", 2}, {"arithmetic", 1, kThroughput}};
  const auto with = [](std::vector<Term> more) {
    return more.insert(more.begin(), terms.begin(), terms.end()), more;
  };
  static const auto of_gemm = with({{"padded arithmetic", 1, kThroughput},
                                    {"gathers", 0.5, kThroughput}, {"chain", 0.02, kLatency}});
  static const auto of_transform = with({{"padded products", 0.2, kThroughput}, {"tiles", 0.5},
                                         {"chain", 0.02, kLatency}});
  static const Model* const models[] = {
      models_of("convolutions/cudnn/direct", of_gemm),
      models_of("convolutions/cudnn/fused winograd", of_gemm),
      models_of("convolutions/cudnn/winograd", of_transform),
      models_of("convolutions/cudnn/fft", of_transform)};
  // clang-format on
  const Sizes s(p, device);
  double traffic = s.input;
  for (const Axis& x : p.axes) traffic *= std::min(1.0 * x.taps / x.stride, 1.0);
  traffic += s.weight + s.output;
  // Most kernels are launched for each group; those for one tap take a batch.
  const double groups = s.taps > 1 ? p.groups - 1 : 0, transposes = has_channels_last(p);
  const auto by = [&](Method method, auto... amounts) {
    return std::pair(
        method, Estimate{&models[method][static_cast<int>(p.result)],
                         {kMicrosecond, groups * kMicrosecond, traffic, transposes * kMicrosecond,
                          transposes * traffic, amounts...}});
  };

  const double flops =
      device.fma_flops * device.architecture().sgemm_share / architecture_of(90).sgemm_share;
  const ImplicitGemm gemm(p, s, flops, device);
  Method method = kDirect;
  if (Transform::suits(p)) {
    const Transform t(p, searches, flops, device);
    const bool pays = gemm.rough_seconds() > 2.25 * (t.arithmetic + t.traffic);
    if (pays && (searches || !t.is_seldom_chosen)) {
      const double padded = padding(p.in_channels, 64) * padding(p.out_channels, 64);
      return by(t.is_winograd ? kWinograd : kFft, t.arithmetic, t.arithmetic * padded, t.traffic,
                t.chain);
    }
    if (is_square(p, 3)) method = kFusedWinograd;
  }
  return by(method, gemm.arithmetic, gemm.padded_arithmetic, gemm.gathers, gemm.chain);
}

// torch has a kernel of its own for contiguous tensors. cuDNN, which gets the others, is as fast as
// the memory on the commonest filters, and slow on the rest.
Contest depthwise_contest(const Problem& p, const Device& device) {
  // clang-format off
  constexpr Limit kLatency = Limit::kLatency, kThroughput = Limit::kThroughput,
                  kMemory = Limit::kMemory;
  static const auto& ours = *new Model("convolutions/depthwise/ours", {
      {"launches", 8}, {"instructions", 1.5, kThroughput}, {"cache lines", 0.5, kThroughput},
      {"traffic", 1.3, kMemory}, {"rounds", 1, kLatency}, {"workspace", 3}});
  const auto model = [](const std::string& name, double arithmetic) {
    return Model("convolutions/depthwise/torch/" + name, {
        {"launches", 5}, {"arithmetic", arithmetic, kThroughput}, {"traffic", 1.2, kMemory},
        {"chain", 0.00005, kLatency}});
  };
  static const Model* const torchs = new Model[2]{model("own", 42), model("cudnn", 70)};
  // clang-format on
  const auto is_plain = [](const Axis& x) { return x.dilation == 1 && x.stride <= 2; };
  const bool is_tuned = has_channels_last(p) && (is_square(p, 3) || is_square(p, 5)) &&
                        p.in_channels == p.out_channels && is_plain(p.axes[1]) &&
                        is_plain(p.axes[2]);
  const Sizes s(p, device);
  const depthwise::Work work = depthwise::work_of(p, device);
  const double traffic = s.input + s.output,
               terms = s.outputs * s.taps * p.in_channels * p.out_channels;
  // An SM issues four instructions in a cycle, and reads one line of its cache.
  const double instructions_per_second = device.fma_flops / 64;
  Contest contest{
      Op::kConvolution,
      {&ours,
       {kMicrosecond, work.instructions / instructions_per_second,
        4 * work.cache_lines / instructions_per_second, traffic, work.rounds * kMicrosecond,
        work.workspace_bytes / device.bytes_per_second}},
      {&torchs[has_channels_last(p)],
       {kMicrosecond, 2 * p.groups * terms / device.fma_flops, traffic, s.outputs * kMicrosecond}},
      kDepthwiseMargin};
  contest.clear_margin = 2;
  constexpr double kLeastTerms = 1 << 23;  // with fewer, the host's time is the longer
  if (is_tuned || p.groups * terms < kLeastTerms) contest.verdict = false;
  return contest;
}

}  // namespace

Contest contest(const Problem& p, bool cudnn_searches, const Device& device) {
  if (depthwise::suits(p)) return depthwise_contest(p, device);
  const Problem launched = with_small_filter(p);
  const std::vector<PanelWork> panels = work_of_panels(launched, kWorkspaceCap, device);
  const auto [method, torchs] = cudnn(p, cudnn_searches, device);
  Contest contest{Op::kConvolution, ours(launched, panels, device), torchs, margin_for(p, method)};
  if (p.groups > 1) contest.clear_margin = 2;  // cuDNN may take half its estimate for groups
  if (panels.empty() || is_depthwise(p) || !device.meets(kNeeds) ||
      !may_pay(Arithmetic::kFp16x3, device)) {
    contest.verdict = false;
  }
  return contest;
}

bool beats_torch(const Problem& p, bool cudnn_searches, const Device& device) {
  return contest(p, cudnn_searches, device).is_won(device);
}

}  // namespace sgemm::conv

#endif
