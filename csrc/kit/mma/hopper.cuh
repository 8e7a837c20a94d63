// fp16x3's mainloop, for Hopper: a warpgroup multiplies 64 rows by 128 columns, stage by stage.
// Products and convolutions differ only in how they fill the stages and store the sums.
#pragma once

#include "kit/copy/stage_ring.cuh"
#include "kit/halves/slab.h"
#include "kit/lanes.cuh"
#include "ptx/wgmma.cuh"

namespace sgemm::fp16x3 {

struct Stage {
  Slab::Plane a_high, a_low, b_low, b_high;  // see StageProducts::cross()
};

// The producer's step: `a_rows` rows of A, and a whole tile of B in equal runs, unless the stage
// holds that already. One thread calls it.
template <class Storage, class Cursor, int kRuns>
__device__ __forceinline__ void fill_stage(Storage& shared, Cursor cursor, StepRows a, int a_rows,
                                           const StepRows (&b)[kRuns], bool holds_b = false) {
  constexpr unsigned kRowBytes = sizeof(Slab::Plane) / kTile, kRun = kTile / kRuns;
  Stage& stage = shared.stages[cursor.stage];
  Barrier& full = shared.ring.begin_filling(cursor, 2 * (a_rows + !holds_b * kTile) * kRowBytes);
  bulk_copy(&stage.a_high, a.high, a_rows * kRowBytes, full);
#pragma unroll
  for (int run = 0; run < kRuns && !holds_b; ++run)
    bulk_copy(&stage.b_high.at(run * kRun, 0), b[run].high, kRun * kRowBytes, full);
  bulk_copy(&stage.a_low, a.low, a_rows * kRowBytes, full);
#pragma unroll
  for (int run = 0; run < kRuns && !holds_b; ++run)
    bulk_copy(&stage.b_low.at(run * kRun, 0), b[run].low, kRun * kRowBytes, full);
}

using Accumulator = float[kTile / 8][4];

using Operand = CoreMatrices<sizeof(Slab::Plane::core_matrices[0])>;
constexpr int kNextPlane = kTile / 8 * Slab::kPieces;  // in core matrices

template <class Visit>
__device__ __forceinline__ void for_each_result(Visit visit) {
#pragma unroll
  for (int i = 0; i < kTile / 8; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) visit(i, j);
  }
}

// One warpgroup's view of a stage.
struct StageProducts {
  Operand a, b;

  __device__ __forceinline__ void high(Accumulator& sum, bool accumulate) const {
    wgmma_fp16(sum, a.pair(0), b.pair(kNextPlane), accumulate);
    wgmma_fp16(sum, a.pair(2), b.pair(kNextPlane + 2), true);
  }
  // One instruction takes both cross products of eight k, since B has its planes the other way
  // round. The order of its terms does not matter, so swapping A and B changes no bit.
  __device__ __forceinline__ void cross(Accumulator& sum, bool accumulate) const {
#pragma unroll
    for (int i = 0; i < Slab::kPieces; ++i) {
      wgmma_fp16(sum, a.pair(i, kNextPlane), b.pair(i, kNextPlane), accumulate || i > 0);
    }
  }
};

// Tensor cores truncate as they add. So high x high restarts with each chunk and joins a rounded
// total, while the cross products, 2^11 times smaller, can run over all of K.
// `shared` has `stages` and their StageRing, `ring`. `shrinkage` joins the two sums at the end.
template <class Storage, class Cursor, class TileShrinkage>
__device__ __forceinline__ void multiply_tile(Storage& shared, Cursor& cursor, int steps,
                                              int first_row, const TileShrinkage& shrinkage,
                                              Accumulator& total) {
  static_assert(kChunkK == 2 * kStepK);
  const Operand a(&shared.stages[0].a_high.at(first_row, 0)), b(&shared.stages[0].b_low);
  const auto next_stage = [&] {
    const unsigned offset = uniform(cursor.stage) * sizeof(Stage);
    shared.ring.wait_until_full(cursor);
    cursor.advance();
    return StageProducts{a.after(offset), b.after(offset)};
  };

  Accumulator chunk, cross;
  unsigned second_stage = 0;
  for (int step = 0; step < steps; step += 2) {
    const unsigned first_stage = cursor.stage;
    const StageProducts first = next_stage();
    wgmma_fence();
    first.high(chunk, false);
    first.cross(cross, step > 0);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) shared.ring.release(second_stage);
    second_stage = cursor.stage;
    const StageProducts second = next_stage();
    wgmma_fence();
    second.high(chunk, true);
    wgmma_commit();
    second.cross(cross, true);
    wgmma_commit();
    wgmma_wait<2>();
    shared.ring.release(first_stage);
    wgmma_wait<1>();
    pin_registers(chunk);
    // This runs beside the cross products.
    for_each_result([&](int i, int j) { total[i][j] += chunk[i][j]; });
    pin_registers(total);
  }
  wgmma_wait<0>();
  shared.ring.release(second_stage);
  pin_registers(cross);
  shrinkage.join(total, cross);
  pin_registers(total);  // or this would wait until the epilogue warps are done
}

}  // namespace sgemm::fp16x3
