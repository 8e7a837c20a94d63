// fp16x3's epilogue for a short K. A tile then takes about as long to leave as to compute, and
// three warps cannot keep up. Here each consumer finishes its strip of 16 rows in registers, if
// nothing in it is unusual, and the epilogue warps only copy it out.
#pragma once

#include "gemm/fp16x3/job.cuh"
#include "ptx/bulk_store.cuh"

namespace sgemm::fp16x3 {

constexpr int kStripRows = kTile / kConsumers;

// Whether D's rows suit bulk copies, and the addend is absent or one contiguous row.
inline bool takes_finished_strips(const Problem& p) {
  return p.d.has_rows_of_fours(p.n) &&
         (p.beta == 0 || (p.c.row_stride == 0 && p.c.col_stride == 1));
}

// A scale as one number, for a row that has no tiny entry, needs no care and is of moderate size;
// otherwise NaN. The product of two is a normal number, so it gives the bits of unscaled().
__device__ __forceinline__ float moderate_factor(const Scale* of_row) {
  const Scale scale = *of_row;
  const bool is_moderate = (scale.first >= 0x1p-28f) & (scale.first < 0x1p24f);
  static_assert(0x1p24f * 0x1p24f <= kMayOverflow);
  return is_moderate & (scale.floor <= 0) & !needs_care(bits_of(scale.shrinkage))
             ? scale.first * scale.second
             : NAN;
}

// Turns a warp's scaled sums into results, or returns false and leaves them for the Epilogue. An
// Inf in A or B is not of moderate size. A NaN spoils its whole row or column, as it should.
template <class Functor>
__device__ __forceinline__ bool finish_strip(const TileWork& work, int warp, Accumulator& total) {
  const Problem& p = work.p;
  const int lane = threadIdx.x % 32;
  float rows[2], cols[kTile / 32], bias[kTile / 32];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    rows[i] = moderate_factor(work.a.scales + kStripRows * warp + lane / 4 + 8 * i);
#pragma unroll
  for (int i = 0; i < kTile / 32; ++i) {
    cols[i] = moderate_factor(work.b.scales + 32 * i + lane);
    bias[i] = p.beta != 0 && 32 * i + lane < p.n ? p.c.data[32 * i + lane] : 0;
  }
  const float probe = rows[0] + rows[1] + cols[0] + cols[1] + cols[2] + cols[3];
  if (__any_sync(~0u, probe != probe)) return false;

#pragma unroll
  for (int col = 0; col < kTile / 4; ++col) {
    const int i = col / 2, j = col % 2, holder = i % 4 * 8 + lane % 4 * 2 + j;
    const float of_col = __shfl_sync(~0u, cols[i / 4], holder);
    const float addend = __shfl_sync(~0u, bias[i / 4], holder);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float& x = total[i][j + 2 * row];
      x = finish<Identity>(p, x * (rows[row] * of_col), addend);
    }
  }
  apply_to_all<Functor>(p, total);
  return true;
}

// One epilogue warp's share of the strips that are finished. Bulk copies beat ordinary stores here.
__device__ __forceinline__ void copy_strips(const TileWork& work, const Workspace& w, int tile_rows,
                                            StagedTile& staged,
                                            const bool (&is_finished)[kConsumers], int warp) {
  const Problem& p = work.p;
  const int lane = threadIdx.x % 32, rows = at_most(p.m, tile_rows);
  if (warp == 0 && lane * kGroupRows < tile_rows && is_finished[lane * kGroupRows / kStripRows])
    w.failure_counts[work.record + lane] = 0;
  for (int row = kEpilogueWarps * lane + warp; row < rows; row += 32 * kEpilogueWarps) {
    if (is_finished[row / kStripRows])
      bulk_store(&p.d(row, 0), &staged.at(row, 0), at_most(p.n, kTile) * sizeof(float));
  }
  wait_for_bulk_stores();
}

}  // namespace sgemm::fp16x3
