// A warp's sums of products of plain floats, which have no faint entries. The order of a sum's
// terms is free, so a thread gives each instruction two neighbours, as it holds them.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

#include "attention/workspace.h"
#include "kit/halves/shrinkage.h"
#include "ptx/mma.cuh"

namespace sgemm::attention {

// Hopper's float64 tensor cores are as fast as float32 FMA, and read far less shared memory.
template <int kColumns>
struct Float64Sums {
  double at[kColumns / 8][4] = {};

  // Adds eight terms to each sum. column(i) gives a pair for the ith eight columns.
  template <class Column>
  __device__ __forceinline__ void add(float2 upper, float2 lower, Column column) {
    const double a[4] = {upper.x, lower.x, upper.y, lower.y};
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      const float2 pair = column(i);
      mma_float64(at[i], a, {pair.x, pair.y});
    }
  }

  __device__ __forceinline__ float operator()(int row, int col) const {
    return at[col / 8][2 * row + col % 2];
  }
};

// Most other GPUs have next to no float64. They take three TF32 products, as torch's fused kernel
// does, so the two keep pace on any card. Large products are rounded into the sum eight at a time.
template <int kColumns, Owns kOwns>
struct Tf32Sums {
  float large[kColumns / 8][4] = {}, small[kColumns / 8][4] = {};

  template <int kCount>
  struct Parts {
    float high[kCount], low[kCount];

    // Unlike split_to_tf32(), it takes every float, and keeps Inf and quiet NaN in the high part.
    __device__ __forceinline__ explicit Parts(const float (&x)[kCount]) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const unsigned half_place = fabsf(x[i]) < 0x1.ffep127f ? 0x1000 : 0;
        high[i] = __uint_as_float((__float_as_uint(x[i]) + half_place) & ~0x1fffu);
        low[i] = x[i] - high[i];
      }
    }
  };

  template <class Column>
  __device__ __forceinline__ void add(float2 upper, float2 lower, Column column) {
    const Parts<4> a({upper.x, lower.x, upper.y, lower.y});
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      const float2 pair = column(i);
      const Parts<2> b({pair.x, pair.y});
      // The queries' low parts come first, so that every pass finds the same logits.
      if (kOwns == Owns::kQueries) mma_tf32(small[i], a.low, b.high);
      mma_tf32(small[i], a.high, b.low);
      if (kOwns == Owns::kKeys) mma_tf32(small[i], a.low, b.high);
      float eight[4] = {};
      mma_tf32(eight, a.high, b.high);
#pragma unroll
      for (int j = 0; j < 4; ++j) large[i][j] += eight[j];
    }
  }

  // With what truncation took. Beside an Inf, the small products are NaN.
  __device__ __forceinline__ float operator()(int row, int col) const {
    const float sum = large[col / 8][2 * row + col % 2];
    const float rest =
        fmaf(sum, kLossPerTruncation * kUnitRoundoff, small[col / 8][2 * row + col % 2]);
    return sum + (fabsf(sum) == INFINITY ? 0 : rest);
  }
};

template <class Shape, int kColumns, Owns kOwns = Owns::kQueries>
using PlainSums =
    std::conditional_t<Shape::kUsesWgmma, Float64Sums<kColumns>, Tf32Sums<kColumns, kOwns>>;

}  // namespace sgemm::attention
