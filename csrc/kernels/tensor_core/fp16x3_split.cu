// fp16x3's first pass: scales each row, splits it into halves and takes its census.
//
// The scale needs the row's largest entry, so a cluster of blocks holds a strip of rows in
// registers while it finds that. Memory is then read once, whichever way the operand lies.
#include <cuda_fp16.h>

#include <cmath>

#include "device/launch.cuh"
#include "device/ptx/cluster.cuh"
#include "device/ptx/grid_dependency.cuh"
#include "kernels/tensor_core/fp16x3.h"
#include "kernels/tensor_core/shrinkage.cuh"

namespace sgemm::fp16x3 {
namespace {

constexpr int kMostThreads = 256, kMostStripRows = 32, kMostClusterBlocks = 8;
constexpr int kHeld = 8;  // octets that a thread keeps in registers; the rest are read twice
constexpr int kTopExponent = 14;    // a row's largest entry is scaled into [2^14, 2^15)
constexpr float kTiny = 0x1p-14f;   // scaled entries below this lose bits
constexpr float kFloorPerTiny = 8;  // derived in docs/accuracy.md
constexpr Summation kSummation{16, 8, false, 0.6f / 4, 0.6f / 4, 0.57f};

struct Job {
  Input from;  // rows x k
  int64_t rows;
  SplitOperand to;
};

struct Arguments {
  Job jobs[2];
  int64_t k, slice_k;
  unsigned k_slices, strips_of_a;
  int steps, strip_rows, cluster_blocks;
};

struct Storage {
  unsigned largest[kMostStripRows];  // bits of a float that is not negative, so they sort alike
  unsigned tiny_count[kMostStripRows];
  Census census[kMostStripRows];
};

// Eight neighbours along K. Four threads make up a step of a row.
struct Octet {
  float x[8];
};

// One thread's view of its row: `length` entries are left from `first` on.
template <bool kAligned>
struct OctetReader {
  const float* first;
  int64_t stride;
  int length;

  __device__ __forceinline__ Octet read(int step) const {
    Octet octet{};
    const int k = step * kStepK;
    if constexpr (kAligned) {
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        float4 v = make_float4(0, 0, 0, 0);
        if (k + i < length) v = *reinterpret_cast<const float4*>(first + k + i);
        octet.x[i] = v.x, octet.x[i + 1] = v.y, octet.x[i + 2] = v.z, octet.x[i + 3] = v.w;
      }
    } else {
      const float* from = first + k * stride;
#pragma unroll
      for (int i = 0; i < 8; ++i, from += stride) {
        if (k + i < length) octet.x[i] = *from;
      }
    }
    return octet;
  }
};

// fmaxf skips NaN. No matter: Inf and NaN both leave NaN in a half, and NaN never certifies.
__device__ __forceinline__ float largest_of(const Octet& octet, float so_far) {
#pragma unroll
  for (const float x : octet.x) so_far = fmaxf(so_far, fabsf(x));
  return so_far;
}

__device__ __forceinline__ float power_of_two(int exponent) {
  return __int_as_float((exponent + 127) << 23);
}

__device__ __forceinline__ int exponent_of(unsigned bits) {
  return bits >> 23 ? static_cast<int>(bits >> 23) - 127 : -118 - __clz(bits);
}

// `place` counts the row's octets.
__device__ __forceinline__ void take_census(Census& census, const Octet& octet, unsigned place) {
  unsigned bits = 0;
#pragma unroll
  for (const float x : octet.x) count_entry(census, x), bits |= __float_as_uint(x);
  note_entries(census, bits, place, place + 1);
}

__device__ __forceinline__ void merge_into(Census& shared, const Census& census) {
  atomicAdd(&shared.nonzero, census.nonzero);
  atomicAdd(&shared.negative, census.negative);
  atomicOr(&shared.bits, census.bits);
  atomicMin(&shared.first, census.first);
  atomicMax(&shared.end, census.end);
}

// Scales in place, and returns how many entries are tiny.
__device__ __forceinline__ unsigned scale(Octet& octet, float first, float second) {
  unsigned tiny = 0;
#pragma unroll
  for (float& x : octet.x) {
    const float scaled = x * first * second;
    tiny += x != 0 && fabsf(scaled) < kTiny;
    x = scaled;
  }
  return tiny;
}

__device__ __forceinline__ void write_halves(const Octet& octet, Slab& slab, int row, int piece) {
  union {
    EightHalves packed;
    __half2 pairs[4];
  } high{}, low{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float x = octet.x[2 * i], y = octet.x[2 * i + 1];
    high.pairs[i] = __floats2half2_rn(x, y);
    const float2 kept = __half22float2(high.pairs[i]);
    low.pairs[i] = __floats2half2_rn((x - kept.x) * kLowScale, (y - kept.y) * kLowScale);
  }
  slab.high.at(row, piece) = high.packed;
  slab.low.at(row, piece) = low.packed;
}

// Where one thread works: on every `stride`-th step from `first` to `end`, in one row.
struct Share {
  int row_in_strip, row_in_tile, piece;
  int first, end, stride;
  Slab* slabs;
  Scale* scale;  // null unless this thread writes it
};

template <class Reader>
__device__ __forceinline__ void split_share(const Reader& reader, const Share& share,
                                            const Arguments& args) {
  const int cluster_blocks = args.cluster_blocks;
  Storage& shared = dynamic_shared<Storage>();
  const int first_unheld = share.first + kHeld * share.stride;

  float largest = 0;
#pragma unroll 2
  for (int step = first_unheld; step < share.end; step += share.stride) {
    largest = largest_of(reader.read(step), largest);
  }
  Octet held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = reader.read(share.first + i * share.stride);
  if (threadIdx.x < kMostStripRows) {
    shared.largest[threadIdx.x] = shared.tiny_count[threadIdx.x] = 0;
    shared.census[threadIdx.x] = {};
  }
  __syncthreads();
#pragma unroll
  for (const Octet& octet : held) largest = largest_of(octet, largest);

  unsigned top = __float_as_uint(largest);
  const auto share_in_quad = [&] {
    top = max(top, __shfl_xor_sync(~0u, top, 1));
    top = max(top, __shfl_xor_sync(~0u, top, 2));
  };
  share_in_quad();
  if (share.piece == 0) atomicMax(&shared.largest[share.row_in_strip], top);
  if (cluster_blocks > 1) {
    cluster_arrive();
    cluster_wait();
    for (int rank = share.piece; rank < cluster_blocks; rank += 4) {
      top = max(top, in_cluster_block(&shared, rank)->largest[share.row_in_strip]);
    }
    share_in_quad();
  } else {
    __syncthreads();
    top = shared.largest[share.row_in_strip];
  }

  const int exponent = top == 0 ? 0 : exponent_of(top) - kTopExponent;
  const int half = exponent >> 1, rest = exponent - half;
  const float first = power_of_two(-half), second = power_of_two(-rest);
  unsigned tiny = 0;
  Census census;
  const auto look_and_scale = [&](Octet& octet, int step) {
    take_census(census, octet, 4 * step + share.piece);
    tiny += scale(octet, first, second);
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) look_and_scale(held[i], share.first + i * share.stride);
  for (int step = first_unheld; step < share.end; step += share.stride) {
    Octet octet = reader.read(step);
    look_and_scale(octet, step);
    write_halves(octet, share.slabs[step], share.row_in_tile, share.piece);
  }
  Storage& totals = *in_cluster_block(&shared, 0);
  if (tiny > 0) atomicAdd(&totals.tiny_count[share.row_in_strip], tiny);
  census = merged(census, from_other_lane(census, 1));
  census = merged(census, from_other_lane(census, 2));
  if (share.piece == 0) merge_into(totals.census[share.row_in_strip], census);

  // Arriving before the stores spares the barrier from waiting for them.
  if (cluster_blocks > 1) cluster_arrive();
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int step = share.first + i * share.stride;
    if (step < share.end) write_halves(held[i], share.slabs[step], share.row_in_tile, share.piece);
  }
  cluster_blocks > 1 ? cluster_wait() : __syncthreads();
  if (share.scale) {
    // A row of zeros gives exact zeros, however many tiny entries the other side has.
    const float floor =
        top == 0 ? -INFINITY : kFloorPerTiny * shared.tiny_count[share.row_in_strip];
    *share.scale = {power_of_two(half), power_of_two(rest), floor,
                    shrinkage_of(shared.census[share.row_in_strip], kSummation, args.slice_k)};
  }
}

__global__ void __launch_bounds__(kMostThreads, 2) split(const __grid_constant__ Arguments args) {
  let_next_kernel_start();
  const unsigned rank = blockIdx.x % args.cluster_blocks;
  unsigned strip = blockIdx.x / args.cluster_blocks;
  const Job& job = args.jobs[strip >= args.strips_of_a];
  if (strip >= args.strips_of_a) strip -= args.strips_of_a;

  const unsigned quad = threadIdx.x / 4;
  const unsigned padded_row = strip * args.strip_rows + quad % args.strip_rows;
  const unsigned part = padded_row / (job.to.tiles * kTile),
                 row = padded_row % (job.to.tiles * kTile);
  const int steps_in_block = ceil_div(args.steps, args.cluster_blocks);
  Share share;
  share.row_in_strip = quad % args.strip_rows;
  share.row_in_tile = row % kTile;
  share.piece = threadIdx.x % 4;
  share.first = rank * steps_in_block + quad / args.strip_rows;
  share.end = min(args.steps, static_cast<int>(rank + 1) * steps_in_block);
  share.stride = blockDim.x / 4 / args.strip_rows;
  share.slabs = job.to.slabs + int64_t{padded_row / kTile} * args.steps;
  share.scale = share.first == 0 && share.piece == 0 ? job.to.scales + padded_row : nullptr;

  const int64_t first_k = part % args.k_slices * args.slice_k;
  const int k = at_most(at_most(args.k - first_k, args.slice_k), share.end * kStepK);
  const int length = row < job.rows ? k - 8 * share.piece : 0;
  const float* first = job.from.from(part / args.k_slices, row, first_k + 8 * share.piece).data;
  if (job.from.has_aligned_rows() && args.k % 4 == 0) {
    split_share(OctetReader<true>{first, 1, length}, share, args);
  } else {
    split_share(OctetReader<false>{first, job.from.col_stride, length}, share, args);
  }
}

}  // namespace

void launch_split(const Problem& p, const Workspace& w, const Context& context) {
  const int threads = w.steps <= 4 ? kMostThreads / 2 : kMostThreads;
  const int most_blocks = at_most(context.device.cluster_blocks, kMostClusterBlocks);
  const auto blocks_to_hold = [&](int rows) {
    return ceil_div(w.steps, kHeld * threads / 4 / rows);
  };
  // Clusters cost time, so narrow the strip first: down to one 32-byte sector across the rows,
  // or further where both operands lie along K.
  const bool along_k = p.a.col_stride == 1 && p.b.row_stride == 1;
  int strip_rows = kMostStripRows;
  while (strip_rows > (along_k ? 4 : 8) && blocks_to_hold(strip_rows) > 1) strip_rows /= 2;
  int cluster_blocks = 1;
  while (cluster_blocks < most_blocks && cluster_blocks < blocks_to_hold(strip_rows))
    cluster_blocks *= 2;

  const auto strips = [&](const SplitOperand& x) {
    return x.parts * x.tiles * (kTile / strip_rows);
  };
  const Arguments arguments{{{p.a, p.m, w.a}, {p.b.transposed(), p.n, w.b}},
                            p.k,
                            p.k_slices > 1 ? p.slice_k : p.k,
                            static_cast<unsigned>(p.k_slices),
                            strips(w.a),
                            w.steps,
                            strip_rows,
                            cluster_blocks};
  const int64_t blocks = int64_t{strips(w.a) + (p.kept_b ? 0 : strips(w.b))} * cluster_blocks;
  launch(split, {blocks, dim3(threads), sizeof(Storage), cluster_blocks}, context, arguments);
}

}  // namespace sgemm::fp16x3
