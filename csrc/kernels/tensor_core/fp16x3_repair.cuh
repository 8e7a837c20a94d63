// Hands the failures that fp16x3's certifiers recorded to the repair.
#pragma once

#include "kernels/tensor_core/fp16x3_certify.cuh"
#include "kernels/tensor_core/repair.cuh"

namespace sgemm::fp16x3 {

// Each of two warpgroups takes half of a tile's columns.
using HalfRepair = Repair<kTile / 2>;
constexpr int kRepairGroups = 2;

__device__ __forceinline__ void repair_tile(HalfRepair& repair, const Problem& p,
                                            const Workspace& w, Corner at, int tile_rows) {
  const int first_word = threadIdx.x / Warpgroup::kThreads * HalfRepair::kWords;
#pragma unroll 1
  for (int first_row = at.row; first_row < at.row + tile_rows; first_row += HalfRepair::kRows) {
    const int64_t first_group = w.group_index(at.part, first_row, at.col / kTile);
    repair.run(p.part(at.part, first_row, at.col + 32 * first_word), [&](int row, int word) {
      const int64_t group = first_group + row / kGroupRows;
      return w.failure_counts[group] ? w.masks[group].bits[row % kGroupRows][first_word + word] : 0;
    });
  }
}

}  // namespace sgemm::fp16x3
