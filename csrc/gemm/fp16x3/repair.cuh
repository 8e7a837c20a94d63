// Hands the failures that fp16x3's certifiers recorded to the repair.
#pragma once

#include "gemm/fp16x3/certify.cuh"
#include "tile/repair.cuh"

namespace sgemm::fp16x3 {

using TileRepair = Repair<kTile>;
constexpr int kRepairGroups = 3;  // all the warpgroups of a block

// Leaves out the terms in which all the patch's rows, or all its columns, have zeros. Where values
// decay smoothly, as in a kernel matrix, that is most of them. Each warp comes to the same K.
__device__ __forceinline__ Problem without_zero_terms(Problem patch, const Span* rows,
                                                      const Span* cols) {
  const auto joined = [](const Span* spans, int count) {
    Span all{~0u, 0};
    for (int i = threadIdx.x % 32; i < count; i += 32) {
      all = {min(all.first, spans[i].first), max(all.end, spans[i].end)};
    }
    return Span{__reduce_min_sync(~0u, all.first), __reduce_max_sync(~0u, all.end)};
  };
  const Span a = joined(rows, at_most(patch.m, TileRepair::kRows)),
             b = joined(cols, at_most(patch.n, kTile));
  const int64_t end = at_most(int64_t{8} * min(a.end, b.end), patch.k),
                first = int64_t{8} * max(a.first, b.first);
  patch.k = first < end ? end : 1;
  return patch.from(0, 0, 0, first < end ? first : 0);
}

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
    const int own_group = threadIdx.x % (TileRepair::kRows / kGroupRows);
    const unsigned counts = __reduce_or_sync(
        ~0u, own_group * kGroupRows < patch.m ? w.failure_counts[first_group + own_group] : 0);
    if (counts == 0) continue;
    if (!(counts & kHasNan)) {
      patch = without_zero_terms(patch, w.a.span_of(work.a.scales) + first_row,
                                 w.b.span_of(work.b.scales) + 32 * first_word);
    }
    repair.run<Functor>(patch, [&](int row, int word) {
      const int64_t group = first_group + row / kGroupRows;
      return w.failure_counts[group] ? w.masks[group].bits[row % kGroupRows][first_word + word] : 0;
    });
  }
}

}  // namespace sgemm::fp16x3
