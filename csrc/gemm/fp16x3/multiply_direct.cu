// The second pass of fp16x3's direct variant (see direct.h): a job for the tile kernel.
//
// The two warpgroups of consumers take turns: one splits a chunk of its rows while the other has
// the tensor cores.
#include "gemm/fp16x3/direct.h"
#include "gemm/fp16x3/job.cuh"
#include "gemm/fp16x3/running_split.cuh"
#include "kit/copy/streaming.h"
#include "ptx/box_copy.cuh"
#include "ptx/wgmma_from_registers.cuh"
#include "runtime/tensor_map.h"

namespace sgemm::fp16x3 {
namespace {

constexpr int kWarpgroups = kConsumers / 4, kBoxRows = 64, kBoxCols = 32;
constexpr int kRawStages = 2, kSplitStages = 3;
using RawRing = StageRing<kRawStages>;
using SplitRing = StageRing<kSplitStages>;
using Schedule = PlainSchedule<kBand>;

// A chunk of a warpgroup's rows. Its two boxes are its two steps if A lies along K, and otherwise
// its two halves of rows.
struct RawStage {
  alignas(1024) float boxes[2][kBoxRows * kBoxCols];
};
static_assert(kBoxRows == kChunkK && kBoxRows * kWarpgroups == kTile && 2 * kBoxCols == kChunkK);

struct Storage {
  union {
    struct {
      RawStage raw[kWarpgroups][kRawStages];
      Slab split[kSplitStages][2];
    } stages;
    TileRepair::Storage repair[kRepairGroups];
  };
  StagedTile staged;
  Handover handover;
  RawRing raw_rings[kWarpgroups];
  SplitRing split_ring;
};

// The operand that is read where it lies. The epilogue is fast only along rows, so for a D that
// lies the other way the kernel gets the transposed problem, in which this operand is B.
struct Direct {
  TensorMap map;
  bool is_b, along_k, is_batched, streams;
  DenseRow dense_row;
};

// The first of a consumer's two rows. They are neighbours, which avoids bank conflicts whichever
// way A lies; to wgmma they are eight apart.
__device__ __forceinline__ int own_row() { return threadIdx.x / 4 * 2; }

template <bool kAlongK>
__device__ __forceinline__ void read_chunk(const RawStage& stage, Pairs (&to)[2]) {
  const int row = own_row() % kBoxRows, k = threadIdx.x % 4 * 2;
  const auto swizzled = [](int line, int place) {
    return line * kBoxCols + (place ^ line % 8 * 4);
  };
  const auto pair_at = [](const float& x) { return reinterpret_cast<const float2&>(x); };
  constexpr int kNextLine = kBoxCols + 4;  // after an even one, as bits to flip
  const int first = kAlongK ? swizzled(row, k) : swizzled(k, row % kBoxCols);
#pragma unroll
  for (int octet = 0; octet < kChunkOctets; ++octet) {
    if constexpr (kAlongK) {
      const float* box = stage.boxes[octet / 4];
      to[0][octet] = pair_at(box[first ^ octet % 4 * 8]);
      to[1][octet] = pair_at(box[first ^ octet % 4 * 8 ^ kNextLine]);
    } else {
      const float* lines = stage.boxes[row / kBoxCols] + 8 * octet * kBoxCols;
      const float2 even = pair_at(lines[first]), odd = pair_at(lines[first ^ kNextLine]);
      to[0][octet] = {even.x, odd.x}, to[1][octet] = {even.y, odd.y};
    }
  }
}

__device__ __forceinline__ void wait_for_turn(int group) {
  barrier_sync(kFirstFreeBarrier + group, 32 * kConsumers);
}
__device__ __forceinline__ void pass_turn(int group) {
  barrier_arrive(kFirstFreeBarrier + 1 - group, 32 * kConsumers);
}

struct Cursors {
  RawRing::Cursor raw;
  SplitRing::Cursor split;
};

template <bool kAlongK>
__device__ __forceinline__ void multiply_chunks(Storage& shared, Cursors& at, int steps, int group,
                                                RunningSplit& rows, Accumulator& total,
                                                Accumulator& cross) {
  const Operand first_b(shared.stages.split);
  RawRing& raw_ring = shared.raw_rings[group];
  for (int step = 0; step < steps; step += 2, at.raw.advance(), at.split.advance()) {
    Pairs raw[2];
    raw_ring.wait_until_full(at.raw);
    read_chunk<kAlongK>(shared.stages.raw[group][at.raw.stage], raw);
    raw_ring.release_for_thread(at.raw.stage);
    rows.scale(raw, step * (kStepK / 8), [&](const float (&factors)[2]) {
      for_each_result(
          [&](int i, int j) { total[i][j] *= factors[j / 2], cross[i][j] *= factors[j / 2]; });
    });
    HalvesInRegisters high, low;
    high_halves(raw, high);
    pin_registers(high), pin_registers(cross);

    const Operand b = first_b.after(uniform(at.split.stage) * sizeof(shared.stages.split[0]));
    const auto of_b = [&](int instruction, bool is_low, int first_col = 0) {
      return b.after(instruction / 2 * sizeof(Slab) + first_col * (sizeof(Slab::Plane) / kTile))
          .pair(instruction % 2 * 2 + is_low * kNextPlane);
    };
    shared.split_ring.wait_until_full(at.split);
    wait_for_turn(group);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kChunkInstructions; ++i) wgmma_fp16(cross, high[i], of_b(i, true), true);
    wgmma_commit();
    low_halves(raw, high, low);
    pin_registers(low);

    // A thread has no room for three whole accumulators beside A, so high x high takes the columns
    // in two halves. Each is added to the total beside some of the cross products.
    float chunk[kTile / 16][4];
    forget_registers(chunk);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kChunkInstructions; ++i)
        wgmma_fp16(chunk, high[i], of_b(i, false, half * kTile / 2), i > 0);
      wgmma_commit();
      if (half == 1) pass_turn(group);
#pragma unroll
      for (int i = 2 * half; i < 2 * half + 2; ++i) wgmma_fp16(cross, low[i], of_b(i, false), true);
      wgmma_commit();
      wgmma_wait<1>();
      pin_registers(chunk);
#pragma unroll
      for (int i = 0; i < kTile / 16; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) total[half * kTile / 16 + i][j] += chunk[i][j];
      }
      pin_registers(total);
    }
    wgmma_wait<0>();
    pin_registers(cross);
    shared.split_ring.release(at.split.stage);
  }
}

__device__ __forceinline__ void stage_tile(const Accumulator& total, bool transposes,
                                           StagedTile& staged) {
  const int row = own_row(), col = threadIdx.x % 4 * 2;
  const auto pair_at = [](float* x) -> float2& { return *reinterpret_cast<float2*>(x); };
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    if (transposes) {
#pragma unroll
      for (int i = 0; i < kTile / 8; ++i)
        pair_at(&staged.at(col + j, row) + i * StagedTile::kEightRows) = {total[i][j],
                                                                          total[i][j + 2]};
    } else {
#pragma unroll
      for (int i = 0; i < kTile / 8; ++i) {
        pair_at(&staged.at(row + j, i % 4 * 8 + col) + i / 4 * 32) = {total[i][2 * j],
                                                                      total[i][2 * j + 1]};
      }
    }
  }
}

// The choice of functor is made here, since a kernel for each would slow the build.
__device__ __forceinline__ void certify(const TileWork& work, const Workspace& w,
                                        StagedTile& staged, int warp, int warps) {
  const int first = kGroups * warp / warps, end = kGroups * (warp + 1) / warps;
  if (work.p.activation == Activation::kNone) {
    Epilogue<Identity>(work, w, staged, first, end).store();
  } else {
    Epilogue<Activate>(work, w, staged, first, end).store();
  }
}

struct DirectJob : ProductJob<Activate, Schedule> {
  using Storage = fp16x3::Storage;
  static constexpr bool kWaitsItself = true;

  Direct direct;

  __device__ __forceinline__ void init(Storage& shared) const {
    for (RawRing& ring : shared.raw_rings) ring.init(32 * kConsumers / kWarpgroups);
    shared.split_ring.init(kConsumers);
    shared.handover.init(kConsumers, kEpilogueWarps);
    shared.staged.any_failed = false;
  }

  __device__ __forceinline__ void produce(Storage& shared) const {
    if (threadIdx.x % 32 > 0) return;
    RawRing::Cursor raw;
    SplitRing::Cursor split;
    for (Turn turn; turn.tile < schedule.tiles(); turn.advance()) {
      const TileCorner at = schedule.corner(turn.tile);
      const TileWork work = work_at(p, w, at);
      const Slab* slabs = direct.is_b ? work.a.slabs : work.b.slabs;
      const int matrix = direct.is_batched ? at.matrix : 0;
      for (int step = 0; step < work.steps; step += 2, raw.advance(), split.advance()) {
        for (int group = 0; group < kWarpgroups; ++group) {
          Barrier& full = shared.raw_rings[group].begin_filling(raw, sizeof(RawStage));
          const int row = (direct.is_b ? at.col : at.row) + kBoxRows * group;
          const int k = at.first_k + step * kStepK;
          for (int box = 0; box < 2; ++box) {
            copy_box(shared.stages.raw[group][raw.stage].boxes[box], &direct.map, matrix,
                     direct.along_k ? row : k, (direct.along_k ? k : row) + kBoxCols * box, full,
                     direct.streams);
          }
        }
        // The kernel before this one only reads A, and did not start early itself.
        if (step == 0) wait_for_previous_kernel();
        auto& stage = shared.stages.split[split.stage];
        bulk_copy(stage, slabs + step, sizeof stage,
                  shared.split_ring.begin_filling(split, sizeof stage));
      }
    }
  }

  __device__ __forceinline__ void consume(Storage& shared, int warp) const {
    const int group = warp / 4;
    if (group == 1) pass_turn(group);
    Cursors at;
    for (Turn turn;; turn.advance()) {
      Accumulator total = {}, cross = {};
      RunningSplit rows;
      const int steps = count_steps(schedule.corner(turn.tile).k_count);
      direct.along_k ? multiply_chunks<true>(shared, at, steps, group, rows, total, cross)
                     : multiply_chunks<false>(shared, at, steps, group, rows, total, cross);

      wait_for_previous_kernel();
      const TileWork work = schedule.work(p, w, turn.tile);
      TileShrinkage shrinkage(direct.is_b ? work.a.scales : work.b.scales);
      const int row = own_row() + threadIdx.x % 2;
      Span span;
      const Scale scale = rows.finish(direct.dense_row, !p.is_normwise, span, [&] {
        const Problem own = schedule.work(p, w, turn.tile).p;
        return row_of(direct.is_b ? own.transposed() : own, row);
      });
      // Every tile of these rows comes to the same scales, so it does not matter whose are read.
      Scale* const scales = const_cast<Scale*>(direct.is_b ? work.b.scales : work.a.scales);
      if (threadIdx.x % 4 < 2)
        scales[row] = scale, *(direct.is_b ? w.b : w.a).span_of(scales + row) = span;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        shrinkage.rows[i] = {__shfl_sync(~0u, scale.shrinkage.signed_share, i, 2)};
      shrinkage.join(total, cross);
      pin_registers(total);  // or this would wait until the epilogue warps are done

      shared.handover.wait_until_free(turn);
      stage_tile(total, direct.is_b, shared.staged);
      shared.handover.mark_full();
      if (!turn.is_last(schedule)) continue;
      if (group == 0) wait_for_turn(group);  // so that no barrier is left half passed
      shared.handover.wait_until_full(turn);
      certify(work, w, shared.staged, warp, kConsumers);
      // Only for racecheck; see docs/testing.md.
      return barrier_sync(kFirstFreeBarrier + kWarpgroups, 32 * kConsumers);
    }
  }

  __device__ __forceinline__ void finish(Storage& shared, int warp) const {
    for (Turn turn; !turn.is_last(schedule); turn.advance()) {
      shared.handover.wait_until_full(turn);
      wait_for_previous_kernel();
      certify(schedule.work(p, w, turn.tile), w, shared.staged, warp, kEpilogueWarps);
      shared.handover.mark_free();
    }
  }
};

}  // namespace

void launch_multiply_direct(const Problem& p, const Workspace& workspace, const Context& context) {
  const bool along_k = p.a.is_row_major(), is_batched = p.a.batch_stride != 0;
  const bool streams = streams_a(p, context);
  const Box box{kBoxRows, kBoxCols, /*is_swizzled=*/true};
  const Direct direct{tensor_map_as_stored(p.a, p.batch, p.m, p.k, box, box),
                      !p.d.is_row_major(),
                      along_k,
                      is_batched,
                      streams,
                      DenseRow(context.slices.length, kRunningSummation, adder_of(context.device))};
  const Problem stored = direct.is_b ? p.transposed() : p;
  Workspace w = workspace;
  if (direct.is_b) std::swap(w.a, w.b);
  const Schedule schedule(stored, context);
  launch_tiles(DirectJob{{stored, w, schedule}, direct}, schedule.tiles(), context);
}

}  // namespace sgemm::fp16x3
