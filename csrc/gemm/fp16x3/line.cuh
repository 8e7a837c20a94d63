// A shorter way from sums to results, where their rows and columns hold nothing unusual.
#pragma once

#include "kit/halves/guard.cuh"

namespace sgemm::fp16x3 {

// A usual row or column has no tiny entry, needs no care and is of moderate size, which Inf is not.
// Where two meet, the result needs no guard. A NaN spoils its whole row or column, as it should.
__device__ __forceinline__ bool is_usual(const Scale& scale) {
  static_assert(0x1p24f * 0x1p24f <= kMayOverflow);
  return (scale.first >= 0x1p-28f) & (scale.first < 0x1p24f) & (scale.floor <= 0) &
         !needs_care(bits_of(scale.shrinkage));
}

// Of two usual lines, the product of these is a normal number, and so gives the bits of unscaled().
__device__ __forceinline__ float factor_of(const Scale& scale) {
  return scale.first * scale.second;
}

// What a row or a column does to its results.
struct Line {
  float share;   // to add; see shrinkage.h
  float factor;  // NaN unless the line is usual
};

__device__ __forceinline__ Line line_of(const Scale& scale) {
  return {scale.shrinkage.signed_share, is_usual(scale) ? factor_of(scale) : NAN};
}

}  // namespace sgemm::fp16x3
