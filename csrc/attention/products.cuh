// The two products that every pass is made of, on tensor cores and in plain float32:
//   scores    own tokens times passing tokens, along the channels;
//   weighted  scores times the passing tokens, along those tokens, added to the totals.
#pragma once

#include <cuda_runtime.h>

#include "attention/channels.cuh"
#include "attention/scores.cuh"
#include "ptx/wgmma.cuh"
#include "tile/split.cuh"

namespace sgemm::attention {

// Truncation grows with the length of a sum. G V' gets the shorter runs, because what it loses
// stays when G . out, which is nearly equal if V has an offset, is taken from it.
constexpr int kLogitRun = 128, kGradientRun = 64;

// Three float16 products for each. Tensor cores truncate as they add, so the two small ones come
// first, and each tile's sum starts from zero and joins the totals by a rounded FMA.
template <class Shape>
struct Halves {
  static constexpr int kSize = Shape::kSize;
  static constexpr bool kIsPlain = false;
  static constexpr float kExcess = kHalvesScale * kHalvesScale;  // in scores and in totals
  static constexpr unsigned kLowBytes = sizeof(Entries<kSize>) / 2;

  // Scores that are on their way. Each kRun channels are a sum of their own.
  template <Owns kOwns, int kRun>
  class Product {
   public:
    __device__ __forceinline__ void start(Scores& scores, const Entries<kSize>& own,
                                          const Entries<kSize>& passing) {
      start_run(scores, own, passing, 0);
#pragma unroll
      for (int first = kRun; first < kSize; first += kRun) {
        if (first > kRun) finish(scores);
        start_run(last_run_, own, passing, first);
      }
    }

    // kLater runs were started after these.
    template <int kLater = 0>
    __device__ __forceinline__ void finish(Scores& scores) {
      wgmma_wait<kLater>();
      pin_registers(scores.at);
      if constexpr (kRun < kSize) {
        pin_registers(last_run_.at);
        scores.for_each([&](float& x, int row, int col) { x += last_run_(row, col); });
      }
    }

   private:
    // The order of the terms depends on which tokens are queries, and not on which are owned, so
    // every pass finds the same bits.
    static __device__ __forceinline__ void start_run(Scores& sum, const Entries<kSize>& own,
                                                     const Entries<kSize>& passing, int first) {
      constexpr int kOwnIsLow = kOwns == Owns::kQueries ? 0 : 1;
      const CoreMatrices<16 * kSize> a(&own), b(&passing);
      forget_registers(sum.at);
      wgmma_fence();
#pragma unroll
      for (int term = 0; term < 3; ++term) {
#pragma unroll
        for (int channel = 0; channel < at_most(kRun, kSize); channel += 16) {
          const int index = (first + channel) / 8;
          wgmma_fp16(sum.at, a.after(term == kOwnIsLow ? kLowBytes : 0).pair(index),
                     b.after(term == 1 - kOwnIsLow ? kLowBytes : 0).pair(index),
                     term + channel > 0);
        }
      }
      wgmma_commit();
    }

    Scores last_run_;
  };

  // The weights include the passing tokens' units, and kExcess if they come from scores.
  // `meanwhile` runs beside the product, before the totals are touched.
  template <bool kHaveExcess, class Meanwhile>
  static __device__ __forceinline__ void add_weighted(Fragment<kSize>& totals, Scores& weights,
                                                      const Entries<kSize>& passing,
                                                      Meanwhile meanwhile) {
    constexpr float kOwnExcess = kHaveExcess ? kExcess : 1;
    float largest[2] = {}, scale[2], unit[2];
    weights.for_each([&](float x, int row, int) { largest[row] = fmaxf(largest[row], fabsf(x)); });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      unit[row] = unit_of(most_of_four_lanes(largest[row]), kHaveExcess ? 0x1p-98f : 0x1p-113f);
      scale[row] = scale_for_halves(unit[row]);
      unit[row] *= 1 / kOwnExcess;
    }
    uint32_t high[kTile / 16][4], low[kTile / 16][4];
    weights.for_each([&](float x, int row, int col) {
      if (col % 2) return;
      const int step = col / 16, i = col / 8 % 2 * 2 + row;
      split_to_fp16(x * scale[row], weights(row, col + 1) * scale[row],
                    reinterpret_cast<__half2&>(high[step][i]),
                    reinterpret_cast<__half2&>(low[step][i]), 1);
    });

    const CoreMatrices<128> b(&passing);
#pragma unroll
    for (int first = 0; first < kSize; first += Shape::kChannelsAtOnce) {
      Fragment<Shape::kChannelsAtOnce> sum;
      forget_registers(sum.at);
      wgmma_fence();
#pragma unroll
      for (int term = 0; term < 3; ++term) {
#pragma unroll
        for (int step = 0; step < kTile / 16; ++step) {
          const int index = (2 * step * kSize + first) / 8;
          wgmma_fp16_transposed(sum.at, term == 0 ? low[step] : high[step],
                                b.after(term == 1 ? kLowBytes : 0).pair(index, kSize / 8),
                                term + step > 0);
        }
      }
      wgmma_commit();
      if (first == 0) meanwhile();
      wgmma_wait<0>();
      pin_registers(sum.at);
      sum.for_each([&](float x, int row, int col) {
        totals(row, first + col) = fmaf(x, unit[row], totals(row, first + col));
      });
    }
  }
};

// The same interface for the heads that the guard refuses.
template <class Shape>
struct Plain {
  static constexpr int kSize = Shape::kSize;
  static constexpr bool kIsPlain = true;
  static constexpr float kExcess = 1;

  template <Owns, int>
  struct Product {
    __device__ __forceinline__ void start(Scores& scores, const Entries<kSize>& own,
                                          const Entries<kSize>& passing) {
      scores = {};
      const float* rows = own.plain[0][own.plain_slot(scores.first_row())].at;
      const float* cols = passing.plain[0][passing.plain_slot(scores.first_col())].at;
#pragma unroll 1
      for (int channel = 0; channel < kSize; channel += 4) {
        const int offset = channel / 8 * 8 * kTile + channel % 8;
        scores.for_each([&](float& sum, int row, int col) {
          const float4 a = four_at(rows[offset + 8 * 8 * row]),
                       b = four_at(cols[offset + 8 * passing.plain_slot(col)]);
          sum = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
        });
      }
    }

    template <int kLater = 0>
    __device__ __forceinline__ void finish(Scores&) {}
  };

  template <bool, class Meanwhile>
  static __device__ __forceinline__ void add_weighted(Fragment<kSize>& totals, Scores& weights,
                                                      const Entries<kSize>& passing,
                                                      Meanwhile meanwhile) {
    meanwhile();
#pragma unroll
    for (int first = 0; first < kSize; first += Shape::kChannelsAtOnce) {
      Fragment<Shape::kChannelsAtOnce> sum = {};
#pragma unroll 1
      for (int holder = 0; holder < 4; ++holder) {
        const float* tokens = passing.plain[first / 8][holder].at + sum.first_col();
#pragma unroll
        for (int i = 0; i < kTile / 4; ++i) {
          const int token = i / 2 * 8 + i % 2;
          const float weight[2] = {__shfl_sync(~0u, weights(0, token), holder, 4),
                                   __shfl_sync(~0u, weights(1, token), holder, 4)};
          sum.for_each([&](float& x, int row, int col) {
            const float2 pair = reinterpret_cast<const float2&>(
                tokens[col / 8 * 8 * kTile + 8 * passing.plain_slot(token)]);
            x = fmaf(weight[row], col % 2 ? pair.y : pair.x, x);
          });
        }
      }
      sum.for_each([&](float x, int row, int col) { totals(row, first + col) += x; });
    }
  }
};

}  // namespace sgemm::attention
