// Hands the failures that fp16x3's certifiers recorded to the repair.
#pragma once

#include "gemm/fp16x3/certify.cuh"
#include "tile/repair.cuh"

namespace sgemm::fp16x3 {

using TileRepair = Repair<kTile>;
constexpr int kRepairGroups = 3;  // all the warpgroups of a block

// Of all the block's tiles.
template <class Functor, class Scheduler>
__device__ __forceinline__ void repair_failures(TileRepair::Storage (&rooms)[kRepairGroups],
                                                const Problem& p, const Workspace& w,
                                                const Scheduler& scheduler) {
  TileRepair repair(rooms[Warpgroup::index()]);
  // A tile has two patches: one above the other, or side by side if it has only 64 rows.
  const bool is_tall = scheduler.tile_rows() > TileRepair::kRows;
  for (unsigned index = Warpgroup::index();; index += kRepairGroups) {
    const unsigned tile = blockIdx.x + index / 2 * gridDim.x;
    if (tile >= scheduler.tiles()) return;
    TileCorner at = scheduler.corner(tile);
    const int first_word = !is_tall * (index % 2) * TileRepair::kWords / 2;
    at.row += is_tall * (index % 2) * TileRepair::kRows;
    at.col += 32 * first_word;
    Problem patch = at.of(p);
    if (!is_tall) patch.n = at_most(patch.n, kTile / 2);
    const int64_t first_group = w.group_index(at.part, at.row, at.col / kTile);
    repair.run<Functor>(patch, [&](int row, int word) {
      const int64_t group = first_group + row / kGroupRows;
      return w.failure_counts[group] ? w.masks[group].bits[row % kGroupRows][first_word + word] : 0;
    });
  }
}

}  // namespace sgemm::fp16x3
