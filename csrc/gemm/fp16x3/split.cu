// fp16x3's first pass: scales each row, splits it into halves and takes its census.
//
// The scale needs the row's largest entry, so a cluster of blocks holds a strip of rows in
// registers while it finds that. Memory is then read once, whichever way the operand lies.
#include "gemm/fp16x3/fp16x3.h"
#include "gemm/fp16x3/survey.cuh"
#include "kit/copy/vector_access.cuh"
#include "ptx/cluster.cuh"
#include "ptx/grid_dependency.cuh"
#include "runtime/launch.cuh"

namespace sgemm::fp16x3 {
namespace {

constexpr int kMostThreads = 256, kMostStripRows = 32, kMostClusterBlocks = 8;
constexpr int kHeld = 8;  // octets that a thread keeps in registers; the rest are read twice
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
  bool counts_tiny;
  GroupedAxis axis;  // these two are for grouped products
  GroupList list;
};

struct Storage {
  unsigned largest[kMostStripRows];  // bits of a float that is not negative, so they sort alike
  unsigned tiny_count[kMostStripRows];
  Census census[kMostStripRows];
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

__device__ __forceinline__ void merge_into(Census& shared, const Census& census) {
  atomicAdd(&shared.nonzero, census.nonzero);
  atomicAdd(&shared.negative, census.negative);
  atomicOr(&shared.bits, census.bits);
  atomicMin(&shared.first, census.first);
  atomicMax(&shared.end, census.end);
}

__device__ __forceinline__ void write_halves(const Octet& octet, RowScaling scaled, Slab& slab,
                                             int row, int piece) {
  write_halves(octet, scaled, slab.high.at(row, piece), slab.low.at(row, piece));
}

// Where one thread works: on every `stride`-th step from `first` to `end`, in one row.
struct Share {
  int row_in_strip, row_in_tile, piece;
  int first, end, stride;
  int64_t length;  // of the whole row
  Slab* slabs;
  Scale* scale;  // null unless this thread writes it
  Span* span;
};

__device__ __forceinline__ void split_share(const OctetReader& reader, const Share& share,
                                            int cluster_blocks, DenseRow dense_row,
                                            bool counts_tiny) {
  Storage& shared = dynamic_shared<Storage>();
  const int first_unheld = share.first + kHeld * share.stride;

  Survey survey;
  // Two at a time, to have more loads in flight. One past the end reads as zeros.
#pragma unroll 1
  for (int step = first_unheld; step < share.end; step += 2 * share.stride) {
    Octet octets[2];
    reader.read(octets, step, share.stride);
    for (int i = 0; i < 2; ++i)
      survey.add(octets[i].x, 4 * (step + i * share.stride) + share.piece);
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
    survey.add(held[i].x, 4 * (share.first + i * share.stride) + share.piece);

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
  const bool has_tiny = counts_tiny && survey.has_tiny(scaled);
  unsigned tiny = 0;
#pragma unroll 1
  for (int step = has_tiny ? share.first : first_unheld; step < share.end; step += share.stride) {
    Octet octet[1];
    reader.read(octet, step);
    if (has_tiny) tiny += count_tiny(octet[0], scaled);
    if (step >= first_unheld) {
      write_halves(octet[0], scaled, share.slabs[step], share.row_in_tile, share.piece);
    }
  }
  if (tiny > 0) atomicAdd(&in_cluster_block(&shared, 0)->tiny_count[share.row_in_strip], tiny);

  // Arriving before the stores spares the barrier from waiting for them.
  if (cluster_blocks > 1) cluster_arrive();
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int step = share.first + i * share.stride;
    if (step < share.end)
      write_halves(held[i], scaled, share.slabs[step], share.row_in_tile, share.piece);
  }
  cluster_blocks > 1 ? cluster_wait() : __syncthreads();
  if (share.scale) {
    *share.scale = scale_of_row(top, shared.tiny_count[share.row_in_strip], census, dense_row, [&] {
      return LineView{{reader.first, 0, reader.stride}, share.length};
    });
    *share.span = {census.first, census.end};
  }
}

// What a row of the workspace is made from, and where its slabs begin.
struct Source {
  Input from;
  bool is_padding;
  int64_t k;  // of the slice or the group
  int steps;
  int64_t first_slab;
  DenseRow dense_row;
};

__device__ __forceinline__ Source source_of(const Arguments& args, const Job& job,
                                            unsigned padded_row) {
  const unsigned part = padded_row / (job.to.tiles * kTile),
                 row = padded_row % (job.to.tiles * kTile);
  const int64_t first_k = part % args.k_slices * args.slice_k;
  return {job.from.from(part / args.k_slices, row, first_k), row >= job.rows,
          at_most(args.k - first_k, args.slice_k),           args.steps,
          int64_t{padded_row / kTile} * args.steps,          args.dense_row};
}

// Returns false if no tile will read the row.
__device__ __forceinline__ bool place_in_group(const Arguments& args, const Job& job, bool is_of_a,
                                               unsigned padded_row, Source& source) {
  const unsigned tile = padded_row / kTile, part = tile / job.to.tiles;
  if (args.axis == GroupedAxis::kRows && !is_of_a) {
    return job.to.parts == 1 || args.list.has_pieces[part];
  }
  const unsigned index = args.axis == GroupedAxis::kRows ? tile : part;
  if (index >= *args.list.count) return false;
  const Piece piece = args.list.pieces[index];
  if (args.axis == GroupedAxis::kRows) {
    source.from = job.from.from(0, piece.first + int64_t{padded_row % kTile}, 0);
    source.is_padding = padded_row % kTile >= piece.length;
  } else {
    source.from = source.from.from(0, 0, piece.first);
    source.k = piece.length, source.steps = count_steps(piece.length);
    source.first_slab = first_slab(job.to, piece, tile % job.to.tiles);
    source.dense_row = DenseRow(piece.length, kSummation, args.dense_row.adder);
  }
  return true;
}

template <bool kIsGrouped>
__global__ void __launch_bounds__(kMostThreads, 2) split(const __grid_constant__ Arguments args) {
  let_next_kernel_start();
  const unsigned rank = blockIdx.x % args.cluster_blocks;
  unsigned strip = blockIdx.x / args.cluster_blocks;
  const bool is_of_a = strip < args.strips_of_a;
  const Job& job = args.jobs[!is_of_a];
  if (!is_of_a) strip -= args.strips_of_a;

  const unsigned quad = threadIdx.x / 4;
  const unsigned padded_row = strip * args.strip_rows + quad % args.strip_rows;
  Source source = source_of(args, job, padded_row);
  if (kIsGrouped && !place_in_group(args, job, is_of_a, padded_row, source)) return;
  const int steps_in_block = ceil_div(source.steps, args.cluster_blocks);
  Share share;
  share.row_in_strip = quad % args.strip_rows;
  share.row_in_tile = padded_row % kTile;
  share.piece = threadIdx.x % 4;
  share.first = rank * steps_in_block + quad / args.strip_rows;
  share.end = min(source.steps, static_cast<int>(rank + 1) * steps_in_block);
  share.stride = blockDim.x / 4 / args.strip_rows;
  share.length = source.k;
  share.slabs = job.to.slabs + source.first_slab;
  share.scale = share.first == 0 && share.piece == 0 ? job.to.scales + padded_row : nullptr;
  share.span = job.to.spans + padded_row;

  const int length =
      source.is_padding ? 0 : at_most(source.k, share.end * kStepK) - 8 * share.piece;
  const bool aligned =
      kIsGrouped ? source.from.has_rows_of_fours(source.k) : job.from.has_rows_of_fours(args.k);
  split_share({&source.from(0, 8 * share.piece), job.from.col_stride, length, aligned}, share,
              args.cluster_blocks, source.dense_row, args.counts_tiny);
}

// The blocks are shaped for rows of `usual_steps`, and can split any.
template <bool kIsGrouped>
void launch_strips(const Problem& p, const Workspace& w, int usual_steps, const GroupPanel& panel,
                   const Context& context) {
  const int threads = usual_steps <= 4 ? kMostThreads / 2 : kMostThreads;
  const int most_blocks = at_most(context.device.cluster_blocks, kMostClusterBlocks);
  const auto blocks_to_hold = [&](int rows) {
    return ceil_div(usual_steps, kHeld * threads / 4 / rows);
  };
  // Clusters cost time, so narrow the strip first: down to one 32-byte sector across the rows,
  // or further where both operands lie along K.
  const bool along_k = (!w.a.slabs || p.a.col_stride == 1) && p.b.row_stride == 1;
  int strip_rows = kMostStripRows;
  while (strip_rows > (along_k ? 4 : 8) && blocks_to_hold(strip_rows) > 1) strip_rows /= 2;
  int cluster_blocks = 1;
  while (cluster_blocks < most_blocks && cluster_blocks < blocks_to_hold(strip_rows))
    cluster_blocks *= 2;

  const auto strips = [&](const SplitOperand& x) {
    return x.slabs ? x.parts * x.tiles * (kTile / strip_rows) : 0;
  };
  const Arguments arguments{{{p.a, p.m, w.a}, {p.b.transposed(), p.n, w.b}},
                            p.k,
                            context.slices.length,
                            static_cast<unsigned>(context.slices.count),
                            strips(w.a),
                            w.steps,
                            strip_rows,
                            cluster_blocks,
                            DenseRow(context.slices.length, kSummation, adder_of(context.device)),
                            !p.is_normwise,
                            panel.axis,
                            panel.list};
  const bool splits_b = !context.prepared_b && w.b.slabs != w.a.slabs;
  const int64_t blocks = int64_t{strips(w.a) + (splits_b ? strips(w.b) : 0)} * cluster_blocks;
  if (blocks == 0) return;
  launch(split<kIsGrouped>, {blocks, dim3(threads), sizeof(Storage), cluster_blocks}, context,
         arguments);
}

}  // namespace

void launch_split(const Problem& p, const Workspace& w, const Context& context) {
  launch_strips<false>(p, w, w.steps, {}, context);
}

void launch_split_groups(const GroupPanel& panel, const Workspace& w, const Context& context) {
  const Problem& p = panel.problem;
  const int64_t usual_k = panel.axis == GroupedAxis::kRows ? p.k : ceil_div(p.k, p.batch);
  launch_strips<true>(p, w, count_steps(usual_k), panel,
                      {context.device, context.stream, context.tile, {1, p.k}});
}

}  // namespace sgemm::fp16x3
