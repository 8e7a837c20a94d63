// Checks a warp's finished totals for channels that the halves may have held too coarsely.
//
// In a tile's weighted sum, a term loses up to 2^-38 of the unit of its row's largest weight if the
// weight or the entry is faint. That is nothing in most channels. But where a token takes nearly
// all the weight and has a faint entry, the total is faint too, and the loss shows.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

#include "attention/scores.cuh"
#include "kit/warp_sum.cuh"

namespace sgemm::attention {

template <int kSize>
struct Totals : Fragment<kSize> {
  float reach[2];  // for each row, the sum of those units over the tiles
};

// Where a warpgroup's totals go, each times its row's factor. Sums of the halves also get back the
// share that they have lost.
struct Destination {
  Output to;
  int rows, cols;
  float factor[2], loss[2];
};

// An entry is small if it is under this share of its token's largest.
constexpr float kSmall = 0x1p-15f;

// Takes a whole head's summary. A channel without small entries needs no audit: where its total is
// small, terms have cancelled, and float32 would be left with their roundings too. `fineness` is
// Q's for sums of the logits' gradients. Those err by u times the logits in any float32 program.
__device__ __forceinline__ Scrutiny scrutiny_of(const Summary& x, float fineness) {
  Scrutiny scrutiny{x.nonzero, x.dim, fminf(8 * fineness, 1)};
#pragma unroll
  for (int i = 0; i < kMostHeadSize / 32; ++i) scrutiny.audited.bits[i] &= x.has_small.bits[i];
  return scrutiny;
}

// Returns a bit for each eight channels of which one fails. A channel passes if its totals are so
// large that, in the norm over the warp's rows, no term has lost more than a rounding of float32
// would. Unless it is dim, few of its terms lose that much, and not all alike, so it is allowed
// four.
template <int kSize>
__device__ __forceinline__ unsigned audit(Totals<kSize>& totals, const Destination& d,
                                          const Scrutiny& scrutiny) {
  constexpr int kWarpRows = 16;
  constexpr float kLeastShare = 0x1p-38f / 0x1p-24f;
  constexpr float kNegligible = 0x1p-90f;  // rows and tokens of zeros have units too

  float weight[2], reach = 0;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    // NaN takes a row beyond the end out of every comparison.
    weight[row] = totals.first_row() + 8 * row < d.rows ? fabsf(d.factor[row]) : NAN;
    reach = fmaxf(reach, totals.reach[row] * (weight[row] * kHalvesScale * kHalvesScale));
  }
  reach = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(reach)));
  if (reach < kNegligible) return 0;

  // One large total nearly always settles it, with no wait for the scrutiny to be read.
  const float rows = min(d.rows - totals.first_row() / kWarpRows * kWarpRows, kWarpRows);
  const float least = reach * kLeastShare * (rows * rsqrtf(rows));
  const float floor[2] = {__fdividef(least, weight[0]), __fdividef(least, weight[1])};
  unsigned passed[kSize / 32] = {};
  totals.for_each([&](float x, int row, int col) {
    if (row == 0 && (fabsf(x) >= floor[0]) | (fabsf(totals(1, col)) >= floor[1])) {
      passed[col / 32] |= 1u << col % 32;
    }
  });

  int passes = 0;
  for (unsigned& bits : passed) {
    bits = __reduce_or_sync(~0u, bits << totals.first_col());
    passes += __popc(bits);
  }
  if (passes == d.cols) return 0;

  unsigned doubtful[kSize / 32], has_doubts = 0;
#pragma unroll
  for (int i = 0; i < kSize / 32; ++i)
    has_doubts |= doubtful[i] = scrutiny.audited.bits[i] & ~passed[i];
  if (!has_doubts) return 0;

  const auto square_of_norm = [](float upper, float lower) {
    float sum = upper * upper + lower * lower;
#pragma unroll
    for (int lanes = 4; lanes < 32; lanes *= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    return sum;
  };
  float share[2], scale[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float own = totals.reach[row] * (weight[row] * kHalvesScale * kHalvesScale);
    share[row] = own >= kNegligible ? __fdividef(own, reach) : 0;
    scale[row] = __fdividef(fmaxf(weight[row], 0), reach * (kLeastShare * scrutiny.strictness));
  }
  const float needed = square_of_norm(share[0], share[1]);
  unsigned eights = 0;
  totals.for_each([&](float x, int row, int col) {
    if (row == 1) return;
    const unsigned bit = 1u << col % 32 << totals.first_col();
    const bool suffices = square_of_norm(x * scale[0], totals(1, col) * scale[1]) >=
                          (scrutiny.dim.bits[col / 32] & bit ? needed : needed / (4 * 4));
    if (!suffices && doubtful[col / 32] & bit) eights |= 1u << col / 8;
  });
  return __reduce_or_sync(~0u, eights);
}

}  // namespace sgemm::attention
