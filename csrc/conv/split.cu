// Writes a convolution's operands as float16 halves. A scale must be the same all along K, so it is
// one for each image where K runs over channels and shifts, and one for each channel where K runs
// over points. No block sees that much, so a survey of the tensor finds the scales first.
#include "conv/products.cuh"
#include "ptx/async_copy.cuh"
#include "runtime/launch.cuh"
#include "tile/warp_sum.cuh"

namespace sgemm::conv {
namespace {

using fp16x3::Octet;

// A block takes 32 channels of 32 slots in each of 8 segments.
constexpr int kChannels = kStepK, kSlots = 32, kSegments = 8, kThreads = kSlots * kSegments;

enum class Sum { kOverChannels, kOverPoints };

struct Job {
  Matrix from;
  Segments segments;
  Halves to;
  Notes scales;       // of images or of channels
  Notes tiny_counts;  // of slots or of channels
  Tally* tally;
};

// Which blocks there are. Those of neighbouring channels run together.
struct Blocks {
  Divisor channels, slots, eights;  // of segments

  Blocks(unsigned channels, unsigned slots, unsigned segments)
      : channels(ceil_div(channels, kChannels)),
        slots(ceil_div(slots, kSlots)),
        eights(segments / kSegments) {}

  int64_t count(int64_t groups) const {
    return groups * channels.value() * slots.value() * eights.value();
  }
};

struct Corner {
  unsigned channel, slot, segment, group;

  __device__ __forceinline__ explicit Corner(const Blocks& blocks) {
    group = blockIdx.x;
    channel = blocks.channels.divide(group) * kChannels;
    slot = blocks.slots.divide(group) * kSlots;
    segment = blocks.eights.divide(group) * kSegments;
  }
};

// A block's entries, which pass through shared memory so that every layout is read coalesced.
struct Patch {
  struct alignas(16) Point {
    int64_t offset;
    unsigned present;  // a bit for each channel
    unsigned image;
  } points[kThreads];
  Place channels[kChannels];
  // Padded, so that lanes along any one index fall in different banks.
  float values[kChannels][kSegments * (kSlots + 1) + 25];

  __device__ __forceinline__ float& at(int channel, int segment, int slot) {
    return values[channel][segment * (kSlots + 1) + slot];
  }

  // Each thread names the point in its lane's slot of its warp's segment. Absent entries become 0.
  // Returns how many of this thread's were present.
  __device__ __forceinline__ unsigned gather(const Matrix& from, const Corner& corner,
                                             unsigned point) {
    const int lane = threadIdx.x % 32, segment = threadIdx.x / 32;
    if (segment == 0) channels[lane] = from.channels.place(corner.channel + lane);
    __syncthreads();
    const Place place = from.points.place(point);
    const Point own =
        points[threadIdx.x] = {place.offset, present_at(place, from, corner), place.outer};
    __syncwarp();
    if (from.lies_along_channels) {
      const float* data = from.of_group(corner.group) + channels[lane].offset;
#pragma unroll 8
      for (int i = 0; i < kSlots; ++i) {
        const Point other = points[segment * kSlots + i];
        copy_async<1>(&at(lane, segment, i), data + other.offset, other.present >> lane & 1);
      }
    } else {
      const float* data = from.of_group(corner.group) + own.offset;
#pragma unroll 8
      for (int i = 0; i < kChannels; ++i) {
        copy_async<1>(&at(i, segment, lane), data + channels[i].offset, own.present >> i & 1);
      }
    }
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    return __popc(own.present);
  }

  __device__ __forceinline__ unsigned present_at(const Place& point, const Matrix& from,
                                                 const Corner& corner) const {
    if (from.has_plain_channels) {
      const bool exists = corner.channel + threadIdx.x % 32 < from.channels.count;
      return __ballot_sync(~0u, exists) * from.bounds.hold(point, {});
    }
    unsigned present = 0;
#pragma unroll 4
    for (int i = 0; i < kChannels; ++i)
      present |= unsigned{from.bounds.hold(point, channels[i])} << i;
    return present;
  }
};

// What a thread has seen.
struct Survey {
  float largest = 0;
  Census census;
  unsigned entries = 0, spared = 0;  // as in Tally; `spared` is the whole warp's

  // Inf and NaN count as zeros. They leave NaN in a half, and so fail only the results that read
  // them.
  __device__ __forceinline__ void add(float x) {
    const float finite = fabsf(x) < INFINITY ? x : 0;
    largest = fmaxf(largest, fabsf(finite));
    count_entry(census, finite);
    census.bits |= __float_as_uint(finite);
  }

  // All threads call it, once `of_block` is zero.
  __device__ __forceinline__ void add_to(Tally& whole, Tally& of_block) const {
    unsigned bits = census.bits;
    for (int lanes = 1; lanes < 32; lanes *= 2) bits |= __shfl_xor_sync(~0u, bits, lanes);
    const Tally of_warp{sum_over_warp(entries), sum_over_warp(census.nonzero),
                        sum_over_warp(census.negative), bits, spared};
    const auto merge = [](Tally& to, const Tally& from) {
      atomicAdd(&to.entries, from.entries), atomicAdd(&to.nonzero, from.nonzero);
      atomicAdd(&to.negative, from.negative), atomicOr(&to.bits, from.bits);
      if (from.spared) atomicAdd(&to.spared, from.spared);
    };
    if (threadIdx.x % 32 == 0) merge(of_block, of_warp);
    __syncthreads();
    if (threadIdx.x == 0) merge(whole, of_block);
  }
};

// A block takes consecutive points. Its slots count eights of them.
template <Sum kSum>
__global__ void __launch_bounds__(kThreads)
    survey(const __grid_constant__ Job job, const __grid_constant__ Blocks blocks) {
  __shared__ Patch patch;
  __shared__ unsigned largest[kThreads];  // of the block's images or channels
  __shared__ Tally tally;
  const Corner corner(blocks);
  const int lane = threadIdx.x % 32, segment = threadIdx.x / 32;
  largest[threadIdx.x] = 0;
  if (threadIdx.x == 0) tally = {};
  Survey seen;
  seen.entries = patch.gather(job.from, corner, corner.slot * kSegments + threadIdx.x);

  constexpr bool kByImage = kSum == Sum::kOverChannels;
#pragma unroll 8
  for (int i = 0; i < 32; ++i) {
    seen.add(kByImage ? patch.at(i, segment, lane) : patch.at(lane, segment, i));
  }
  const unsigned first = kByImage ? patch.points[0].image : corner.channel;
  if (seen.largest > 0) {
    atomicMax(&largest[kByImage ? patch.points[threadIdx.x].image - first : lane],
              __float_as_uint(seen.largest));
  }
  seen.add_to(*job.tally, tally);
  if (largest[threadIdx.x]) {
    atomicMax(&job.scales.at(corner.group, first + threadIdx.x).largest, largest[threadIdx.x]);
  }
}

// A warp writes the 512 bytes of one slot at a time, in each plane.
template <Sum kSum>
__global__ void __launch_bounds__(kThreads)
    split(const __grid_constant__ Job job, const __grid_constant__ Blocks blocks) {
  __shared__ Patch patch;
  const Corner corner(blocks);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  patch.gather(job.from, corner, job.segments.point(corner.segment + warp, corner.slot + lane));

#pragma unroll
  for (int i = 0; i < kSlots / kSegments; ++i) {
    const unsigned own = warp + i * kSegments, slot = corner.slot + own;
    if (slot >= job.segments.slots) return;
    Octet octet;
    if constexpr (kSum == Sum::kOverChannels) {
      const int segment = lane % 8, piece = lane / 8;
      unsigned bits = 0;
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        bits |= __float_as_uint(octet.x[k] = patch.at(8 * piece + k, segment, own));
      }
      const unsigned image = patch.points[segment * kSlots + own].image;
      const RowScaling scaled(job.scales.at(corner.group, image).largest);
      job.to.from(corner.group, corner.channel / kChannels, slot)
          .write(octet, scaled, segment, piece);
      Note& note = job.tiny_counts.at(corner.group, slot * kSegments + segment);
      if (bits << 1) note.largest = 1;
      if (const unsigned tiny = count_tiny(octet, scaled)) atomicAdd(&note.tiny, tiny);
    } else {
#pragma unroll
      for (int k = 0; k < 8; ++k) octet.x[k] = patch.at(lane, k, own);
      Note& note = job.scales.at(corner.group, corner.channel + lane);
      const RowScaling scaled(note.largest);
      job.to.from(corner.group, slot, corner.channel / 8)
          .write(octet, scaled, lane, corner.segment / kSegments);
      if (const unsigned tiny = count_tiny(octet, scaled)) atomicAdd(&note.tiny, tiny);
    }
  }
}

// A block takes a row of the weights, which it reads twice.
__global__ void __launch_bounds__(kThreads)
    split_weights(const __grid_constant__ Correlation product) {
  __shared__ Note note;
  __shared__ Tally tally;
  const unsigned group = blockIdx.x / product.padded_rows, row = blockIdx.x % product.padded_rows;
  const unsigned terms = product.steps * kStepK;
  const auto read = [&](unsigned term) {
    const float* entry = product.weight_at(group, row, term);
    return entry ? *entry : 0.f;
  };
  if (threadIdx.x == 0) note = {}, tally = {};
  __syncthreads();

  Survey seen;
  const int lane = threadIdx.x % 32;
#pragma unroll 2
  for (unsigned chunk = threadIdx.x / 32; chunk < product.steps / 2; chunk += kThreads / 32) {
    unsigned busy = 0;  // of the chunk's four instructions
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const float x = read((2 * chunk + step) * kStepK + lane);
      const unsigned nonzero = __ballot_sync(~0u, x != 0);
      busy += (nonzero << 16 != 0) + (nonzero >> 16 != 0);
      seen.add(x);
    }
    if (lane < 16) seen.entries += busy;
    seen.spared += busy * (4 - busy);
  }
  atomicMax(&note.largest, __float_as_uint(seen.largest));
  seen.add_to(product.tiles.tallies[0], tally);

  const RowScaling scaled(note.largest);
  for (unsigned first = 8 * threadIdx.x; first < terms; first += 8 * kThreads) {
    Octet octet;
#pragma unroll
    for (int k = 0; k < 8; ++k) octet.x[k] = read(first + k);
    product.weights.from(group, first / kStepK, 0).write(octet, scaled, row, first % kStepK / 8);
    if (const unsigned tiny = count_tiny(octet, scaled)) atomicAdd(&note.tiny, tiny);
  }
  __syncthreads();
  if (threadIdx.x == 0) product.of_rows.at(group, row) = note;
}

__global__ void __launch_bounds__(kThreads) clear(uint4* memory, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) memory[index] = {};
}

void launch_clear(size_t bytes, const Context& context) {
  const int64_t count = bytes / sizeof(uint4);
  launch(clear, {ceil_div(count, kThreads), dim3(kThreads)}, context,
         static_cast<uint4*>(context.workspace), count);
}

template <Sum kSum>
void launch_job(const Job& job, int64_t groups, unsigned padded_channels, int segments,
                const Context& context) {
  const Blocks surveys(job.from.channels.count, ceil_div(job.from.points.count, kSegments),
                       kSegments);
  const Blocks splits(padded_channels, job.segments.slots, segments);
  launch(survey<kSum>, {surveys.count(groups), dim3(kThreads)}, context, job, surveys);
  launch(split<kSum>, {splits.count(groups), dim3(kThreads)}, context, job, splits);
}

}  // namespace

void launch_split(const Correlation& x, const Context& context) {
  launch_clear(x.zeroed_bytes, context);
  launch(split_weights, {int64_t{x.groups} * x.padded_rows, dim3(kThreads)}, context, x);
  launch_job<Sum::kOverChannels>(
      {x.source, x.segments, x.points, x.of_images, x.of_slots, x.tiles.tallies + 1}, x.groups,
      x.blocks * kChannels, x.kSegments, context);
}

void launch_split(const WeightSums& x, const Context& context) {
  launch_clear(x.zeroed_bytes, context);
  launch_job<Sum::kOverPoints>(
      {x.output, x.of_output, x.outputs, x.of_rows, x.of_rows, x.tiles.tallies}, x.groups,
      x.padded_rows, x.kSegments, context);
  launch_job<Sum::kOverPoints>(
      {x.input, x.of_input, x.inputs, x.of_channels, x.of_channels, x.tiles.tallies + 1}, x.groups,
      x.padded_channels.value(), x.kSegments, context);
}

}  // namespace sgemm::conv
