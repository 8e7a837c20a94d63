// tf32x3's census, which the consumers take of A's rows and the producers of B's columns. It must
// be cheap, so both count only the first four entries of each step.
#pragma once

#include "gemm/tf32x3/products.cuh"
#include "kit/halves/exactness.cuh"
#include "kit/halves/shrinkage.cuh"
#include "kit/lanes.cuh"
#include "kit/team.cuh"

namespace sgemm::tf32x3 {

constexpr unsigned kEightsInStep = kStepK / 8;
constexpr Summation kSummation{4, kStepK, true};

inline Adder adder_of(const Device& device) {
  if (device.tensor_sums == TensorSums::kAmpere) return {0, 8, 0.44f, 0.4f, 0.5f, 1 / 4.8f};
  return {1, 4, kLossPerTruncation, kLossPerTruncation, 0.3f, 1 / 7.7f};
}

// `largest` is of the entries that were counted, and line() gives the LineView.
template <class Line>
__device__ __forceinline__ Shrinkage conclude(const Census& census, float largest, DenseRow dense,
                                              Line line) {
  const float share = share_for_rounded(estimate_loss(census, kSummation, dense)) * kUnitRoundoff;
  const bool is_all_nan = largest == 0 && census.nonzero > 0;  // fmaxf skips NaN
  return classified(shrinkage_of(census, share), census,
                    {is_fractional(largest) || is_all_nan, 0, kEightsInStep, largest >= 0x1p23f},
                    line);
}

// Of a consumer thread's two rows, which it shares with three neighbours.
class RowCensus {
 public:
  __device__ __forceinline__ void add_step(const Fragments& a) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      unsigned bits = 0;
#pragma unroll
      for (const auto& four : a)
        bits |= __float_as_uint(four[row]) | __float_as_uint(four[row + 2]);
      note_entries(rows_[row], bits, eights_, eights_ + kEightsInStep);
      count_entry(rows_[row], a[0][row]);
      largest_[row] = fmaxf(largest_[row], fabsf(a[0][row]));
    }
    eights_ += kEightsInStep;
  }

  // Even lanes conclude the first row and odd ones the second, and then they trade.
  __device__ __forceinline__ void finish(const Problem& tile, DenseRow dense,
                                         Shrinkage (&to)[2]) const {
    const bool odd = threadIdx.x % 2;
    const Census first = rows_[0], second = rows_[1];
    const Census census =
        census_of_four_lanes(either(odd, second, first), either(odd, first, second));
    float largest = fmaxf(either(odd, largest_[1], largest_[0]),
                          __shfl_xor_sync(~0u, either(odd, largest_[0], largest_[1]), 1));
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
    const float share = conclude(census, largest, dense, [&] {
                          return row_of(tile, first_row() + 8 * odd);
                        }).signed_share;
#pragma unroll
    for (int row = 0; row < 2; ++row) to[row] = {__shfl_sync(~0u, share, row, 2)};
  }

 private:
  Census rows_[2];
  float largest_[2] = {};
  unsigned eights_ = 0;
};

// Of a producer's part of its column, as ColumnPieces shares them out.
template <int kColumns>
class ColumnCensus {
 public:
  __device__ __forceinline__ void add_step(const ColumnPieces<kColumns>& column) {
    const auto& pieces = column.raw;
    unsigned bits = 0;
#pragma unroll
    for (const float4& piece : pieces) {
      for (const float x : {piece.x, piece.y, piece.z, piece.w}) bits |= __float_as_uint(x);
    }
    note_entries(census_, bits, eights_, eights_ + kEightsInStep);
    eights_ += kEightsInStep;
    if (kColumns < kProducers && column.first_piece() > 0) return;
    for (const float x : {pieces[0].x, pieces[0].y, pieces[0].z, pieces[0].w})
      count_entry(census_, x), largest_ = fmaxf(largest_, fabsf(x));
  }

  // All producers call it, and it starts on the next tile. tile() gives the Problem of this one.
  template <class Tile>
  __device__ __forceinline__ void finish(Tile tile, DenseRow dense, Census (&partial)[kProducers],
                                         Shrinkage (&to)[kColumns]) {
    if constexpr (kColumns < kProducers) {
      partial[threadIdx.x] = census_;
      Warpgroup::sync_first();
    }
    if (threadIdx.x < kColumns) {
#pragma unroll
      for (int other = kColumns; other < kProducers; other += kColumns) {
        census_ = merged(census_, partial[threadIdx.x + other]);
      }
      const int col = ColumnPieces<kColumns>::col();
      to[col] =
          conclude(census_, largest_, dense, [&] { return row_of(tile().transposed(), col); });
    }
    Warpgroup::sync_first();  // only for racecheck; see docs/testing.md
    *this = {};
  }

 private:
  Census census_;
  float largest_ = 0;
  unsigned eights_ = 0;
};

}  // namespace sgemm::tf32x3
