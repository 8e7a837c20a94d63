// Writes a convolution's operands as float16 halves. A scale must be the same all along K, so it is
// one for each image where K runs over channels and shifts, and one for each channel where K runs
// over points. No block sees that much, so a survey of the tensor finds the scales first.
#include <type_traits>

#include "conv/weight_row.cuh"

namespace sgemm::conv {
namespace {

using fp16x3::Octet;

enum class Sum { kOverChannels, kOverPoints };

struct Job {
  Matrix from;
  Segments segments;
  SplitTensor to;
  PerGroup<unsigned> largest;  // the bits of a magnitude, for each image or channel
  PerGroup<Tally> tallies;     // for each slot or channel
};

// What a sum over channels needs besides.
struct ImageJob : Job {
  PointSurvey survey;
  PointScales scales;
  bool may_scale_points;
};

template <Sum kSum>
using JobOf = std::conditional_t<kSum == Sum::kOverChannels, ImageJob, Job>;

// A block of the survey takes a run of consecutive points. The runs go along eight segments at a
// time, as the split's bricks do. The split goes the other way, and so begins with what is in L2.
struct Runs {
  unsigned in_segment;
  Blocks blocks;

  Runs(const Matrix& from, unsigned segments)
      : in_segment(ceil_div(from.points.count, segments * kThreads)),
        blocks(from.channels.count, in_segment * kThreads, segments) {}

  __device__ __forceinline__ unsigned first_point(const Corner& corner) const {
    const unsigned index = corner.slot / kSlots;
    return ((corner.segment + index % kSegments) * in_segment + index / kSegments) * kThreads;
  }
};

struct SurveyStorage {
  Brick brick;
  unsigned largest[kThreads], faintest[kThreads];  // of the block's images or channels
  Tally tallies[kChannels];
};

template <Sum kSum>
__device__ __forceinline__ void survey(SurveyStorage& shared, const JobOf<kSum>& job,
                                       const Runs& runs, unsigned block) {
  auto& [brick, largest, faintest, tallies] = shared;
  const Corner corner(runs.blocks, block);
  const unsigned first_point = runs.first_point(corner);
  if (first_point >= job.from.points.count) return;
  const int lane = threadIdx.x % 32, segment = threadIdx.x / 32;
  largest[threadIdx.x] = faintest[threadIdx.x] = 0;
  if (segment == 0) tallies[lane] = {};
  brick.gather(job.from, corner, first_point + threadIdx.x);

  constexpr bool kByImage = kSum == Sum::kOverChannels;
  float own = 0;
  Tally seen{};
#pragma unroll 8
  for (int i = 0; i < 32; ++i) {
    const float x = kByImage ? brick.at(i, segment, lane) : brick.at(lane, segment, i);
    own = fmaxf(own, finite_size(x));
    if (!kByImage) seen.add(x);
  }
  const unsigned first = kByImage ? brick.points[0].image : corner.channel;
  const unsigned index = kByImage ? brick.points[threadIdx.x].image - first : lane;
  if (own > 0) atomicMax(&largest[index], __float_as_uint(own));
  if constexpr (kByImage) {
    float of_four = own;
    for (const int lanes : {1, 2}) of_four = fmaxf(of_four, __shfl_xor_sync(~0u, of_four, lanes));
    if (own > 0 && job.may_scale_points) {
      atomicMax(&job.survey.of_points.at(corner.group, first_point + threadIdx.x),
                __float_as_uint(own));
      if (lane % 4 == 0 && corner.channel + kChannels <= job.from.channels.count)
        atomicMax(&faintest[index], ~__float_as_uint(of_four));
    }
  } else {
    seen.add_to(tallies[lane]);
  }
  __syncthreads();
  if (largest[threadIdx.x])
    atomicMax(&job.largest.at(corner.group, first + threadIdx.x), largest[threadIdx.x]);
  if constexpr (kByImage) {
    if (faintest[threadIdx.x])
      atomicMax(&job.survey.faintest.at(corner.group, first + threadIdx.x), faintest[threadIdx.x]);
  } else if (segment == 0) {
    tallies[lane].add_to(job.tallies.at(corner.group, first + lane));
  }
}

__global__ void __launch_bounds__(kThreads)
    survey_channels(const __grid_constant__ Job job, const __grid_constant__ Runs runs) {
  __shared__ SurveyStorage shared;
  let_next_kernel_start();
  survey<Sum::kOverPoints>(shared, job, runs, blockIdx.x);
}

// The first blocks split the weights, whose scattered reads then hide behind the survey.
__global__ void __launch_bounds__(kThreads)
    survey_images(const __grid_constant__ ImageJob job, const __grid_constant__ Runs runs,
                  const __grid_constant__ Correlation product) {
  __shared__ union {
    WeightRow row;
    SurveyStorage images;
  } shared;
  let_next_kernel_start();
  const unsigned rows = product.groups * product.padded_rows;
  if (blockIdx.x < rows) {
    shared.row.split(product, blockIdx.x / product.padded_rows, blockIdx.x % product.padded_rows);
  } else {
    survey<Sum::kOverChannels>(shared.images, job, runs, blockIdx.x - rows);
  }
}

// A warp writes the 512 bytes of one slot at a time, in each plane.
template <Sum kSum>
__global__ void __launch_bounds__(kThreads)
    split(const __grid_constant__ JobOf<kSum> job, const __grid_constant__ Blocks blocks) {
  __shared__ Brick brick;
  let_next_kernel_start();
  const Corner corner(blocks, gridDim.x - 1 - blockIdx.x);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  brick.gather(job.from, corner, job.segments.point(corner.segment + warp, corner.slot + lane));

  unsigned tiny_in_channel = 0;  // all blocks add to the same few counts, so each thread adds once
#pragma unroll
  for (int i = 0; i < kSlots / kSegments; ++i) {
    const unsigned own = warp + i * kSegments, slot = corner.slot + own;
    if (slot >= job.segments.slots) break;
    Octet octet;
    if constexpr (kSum == Sum::kOverChannels) {
      const int segment = lane % 8, piece = lane / 8;
      Tally seen{};
#pragma unroll
      for (int k = 0; k < 8; ++k) seen.add(octet.x[k] = brick.at(8 * piece + k, segment, own));
      const unsigned image = brick.points[segment * kSlots + own].image;
      const unsigned of_image = job.largest.at(corner.group, image);
      const unsigned point = job.segments.point(segment, slot);
      unsigned of_point = of_image;
      if (job.survey.needs_scales(corner.group, image, of_image) && point < job.from.points.count) {
        of_point = job.survey.of_points.at(corner.group, point);
        if (piece == 0 && !*job.survey.is_uneven) atomicOr(job.survey.is_uneven, 1);
      }
      const RowScaling scaled(job.scales.choose(corner.group, slot * kSegments + segment, of_point,
                                                of_image, corner.channel == 0 && piece == 0));
      job.to.from(corner.group, corner.channel / kChannels, slot)
          .write(octet, scaled, segment, piece);
      unsigned counts = seen.nonzero() | seen.negative() << 8 | count_tiny(octet, scaled) << 16;
      for (const int lanes : {8, 16}) {
        counts += __shfl_xor_sync(~0u, counts, lanes),
            seen.bits |= __shfl_xor_sync(~0u, seen.bits, lanes);
      }
      const Tally all{counts % 256 | 1ull * (counts / 256 % 256) << 32, seen.bits, counts >> 16};
      if (piece == 0) all.add_to(job.tallies.at(corner.group, slot * kSegments + segment));
    } else {
#pragma unroll
      for (int k = 0; k < 8; ++k) octet.x[k] = brick.at(lane, k, own);
      const RowScaling scaled(job.largest.at(corner.group, corner.channel + lane));
      job.to.from(corner.group, slot, corner.channel / 8)
          .write(octet, scaled, lane, corner.segment / kSegments);
      tiny_in_channel += count_tiny(octet, scaled);
    }
  }
  if (tiny_in_channel)
    atomicAdd(&job.tallies.at(corner.group, corner.channel + lane).tiny, tiny_in_channel);
}

__global__ void __launch_bounds__(kThreads) clear(uint4* memory, int64_t count) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) memory[index] = {};
}

void launch_clear(size_t bytes, const Context& context) {
  const int64_t count = bytes / sizeof(uint4);
  launch(clear, starting_early({ceil_div(count, kThreads), kThreads}), context,
         static_cast<uint4*>(context.workspace), count);
}

void launch_by_channel(const Job& job, int64_t groups, unsigned padded_channels,
                       const Context& context) {
  const Runs runs(job.from, WeightSums::kSegments);
  launch(survey_channels, starting_early({runs.blocks.count(groups), kThreads}), context, job,
         runs);
  const Blocks bricks(padded_channels, job.segments.slots, WeightSums::kSegments);
  launch(split<Sum::kOverPoints>, starting_early({bricks.count(groups), kThreads}), context, job,
         bricks);
}

}  // namespace

void launch_split(const Correlation& x, const Context& context) {
  launch_clear(x.zeroed_bytes, context);
  const ImageJob job{{x.source, x.segments, x.points, x.of_images, x.of_slots},
                     x.survey,
                     x.point_scales,
                     x.can_sum_by_shift()};
  const Runs runs(x.source, x.kSegments);
  const int64_t rows = int64_t{x.groups} * x.padded_rows;
  launch(survey_images, starting_early({rows + runs.blocks.count(x.groups), kThreads}), context,
         job, runs, x);
  const Blocks bricks(x.blocks * kChannels, x.segments.slots, x.kSegments);
  launch(split<Sum::kOverChannels>, starting_early({bricks.count(x.groups), kThreads}), context,
         job, bricks);
}

void launch_split(const WeightSums& x, const Context& context) {
  launch_clear(x.zeroed_bytes, context);
  launch_by_channel({x.output, x.of_output, x.outputs, x.of_rows.largest, x.of_rows.tallies},
                    x.groups, x.padded_rows, context);
  launch_by_channel({x.input, x.of_input, x.inputs, x.of_channels.largest, x.of_channels.tallies},
                    x.groups, x.padded_channels.value(), context);
}

}  // namespace sgemm::conv
