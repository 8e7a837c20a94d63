// fp16x3's first pass: scales each row, splits it into halves and takes its census.
//
// The scale needs the row's largest entry, so a cluster of blocks holds a strip of rows in
// registers while it finds that. Memory is then read once, whichever way the operand lies.
#include <cmath>

#include "gemm/fp16x3/fp16x3.h"
#include "ptx/cluster.cuh"
#include "ptx/grid_dependency.cuh"
#include "runtime/launch.cuh"
#include "tile/shrinkage.cuh"
#include "tile/split.cuh"
#include "tile/vector_access.cuh"

namespace sgemm::fp16x3 {
namespace {

constexpr int kMostThreads = 256, kMostStripRows = 32, kMostClusterBlocks = 8;
constexpr int kHeld = 8;  // octets that a thread keeps in registers; the rest are read twice
constexpr float kFloorPerTiny = 8;  // derived in docs/accuracy.md
constexpr Summation kSummation{16, 4, 8, false, 0.9f};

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
  DenseRow dense_row;
};

struct Storage {
  unsigned largest[kMostStripRows];  // bits of a float that is not negative, so they sort alike
  unsigned tiny_count[kMostStripRows];
  Census census[kMostStripRows];
};

// Eight neighbours along K. Four threads make up a step of a row.
struct alignas(16) Octet {
  float x[8];
};

// One thread's view of its row: `length` entries are left from `first` on.
struct OctetReader {
  const float* first;
  int64_t stride;
  int length;
  bool aligned;

  // Those of every `apart`-th step from `step` on.
  template <int kCount>
  __device__ __forceinline__ void read(Octet (&octets)[kCount], int step, int apart = 0) const {
    for (Octet& octet : octets) octet = {};
    int k = step * kStepK;
    if (aligned) {
#pragma unroll
      for (Octet& octet : octets) {
#pragma unroll
        for (int i = 0; i < 8; i += 4) {
          if (k + i < length) four_at(octet.x[i]) = four_at(first[k + i]);
        }
        k += apart * kStepK;
      }
    } else {
#pragma unroll
      for (Octet& octet : octets) {
        const float* from = first + k * stride;
#pragma unroll
        for (int i = 0; i < 8; ++i, from += stride) {
          if (i < length - k) octet.x[i] = *from;
        }
        k += apart * kStepK;
      }
    }
  }
};

// What a thread has seen of its row.
struct Survey {
  float largest =
      0;  // fmaxf skips NaN. Inf and NaN both leave NaN in a half, which never certifies
  unsigned least_key = ~0u;  // sorts like the entries' sizes, but with zero last
  Census census;

  // `place` counts the row's octets.
  __device__ __forceinline__ void add(const Octet& octet, unsigned place) {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float x = octet.x[i];
      largest = fmaxf(largest, fabsf(x));
      least_key = min(least_key, 2 * __float_as_uint(x) - 2);
      bits |= __float_as_uint(x);
      if (i < kSummation.counted) count_entry(census, x);
    }
    note_entries(census, bits, place, place + 1);
  }

  __device__ __forceinline__ float least_nonzero() const {
    return __uint_as_float(least_key / 2 + 1);  // -0 if there is none
  }
};

__device__ __forceinline__ void merge_into(Census& shared, const Census& census) {
  atomicAdd(&shared.nonzero, census.nonzero);
  atomicAdd(&shared.negative, census.negative);
  atomicOr(&shared.bits, census.bits);
  atomicMin(&shared.first, census.first);
  atomicMax(&shared.end, census.end);
}

__device__ __forceinline__ unsigned count_tiny(const Octet& octet, RowScaling scaled) {
  unsigned tiny = 0;
#pragma unroll
  for (const float x : octet.x) tiny += x != 0 && fabsf(scaled(x)) < kTiny;
  return tiny;
}

__device__ __forceinline__ void write_halves(const Octet& octet, RowScaling scaled, Slab& slab,
                                             int row, int high_piece) {
  union {
    EightHalves packed;
    __half2 pairs[4];
  } high{}, low{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    split_to_fp16(scaled(octet.x[2 * i]), scaled(octet.x[2 * i + 1]), high.pairs[i], low.pairs[i]);
  }
  slab.at(row, high_piece) = high.packed;
  slab.at(row, high_piece ^ Slab::kPieces) = low.packed;
}

// Where one thread works: on every `stride`-th step from `first` to `end`, in one row.
struct Share {
  int row_in_strip, row_in_tile, piece, high_piece;
  int first, end, stride;
  Slab* slabs;
  Scale* scale;  // null unless this thread writes it
};

__device__ __forceinline__ void split_share(const OctetReader& reader, const Share& share,
                                            const Arguments& args) {
  const int cluster_blocks = args.cluster_blocks;
  Storage& shared = dynamic_shared<Storage>();
  const int first_unheld = share.first + kHeld * share.stride;

  Survey survey;
  // Two at a time, to have more loads in flight. One past the end reads as zeros.
#pragma unroll 1
  for (int step = first_unheld; step < share.end; step += 2 * share.stride) {
    Octet octets[2];
    reader.read(octets, step, share.stride);
    for (int i = 0; i < 2; ++i) survey.add(octets[i], 4 * (step + i * share.stride) + share.piece);
  }
  Octet held[kHeld];
  reader.read(held, share.first, share.stride);
  if (threadIdx.x < kMostStripRows) {
    shared.largest[threadIdx.x] = shared.tiny_count[threadIdx.x] = 0;
    shared.census[threadIdx.x] = {};
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kHeld; ++i)
    survey.add(held[i], 4 * (share.first + i * share.stride) + share.piece);

  unsigned top = __float_as_uint(survey.largest);
  Census census = survey.census;
  const auto share_in_quad = [&] {
#pragma unroll
    for (const int lanes : {1, 2}) {
      top = max(top, __shfl_xor_sync(~0u, top, lanes));
      census = merged(census, from_other_lane(census, lanes));
    }
  };
  share_in_quad();
  if (share.piece == 0) {
    atomicMax(&shared.largest[share.row_in_strip], top);
    merge_into(shared.census[share.row_in_strip], census);
  }
  if (cluster_blocks > 1) {
    cluster_arrive();
    cluster_wait();
    census = {};
    for (int rank = share.piece; rank < cluster_blocks; rank += 4) {
      const Storage& other = *in_cluster_block(&shared, rank);
      top = max(top, other.largest[share.row_in_strip]);
      if (share.first == 0) census = merged(census, other.census[share.row_in_strip]);
    }
    share_in_quad();
  } else {
    __syncthreads();
    top = shared.largest[share.row_in_strip];
    census = shared.census[share.row_in_strip];
  }

  const RowScaling scaled(top);
  // Tiny entries are rare, so they are counted by reading again: unrolled, this code would push
  // what follows out of the part of a kernel that is fetched ahead.
  const bool has_tiny = survey.least_nonzero() > 0 && scaled(survey.least_nonzero()) < kTiny;
  unsigned tiny = 0;
#pragma unroll 1
  for (int step = has_tiny ? share.first : first_unheld; step < share.end; step += share.stride) {
    Octet octet[1];
    reader.read(octet, step);
    if (has_tiny) tiny += count_tiny(octet[0], scaled);
    if (step >= first_unheld) {
      write_halves(octet[0], scaled, share.slabs[step], share.row_in_tile, share.high_piece);
    }
  }
  if (tiny > 0) atomicAdd(&in_cluster_block(&shared, 0)->tiny_count[share.row_in_strip], tiny);

  // Arriving before the stores spares the barrier from waiting for them.
  if (cluster_blocks > 1) cluster_arrive();
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int step = share.first + i * share.stride;
    if (step < share.end)
      write_halves(held[i], scaled, share.slabs[step], share.row_in_tile, share.high_piece);
  }
  cluster_blocks > 1 ? cluster_wait() : __syncthreads();
  if (share.scale) {
    // A row of zeros gives exact zeros, however many tiny entries the other side has.
    const float floor =
        top == 0 ? -INFINITY : kFloorPerTiny * shared.tiny_count[share.row_in_strip];
    const float loss = estimate_loss(census, kSummation, args.dense_row);
    *share.scale = {scaled.first_inverse(), scaled.second_inverse(), floor,
                    shrinkage_of(census, loss * (kUnitRoundoff * kLowScale))};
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
  share.high_piece = job.to.first_high + share.piece;
  share.first = rank * steps_in_block + quad / args.strip_rows;
  share.end = min(args.steps, static_cast<int>(rank + 1) * steps_in_block);
  share.stride = blockDim.x / 4 / args.strip_rows;
  share.slabs = job.to.slabs + int64_t{padded_row / kTile} * args.steps;
  share.scale = share.first == 0 && share.piece == 0 ? job.to.scales + padded_row : nullptr;

  const int64_t first_k = part % args.k_slices * args.slice_k;
  const int k = at_most(at_most(args.k - first_k, args.slice_k), share.end * kStepK);
  const int length = row < job.rows ? k - 8 * share.piece : 0;
  const float* first = job.from.from(part / args.k_slices, row, first_k + 8 * share.piece).data;
  const bool aligned = job.from.has_rows_of_fours(args.k);
  split_share({first, job.from.col_stride, length, aligned}, share, args);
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
                            context.slices.length,
                            static_cast<unsigned>(context.slices.count),
                            strips(w.a),
                            w.steps,
                            strip_rows,
                            cluster_blocks,
                            DenseRow(context.slices.length, kSummation)};
  const int64_t blocks =
      int64_t{strips(w.a) + (context.prepared_b ? 0 : strips(w.b))} * cluster_blocks;
  launch(split, {blocks, dim3(threads), sizeof(Storage), cluster_blocks}, context, arguments);
}

}  // namespace sgemm::fp16x3
