// A query's weights must add up to 1, and its logits' gradients to 0. Backward starts from two
// numbers that make this nearly so: forward's log-sum-exp, and G . out, which stands for the
// weighted mean of G V'. The pass that owns the queries adds up both rows, and so corrects them.
#pragma once

#include <cuda_runtime.h>

#include "attention/scores.cuh"
#include "kit/halves/shrinkage.h"
#include "kit/warp_sum.cuh"

namespace sgemm::attention {

// For a thread's two rows.
class RowSums {
 public:
  // Whether a correction is more than a few roundings of what it was applied to.
  struct Verdict {
    bool moves_mean, moves_sum;
  };

  // Each tile is summed apart, which keeps the chains of roundings short.
  __device__ __forceinline__ void add(Scores& weights, Scores& gradients) {
    float of_weights[2] = {}, of_gradients[2] = {};
    weights.for_each([&](float x, int row, int col) {
      of_weights[row] += x, of_gradients[row] += gradients(row, col);
      sizes_[row] += fabsf(gradients(row, col));
    });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      weights_[row] += of_weights[row], gradients_[row] += of_gradients[row];
    }
  }

  // The whole warp calls it. Its largest rows decide, as they do in a norm.
  __device__ __forceinline__ Verdict correct(float (&mean)[2], float (&inverse_sum)[2],
                                             int rows) const {
    constexpr float kFewRoundings = 16 * kUnitRoundoff;
    float largest_move = 0, largest_size = 0;
    bool moves_sum = false;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = sum_over_warp<4>(weights_[row]), excess = sum_over_warp<4>(gradients_[row]);
      const float size = sum_over_warp<4>(sizes_[row]), before = mean[row];
      if (Scores::first_row() + 8 * row >= rows) continue;
      moves_sum |= sum > 0 && fabsf(sum - 1) > kFewRoundings;
      inverse_sum[row] = sum == 0 ? 0 : 1 / sum;
      if (size < INFINITY) mean[row] = fmaf(excess, inverse_sum[row], before);
      largest_move = fmaxf(largest_move, fabsf(mean[row] - before));
      largest_size = fmaxf(largest_size, size * inverse_sum[row]);
    }
    largest_size = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(largest_size)));
    return {largest_move > kFewRoundings * largest_size, moves_sum};
  }

 private:
  float weights_[2] = {}, gradients_[2] = {}, sizes_[2] = {};
};

// For the pass that owns the keys.
template <int kSize>
__device__ __forceinline__ void write_query_notes(const Workspace& w, unsigned tile, int rows,
                                                  const RowNotes& g,
                                                  const float (&inverse_sum)[2]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int token = Scores::first_row() + 8 * row;
    if (Scores::first_col() > 0 || token >= rows) continue;
    Notes& notes = w.g.at<kSize>(tile).notes;
    notes.unit[token] = g.unit[row] * inverse_sum[row];
    notes.extra[token] = g.extra[row] * inverse_sum[row];
    w.inverse_sums_of(tile)[token] = inverse_sum[row];
  }
}

}  // namespace sgemm::attention
