// A warp's 16 rows of A, on their way into the A-stationary variant's shared memory.
#pragma once

#include "gemm/fp16x3/stationary.h"
#include "gemm/fp16x3/survey.cuh"
#include "kit/lanes.cuh"

namespace sgemm::fp16x3::stationary {

// A step of a tile's rows or columns. A has its high plane first, and B its low one; see
// StageProducts::cross().
struct alignas(128) Step {
  EightHalves planes[2][kSide / 8][Slab::kPieces][8];
};

// A thread has this row and the one 8 below it, in A and in D. Of every eight entries along them,
// it has two neighbours.
__device__ __forceinline__ int first_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }
__device__ __forceinline__ int first_col() { return threadIdx.x % 4 * 2; }

template <int kSteps>
class RawRows {
 public:
  // `p` starts at the block's corner.
  __device__ __forceinline__ RawRows(const Problem& p, bool is_aligned) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int length = first_row() + 8 * row < p.m ? static_cast<int>(p.k) - first_col() : 0;
      const float* from = p.a.from(0, first_row() + 8 * row, first_col()).data;
      if (__builtin_expect(is_aligned, true)) {
#pragma unroll
        for (int i = 0; i < kOctets; ++i) {
          if (8 * i < length) pairs_[row][i] = reinterpret_cast<const Pair*>(from)[4 * i];
        }
      } else {
#pragma unroll
        for (int i = 0; i < 2 * kOctets; ++i) {
          if (i / 2 * 8 + i % 2 < length) pairs_[row][i / 2].x[i % 2] = *from;
          from += (i % 2 ? 7 : 1) * p.a.col_stride;
        }
      }
    }
  }

  // They come to the same halves and scales as in the split pass, so x @ x.T is symmetric. Returns
  // the first row's scale in even lanes, and the second's in odd ones.
  __device__ __forceinline__ Scale split(const Problem& p, DenseRow dense, Step (&to)[kSteps]) {
    Census own, other;
    unsigned own_largest = 0, own_tiny = 0;
    // Rolled, so that all the usual code lies in the part of a kernel that is fetched ahead.
#pragma unroll 1
    for (int row = 0; row < 2; ++row) {
      Survey survey;
#pragma unroll
      for (int i = 0; i < kOctets; ++i) survey.add(pairs_[0][i].x, i);
      if (first_col() >= kSummation.counted) survey.census.nonzero = survey.census.negative = 0;
      const unsigned largest = most_of_four_lanes(__float_as_uint(survey.largest));
      const RowScaling scaled(largest);
      unsigned tiny = 0;
      if (__builtin_expect(__any_sync(~0u, !p.is_normwise && survey.has_tiny(scaled)), false)) {
#pragma unroll
        for (const Pair& pair : pairs_[0]) tiny += count_tiny({{pair.x[0], pair.x[1]}}, scaled);
        for (const int lanes : {1, 2}) tiny += __shfl_xor_sync(~0u, tiny, lanes);
      }
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        __half2 halves[2];
        split_to_fp16(scaled(pairs_[0][i].x[0]), scaled(pairs_[0][i].x[1]), halves[0], halves[1]);
        for (int plane = 0; plane < 2; ++plane) {
          auto& core_matrix = to[i / 4].planes[plane][threadIdx.x / 32 * 2 + row][i % 4];
          reinterpret_cast<__half2*>(core_matrix)[threadIdx.x % 32] = halves[plane];
        }
        pairs_[0][i] = pairs_[1][i];
      }
      const bool is_own = row == threadIdx.x % 2;
      own = either(is_own, survey.census, own), other = either(is_own, other, survey.census);
      if (is_own) own_largest = largest, own_tiny = tiny;
    }
    return scale_of_row(own_largest, own_tiny, census_of_four_lanes(own, other), dense,
                        [&] { return row_of(p, first_row() + threadIdx.x % 2 * 8); });
  }

 private:
  static constexpr int kOctets = kSteps * Slab::kPieces;
  struct alignas(8) Pair {
    float x[2];
  } pairs_[2][kOctets] = {};
};

}  // namespace sgemm::fp16x3::stationary
