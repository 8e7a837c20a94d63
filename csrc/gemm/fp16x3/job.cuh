// What the products' jobs for the tile kernel share, whichever way A reaches it.
#pragma once

#include "gemm/fp16x3/epilogue.cuh"
#include "gemm/fp16x3/repair.cuh"
#include "kit/mma/hopper.cuh"
#include "kit/mma/tile_kernel.cuh"

namespace sgemm::fp16x3 {

using TileRepair = Repair<kTile>;
constexpr int kRepairGroups = kThreads / Warpgroup::kThreads;

// Its Storage has a StagedTile, `staged`, and rooms for the repair, `repair`.
template <class Functor, class Schedule>
struct ProductJob {
  static constexpr int kConsumers = fp16x3::kConsumers;
  static constexpr bool kRepairs = true;

  Problem p;
  Workspace w;
  Schedule schedule;

  // The producer, where both operands come as slabs. With `skips_held_b`, it does not copy a step
  // of B into a stage that holds it from an earlier tile.
  template <int kStages, class Storage>
  __device__ __forceinline__ void stream_slabs(Storage& shared, bool skips_held_b) const {
    if (threadIdx.x % 32 > 0) return;
    typename StageRing<kStages>::Cursor cursor;
    const Slab* last_b = nullptr;
    int stages_with_b = 0;
    for (Turn turn; turn.tile < schedule.tiles(); turn.advance()) {
      const TileWork work = schedule.work(p, w, turn.tile);
      const Slab *a = work.a.slabs, *b = work.b.slabs;
      stages_with_b = skips_held_b && b == last_b ? min(stages_with_b + work.steps, kStages) : 0;
      last_b = b;
      const int first = work.a.first_row / 8;
      for (int step = 0; step < work.steps; ++step, ++a, ++b, cursor.advance()) {
        const StepRows of_b[] = {{&b->high, &b->low}};
        fill_stage(shared, cursor, {a->high.core_matrices[first], a->low.core_matrices[first]},
                   schedule.tile_rows(), of_b, /*holds_b=*/stages_with_b == kStages);
      }
    }
  }

  template <class Storage>
  static __device__ __forceinline__ bool has_failures(const Storage& shared) {
    return shared.staged.any_failed;
  }
  template <class Storage>
  __device__ __forceinline__ void repair(Storage& shared) const {
    repair_failures<Functor, TileRepair>(shared.repair, p, w, schedule);
  }
};

// Writes a consumer's 16 rows to the staged tile.
__device__ __forceinline__ void stage_strip(const Accumulator& total, StagedTile& staged,
                                            int warp) {
  const int lane = threadIdx.x % 32;
  __syncwarp();  // this warp may have read the last tile's strip itself
#pragma unroll
  for (int i = 0; i < kTile / 8; ++i) {
    float* upper = &staged.at(16 * warp + lane / 4, 8 * i + lane % 4 * 2);
    *reinterpret_cast<float2*>(upper) = {total[i][0], total[i][1]};
    *reinterpret_cast<float2*>(upper + StagedTile::kEightRows) = {total[i][2], total[i][3]};
  }
}

// The estimates for a warp's results. Its lanes share the columns.
struct TileShrinkage {
  Shrinkage rows[2], cols[kTile / 32];

  __device__ __forceinline__ explicit TileShrinkage(const Scale* of_cols) {
#pragma unroll
    for (int i = 0; i < kTile / 32; ++i) cols[i] = of_cols[32 * i + threadIdx.x % 32].shrinkage;
  }

  __device__ __forceinline__ void join(Accumulator& total, const Accumulator& cross) const {
#pragma unroll
    for (int col = 0; col < kTile / 4; ++col) {
      const int i = col / 2, j = col % 2, holder = i % 4 * 8 + threadIdx.x % 4 * 2 + j;
      const Shrinkage of_col{__shfl_sync(~0u, cols[i / 4].signed_share, holder)};
      total[i][j] = joined(total[i][j], cross[i][j], rows[0], of_col);
      total[i][j + 2] = joined(total[i][j + 2], cross[i][j + 2], rows[1], of_col);
    }
  }
};

}  // namespace sgemm::fp16x3
