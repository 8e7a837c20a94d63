// What fp16x3 does to single numbers: on their way into halves, and from sums back to results.
// docs/accuracy.md has the proof.
#pragma once

#include <cmath>

#include "kit/halves/exactness.cuh"
#include "kit/halves/shrinkage.cuh"
#include "kit/halves/slab.h"
#include "kit/halves/split.cuh"

namespace sgemm::fp16x3 {

constexpr float kFloorPerTiny = 8;  // derived in docs/accuracy.md
constexpr Summation kSummation{4, 8, false};

// Eight neighbours along K. Four threads make up a step of a row.
struct alignas(16) Octet {
  float x[8];
};

__device__ __forceinline__ unsigned count_tiny(const Octet& octet, RowScaling scaled) {
  unsigned tiny = 0;
#pragma unroll
  for (const float x : octet.x) tiny += x != 0 && fabsf(scaled(x)) < kTiny;
  return tiny;
}

__device__ __forceinline__ void write_halves(const Octet& octet, RowScaling scaled,
                                             EightHalves& to_high, EightHalves& to_low) {
  union {
    EightHalves packed;
    __half2 pairs[4];
  } high{}, low{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    split_to_fp16(scaled(octet.x[2 * i]), scaled(octet.x[2 * i + 1]), high.pairs[i], low.pairs[i]);
  }
  to_high = high.packed;
  to_low = low.packed;
}

// `largest` has the bits of the row's largest magnitude. A row of zeros gives exact zeros, however
// many tiny entries the other side has.
__device__ __forceinline__ float floor_of(unsigned largest, const unsigned& tiny_count) {
  return largest == 0 ? -INFINITY : kFloorPerTiny * tiny_count;
}

// `seen` and `line` are for classified().
template <class Line>
__device__ __forceinline__ Scale scale_of(unsigned largest, const unsigned& tiny_count,
                                          const Census& census, Summation sums, DenseRow dense,
                                          Sighting seen, Line line) {
  const RowScaling scaled(largest);
  const float share = estimate_loss(census, sums, dense) * (kUnitRoundoff * kLowScale);
  seen.doubtful_bits |= tiny_count > 0;
  seen.is_huge = __uint_as_float(largest) >= 0x1p23f;
  return {scaled.first_inverse(), scaled.second_inverse(), floor_of(largest, tiny_count),
          classified(shrinkage_of(census, share), census, seen, line)};
}

// A scaled result, from its two sums. What truncation took from the first goes back in before the
// last rounding.
__device__ __forceinline__ float joined(float high_high, float cross, Shrinkage row,
                                        Shrinkage col) {
  return fmaf(fmaf(share_to_add(row, col), high_high, cross), 1 / kLowScale, high_high);
}

// Under this product of `first` scales, no single term of a sum can overflow float32.
constexpr float kMayOverflow = 0x1p49f;

__device__ __forceinline__ bool is_certified(float scaled, const Scale& row, const Scale& col) {
  return (fabsf(scaled) >= row.floor + col.floor) & (row.first * col.first < kMayOverflow);
}

// Only for is_certified(): what passes against this passes against both. As integers, floors sort
// as they should, with NaN on top.
__device__ __forceinline__ Scale stricter(const Scale& x, const Scale& y) {
  return {fmaxf(x.first, y.first), 0,
          __int_as_float(max(__float_as_int(x.floor), __float_as_int(y.floor)))};
}

__device__ __forceinline__ float unscaled(float scaled, const Scale& row, const Scale& col) {
  return scaled * (row.first * col.first) * (row.second * col.second);
}

// Whether float32 might have the result exactly, and the halves not; see exactness.cuh.
__device__ __forceinline__ bool may_be_inexact(float scaled, const Scale& row, const Scale& col) {
  return (selected_by(row.shrinkage, col.shrinkage) >= 0 && scaled != 0) ||
         may_have_missed_integer(unscaled(scaled, row, col), row.shrinkage, col.shrinkage);
}

}  // namespace sgemm::fp16x3
