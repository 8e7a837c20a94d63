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

  template <class Storage>
  static __device__ __forceinline__ bool has_failures(const Storage& shared) {
    return shared.staged.any_failed;
  }
  template <class Storage>
  __device__ __forceinline__ void repair(Storage& shared) const {
    repair_failures<Functor, TileRepair>(shared.repair, p, w, schedule);
  }
};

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
