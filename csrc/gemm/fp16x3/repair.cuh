// Hands the failures that fp16x3's certifiers recorded to the repair.
#pragma once

#include "gemm/fp16x3/certify.cuh"
#include "tile/repair.cuh"

namespace sgemm::fp16x3 {

using TileRepair = Repair<kTile>;
constexpr int kRepairGroups = 3;  // all the warpgroups of a block

// Of all the block's tiles.
template <class Functor, class Schedule>
__device__ __forceinline__ void repair_failures(TileRepair::Storage (&rooms)[kRepairGroups],
                                                const Problem& p, const Workspace& w,
                                                const Schedule& schedule) {
  TileRepair repair(rooms[Warpgroup::index()]);
  // A tile has two patches: one above the other, or side by side if it has only 64 rows.
  const bool is_tall = schedule.tile_rows() > TileRepair::kRows;
  constexpr int kPatches = Schedule::kMirrors ? 4 : 2;
  for (unsigned index = Warpgroup::index();; index += kRepairGroups) {
    const unsigned tile = blockIdx.x + index / kPatches * gridDim.x;
    if (tile >= schedule.tiles()) return;
    TileWork work = schedule.work(p, w, tile);
    if constexpr (Schedule::kMirrors) {
      if (index % 4 >= 2 && !schedule.has_mirror(p, tile)) continue;
      work = schedule.work(p, w, tile, index % 4 >= 2);
    }
    const int first_row = is_tall * (index % 2) * TileRepair::kRows;
    const int first_word = !is_tall * (index % 2) * TileRepair::kWords / 2;
    Problem patch = work.p.from(0, first_row, 32 * first_word);
    if (!is_tall) patch.n = at_most(patch.n, kTile / 2);
    const int64_t first_group = work.record + first_row / kGroupRows;
    repair.run<Functor>(patch, [&](int row, int word) {
      const int64_t group = first_group + row / kGroupRows;
      return w.failure_counts[group] ? w.masks[group].bits[row % kGroupRows][first_word + word] : 0;
    });
  }
}

}  // namespace sgemm::fp16x3
