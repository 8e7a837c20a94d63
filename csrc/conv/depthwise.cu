// The gradient of a depthwise filter, in FMA. A thread keeps the sums of a patch of taps for one
// filter. It takes a strip of outputs at a time, so that an input in a register meets several taps.
// Blocks sum slices of the strips, and a second kernel adds the slices in a fixed order.
#include "conv/forms.h"
#include "conv/geometry.cuh"
#include "kit/warp_sum.cuh"
#include "ptx/grid_dependency.cuh"
#include "runtime/launch.cuh"

namespace sgemm::conv::depthwise {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kBlocksOnSm = 4;
constexpr int kStrip = 8;

// Strips run down the images, so that in either layout a warp's lanes read neighbours in memory.
enum { kDepth, kAlong, kAcross };

struct Patch {
  int along, across;

  // For each strip.
  int input_loads() const { return (kStrip + along - 1) * across; }
  int instructions() const { return kStrip * along * across + 6 * (input_loads() + kStrip) + 70; }
};
constexpr Patch kPatches[] = {{3, 3}, {5, 5}, {7, 7}, {4, 1}, {16, 1}};

// An image of one row becomes a column.
Problem upright(Problem p) {
  if (p.axes[kAlong].outputs > 1) return p;
  std::swap(p.axes[kAlong], p.axes[kAcross]);
  for (Strided* x : {&p.input, &p.weight, &p.output}) {
    std::swap(x->strides[kAlong], x->strides[kAcross]);
  }
  return p;
}

// A strip's outputs lie `shift_step` apart and a patch's taps `period`, so that with any stride and
// dilation, output j and tap i meet the strip's input i + j.
struct Job {
  Problem p;
  FoldedAxis along{p.axes[kAlong]};
  int variant = cheapest_variant();
  Divisor patches_across{count_across(kPatches[variant])};
  Divisor patches_along{count_along(kPatches[variant])};
  unsigned patches = p.axes[kDepth].taps * patches_along.value() * patches_across.value();

  unsigned filters = p.groups * p.in_channels * p.out_channels;
  unsigned entries = filters * product_over_axes(p, &Axis::taps);
  unsigned filters_in_block = p.input.channel_stride == 1 && filters >= 16 ? 32 : 1;
  unsigned strips_in_round = kThreads / filters_in_block;
  unsigned blocks_in_slice = patches * ceil_div(filters, filters_in_block);

  // These number the strips of an image, the first of them fastest.
  Divisor columns = Divisor(p.axes[kAcross].outputs);
  Divisor interleaved = Divisor(std::min(along.shift_step, p.axes[kAlong].outputs));
  Divisor stacked = Divisor(ceil_div(p.axes[kAlong].outputs, kStrip* along.shift_step));
  Divisor layers = Divisor(p.axes[kDepth].outputs);
  unsigned strips =
      p.batch * layers.value() * stacked.value() * interleaved.value() * columns.value();

  unsigned strips_in_slice, slices;
  float* partials;  // slices x taps x filters

  Job(const Problem& problem, const Context& context)
      : p(upright(problem)), partials(static_cast<float*>(context.workspace)) {
    // Two waves even out the SMs' shares. A block's reduction costs about one round.
    constexpr int64_t kWaves = 2, kLeastRounds = 2;
    const int64_t wanted =
        ceil_div(kWaves * kBlocksOnSm * context.device.sm_count, blocks_in_slice);
    strips_in_slice = strips_in_round *
                      std::max<int64_t>(ceil_div(strips, wanted * strips_in_round), kLeastRounds);
    slices = ceil_div(strips, strips_in_slice);
  }

 private:
  unsigned count_along(Patch x) const { return along.phases * ceil_div(along.shifts, x.along); }
  unsigned count_across(Patch x) const { return ceil_div(p.axes[kAcross].taps, x.across); }

  int cheapest_variant() const {
    const auto cost = [&](Patch x) {
      return 1. * count_along(x) * count_across(x) * x.instructions();
    };
    const auto is_cheaper = [&](Patch x, Patch y) { return cost(x) < cost(y); };
    return std::min_element(std::begin(kPatches), std::end(kPatches), is_cheaper) - kPatches;
  }
};

// An index for each axis.
struct Position {
  int at[kAxes];

  __device__ __forceinline__ int64_t offset_in(const Strided& x) const {
    return at[0] * x.strides[0] + at[1] * x.strides[1] + at[2] * x.strides[2];
  }
};

// Evenly spaced entries. It counts bytes, so that an address takes one instruction and not five.
class Run {
 public:
  __device__ __forceinline__ Run(const float* first, int step)
      : first_(reinterpret_cast<uintptr_t>(first)), step_(4 * step) {}

  __device__ __forceinline__ float at(int index, bool exists) const {
    const auto* entry = reinterpret_cast<const float*>(first_ + int64_t{step_} * index);
    return exists ? __ldg(entry) : 0;
  }

 private:
  uintptr_t first_;
  int step_;
};

// `input` and `output` point to the filter's channels in the first image.
template <int kTapsAlong, int kTapsAcross>
__device__ __forceinline__ void add_strip(const Job& job, const float* input, const float* output,
                                          Position tap, unsigned strip,
                                          float (&sums)[kTapsAcross][kTapsAlong]) {
  const Problem& p = job.p;
  const int spacing = job.along.shift_step, input_spacing = spacing * int(p.axes[kAlong].stride);
  Position first, met;
  first.at[kAcross] = job.columns.divide(strip);
  first.at[kAlong] = job.interleaved.divide(strip);
  first.at[kAlong] += job.stacked.divide(strip) * kStrip * spacing;
  first.at[kDepth] = job.layers.divide(strip);
#pragma unroll
  for (int i = 0; i < kAxes; ++i) {
    const Axis& x = p.axes[i];
    met.at[i] = first.at[i] * int(x.stride) + tap.at[i] * int(x.dilation) - int(x.padding);
  }
  const auto inputs = [&](int axis) { return unsigned(p.axes[axis].inputs); };
  if (unsigned(met.at[kDepth]) >= inputs(kDepth)) return;
  output += strip * p.output.outer_stride + first.offset_in(p.output);
  input += strip * p.input.outer_stride + met.offset_in(p.input);

  bool exists[kStrip];
  float gradients[kStrip];
  const Run of_output(output, spacing * int(p.output.strides[kAlong]));
#pragma unroll
  for (int j = 0; j < kStrip; ++j) {
    exists[j] = first.at[kAlong] + j * spacing < int(p.axes[kAlong].outputs);
    gradients[j] = of_output.at(j, exists[j]);
  }
#pragma unroll
  for (int column = 0; column < kTapsAcross; ++column) {
    const int across = column * int(p.axes[kAcross].dilation);
    const unsigned length =
        unsigned(met.at[kAcross] + across) < inputs(kAcross) ? inputs(kAlong) : 0;
    const Run of_input(input + int64_t{across} * int(p.input.strides[kAcross]),
                       input_spacing * int(p.input.strides[kAlong]));
    float window[kStrip + kTapsAlong - 1];
#pragma unroll
    for (int i = 0; i < kStrip + kTapsAlong - 1; ++i) {
      window[i] = of_input.at(i, unsigned(met.at[kAlong] + i * input_spacing) < length);
    }
#pragma unroll
    for (int j = 0; j < kStrip; ++j) {
#pragma unroll
      for (int i = 0; i < kTapsAlong; ++i) {
        // A zero in place of an absent output would make NaN of an input's Inf.
        if (exists[j]) sums[column][i] = fmaf(gradients[j], window[i + j], sums[column][i]);
      }
    }
  }
}

template <int kTapsAlong, int kTapsAcross>
__global__ void __launch_bounds__(kThreads, kBlocksOnSm)
    sum_strips(const __grid_constant__ Job job) {
  __shared__ float of_warps[kWarps][kTapsAcross * kTapsAlong][32];
  let_next_kernel_start();
  const Problem& p = job.p;
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned slice = blockIdx.x / job.blocks_in_slice, block = blockIdx.x % job.blocks_in_slice;
  const unsigned filter = block / job.patches * job.filters_in_block + lane % job.filters_in_block;
  const unsigned phases = job.along.phases, period = job.along.period;
  unsigned patch = block % job.patches;
  const int across = job.patches_across.divide(patch) * kTapsAcross;
  const unsigned along = job.patches_along.divide(patch);
  const Position tap{
      {int(patch), int(along % phases + along / phases * kTapsAlong * period), across}};

  float sums[kTapsAcross][kTapsAlong] = {};
  if (filter < job.filters) {
    // One of the two counts is 1.
    const float* input = p.input.data + filter / unsigned(p.out_channels) * p.input.channel_stride;
    const float* output =
        p.output.data + filter / unsigned(p.in_channels) * p.output.channel_stride;
    const unsigned begin = slice * job.strips_in_slice + threadIdx.x / job.filters_in_block;
    const unsigned end = min((slice + 1) * job.strips_in_slice, job.strips);
#pragma unroll 1
    for (unsigned strip = begin; strip < end; strip += job.strips_in_round) {
      add_strip(job, input, output, tap, strip, sums);
    }
  }
#pragma unroll
  for (int i = 0; i < kTapsAcross * kTapsAlong; ++i) {
    of_warps[warp][i][lane] = sums[i / kTapsAlong][i % kTapsAlong];
  }
  __syncthreads();

  const unsigned rows = p.axes[kAlong].taps, columns = p.axes[kAcross].taps;
  for (unsigned i = warp; i < kTapsAcross * kTapsAlong; i += kWarps) {
    const unsigned row = tap.at[kAlong] + i % kTapsAlong * period, column = across + i / kTapsAlong;
    if (row >= rows || column >= columns) continue;
    float sum = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) sum += of_warps[other][i][lane];
    if (job.filters_in_block == 1) sum = sum_over_warp(sum);
    const unsigned entry =
        ((tap.at[kDepth] * rows + row) * columns + column) * job.filters + filter;
    if (lane < job.filters_in_block && filter < job.filters) {
      job.partials[int64_t{slice} * job.entries + entry] = sum;
    }
  }
}

constexpr int kLanesForEntry = 8;

__global__ void __launch_bounds__(kThreads) add_slices(const __grid_constant__ Job job) {
  const Problem& p = job.p;
  const unsigned entry = (blockIdx.x * kThreads + threadIdx.x) / kLanesForEntry;
  const unsigned first = threadIdx.x % kLanesForEntry,
                 slices = entry < job.entries ? job.slices : 0;
  wait_for_previous_kernel();
  float sum = 0;
#pragma unroll 8
  for (unsigned slice = first; slice < slices; slice += kLanesForEntry) {
    sum += job.partials[int64_t{slice} * job.entries + entry];
  }
  sum = sum_over_warp<kLanesForEntry>(sum);
  if (first > 0 || entry >= job.entries) return;
  const unsigned filter = entry % job.filters, tap = entry / job.filters;
  const unsigned rows = p.axes[kAlong].taps, columns = p.axes[kAcross].taps, ins = p.in_channels;
  const Position position{
      {int(tap / columns / rows), int(tap / columns % rows), int(tap % columns)}};
  p.weight.data[filter / ins * p.weight.outer_stride + filter % ins * p.weight.channel_stride +
                position.offset_in(p.weight)] = sum;
}

template <int kVariant = 0>
auto kernel_for(int variant) {
  if constexpr (kVariant + 1 < std::size(kPatches)) {
    if (variant > kVariant) return kernel_for<kVariant + 1>(variant);
  }
  return sum_strips<kPatches[kVariant].along, kPatches[kVariant].across>;
}

// About how many lines of 128 bytes one load of a warp touches.
double lines_in_load(const Job& job, const Strided& x, bool is_input) {
  const auto step = [&](int axis) {
    return x.strides[axis] * (is_input ? job.p.axes[axis].stride : 1);
  };
  const double columns = job.columns.value(), interleaved = job.interleaved.value();
  const double lines = job.filters_in_block > 1 ? x.channel_stride
                       : columns > 1            ? step(kAcross) + 32 / columns
                                                : step(kAlong) * (1 + kStrip / interleaved);
  return std::clamp(lines, 1., 32.);
}

}  // namespace

Work work_of(const Problem& p, const Device& device) {
  const Job job(p, {device});
  const Patch patch = kPatches[job.variant];
  const double rounds = ceil_div(job.strips, job.strips_in_round);
  const double warps = 1. * job.blocks_in_slice * kWarps;
  const double lines = patch.input_loads() * lines_in_load(job, job.p.input, true) +
                       kStrip * lines_in_load(job, job.p.output, false);
  return {sizeof(float) * job.slices * job.entries,
          warps * (rounds + job.slices) * patch.instructions(), warps * rounds * lines,
          rounds / job.slices};
}

void launch_weight_sums(const Problem& p, const Context& context) {
  const Job job(p, context);
  launch(kernel_for(job.variant), {int64_t{job.slices} * job.blocks_in_slice, kThreads}, context,
         job);
  const int64_t blocks = ceil_div(int64_t{job.entries} * kLanesForEntry, kThreads);
  launch(add_slices, starting_early({blocks, kThreads}), context, job);
}

}  // namespace sgemm::conv::depthwise
