// Checks a block's finished totals for channels that the halves may have held too coarsely.
//
// In a tile's weighted sum, each term loses at most 2^-38 of the unit of the row's largest weight,
// whether the weight is faint or the entry is. That is nothing in most channels. But where a token
// takes nearly all the weight and has a faint entry, the total is faint too, and the loss shows.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

#include "attention/scores.cuh"

namespace sgemm::attention {

template <int kSize>
struct Totals : Fragment<kSize> {
  float reach[2];  // for each row, the sum of those units over the tiles
};

// In shared memory. All the block's rows are judged together, so that none fails by chance.
template <int kSize>
class Audit {
 public:
  // One thread calls it, before a barrier.
  __device__ __forceinline__ void init() { reach_ = 0; }

  // The whole block calls it. A channel that holds only zeros has nothing to lose.
  __device__ __forceinline__ void excuse_zeros(const Channels& nonzero) {
    if (threadIdx.x < kSize / 32) passed_[threadIdx.x] = ~nonzero.bits[threadIdx.x];
  }

  // The whole block calls it. The results are the first `rows` totals times their factors.
  __device__ __forceinline__ void examine(Totals<kSize>& totals, int rows,
                                          const float (&factor)[2]) {
    float weight[2], reach = 0;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      weight[row] = totals.first_row() + 8 * row < rows ? fabsf(factor[row]) : NAN;
      reach = fmaxf(reach, totals.reach[row] * (weight[row] * kHalvesScale * kHalvesScale));
    }
    const unsigned of_warp = __reduce_max_sync(~0u, __float_as_uint(reach));
    if (threadIdx.x % 32 == 0) atomicMax(&reach_, of_warp);
    __syncthreads();

    const float least = __uint_as_float(reach_) * kLeastShare;
    const float floor[2] = {__fdividef(least, weight[0]), __fdividef(least, weight[1])};
    unsigned passed[kSize / 32] = {};
    totals.for_each([&](float x, int row, int col) {
      if (row == 0 && (fabsf(x) >= floor[0] || fabsf(totals(1, col)) >= floor[1])) {
        passed[col / 32] |= 1u << col % 32;
      }
    });
#pragma unroll
    for (int i = 0; i < kSize / 32; ++i) {
      const unsigned bits = __reduce_or_sync(~0u, passed[i] << totals.first_col());
      if (threadIdx.x % 32 == 0) atomicOr(&passed_[i], bits);
    }
    __syncthreads();
  }

  // A bit for each eight channels of which one has failed. The whole warp calls it.
  __device__ __forceinline__ unsigned failed_eights() const {
    if (!(__uint_as_float(reach_) > kNegligible)) return 0;
    const unsigned eight = threadIdx.x % 32;
    return __ballot_sync(~0u, eight < kSize / 8 && (~passed_[eight / 4] >> eight % 4 * 8 & 0xff));
  }

 private:
  // If some result is this share of the reach, no term loses more than half its last bit.
  static constexpr float kLeastShare = 0x1p-13f;
  static constexpr float kNegligible = 0x1p-90f;  // rows and tokens of zeros have units too

  unsigned reach_;  // the bits of a float
  unsigned passed_[kSize / 32];
};

}  // namespace sgemm::attention
