// Products of float16 halves, by wgmma and by mma.sync. Tensor cores truncate as they add, so a sum
// starts from zero, takes the two small products first, and ends after a short run of terms.
#pragma once

#include <cuda_runtime.h>

#include "attention/scores.cuh"
#include "attention/tiled/blocks.h"
#include "kit/halves/shrinkage.h"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

namespace sgemm::attention {

// Truncation grows with the length of a run. G V' gets the shorter ones, because what it loses
// stays when G . out, which is nearly equal if V has an offset, is taken from it.
constexpr int kLogitRun = 128, kGradientRun = 64;
// All of mma.sync's. Ampere truncates twice as often as Hopper, and short runs save registers.
constexpr int kMmaRun = 32;
// Such a run loses about 1 u, and no float is that close above 1. So along the channels, every
// other run gets twice that back.
constexpr float kGainOfOddRuns = 2 * kUnitRoundoff;

// A warp's 16 rows of a first operand, by 16 terms for each step.
template <int kSteps>
struct SplitRows {
  uint32_t high[kSteps][4], low[kSteps][4];
};

template <class Shape>
struct ByWgmma {
  static constexpr int kSize = Shape::kSize;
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

  // Calls add(sum, row, channel) for each run. `meanwhile` comes before the first.
  template <class Meanwhile, class Add>
  static __device__ __forceinline__ void weigh(const SplitRows<kTile / 16>& weights,
                                               const Entries<kSize>& passing, Meanwhile meanwhile,
                                               Add add) {
    constexpr int kChannelsAtOnce = kSize < 64 ? kSize : 64;
    const CoreMatrices<128> b(&passing);
    Fragment<kChannelsAtOnce> sum;  // one for all, or ptxas starts the next early, and spills
    forget_registers(sum.at);
#pragma unroll
    for (int first = 0; first < kSize; first += kChannelsAtOnce) {
      wgmma_fence();
#pragma unroll
      for (int term = 0; term < 3; ++term) {
#pragma unroll
        for (int step = 0; step < kTile / 16; ++step) {
          const int index = (2 * step * kSize + first) / 8;
          wgmma_fp16_transposed(sum.at, term == 0 ? weights.low[step] : weights.high[step],
                                b.after(term == 1 ? kLowBytes : 0).pair(index, kSize / 8),
                                term + step > 0);
        }
      }
      wgmma_commit();
      if (first == 0) meanwhile();
      wgmma_wait<0>();
      pin_registers(sum.at);
      sum.for_each([&](float x, int row, int col) { add(x, row, first + col); });
    }
  }
};

// The same interface. Each warp reads the whole passing tile, once for a product.
template <class Shape>
class ByMmaSync {
  static constexpr int kSize = Shape::kSize, kSteps = kMmaRun / 16;
  static constexpr int kLowRows = kTile * kSize / 8;

 public:
  template <Owns kOwns, int>
  struct Product {
    __device__ __forceinline__ void start(Scores& scores, const Entries<kSize>& own,
                                          const Entries<kSize>& passing) {
      SplitRows<kSteps> next = own_rows(own, 0);
#pragma unroll
      for (int first = 0; first < kSize; first += kMmaRun) {
        const SplitRows<kSteps> rows = next;
        if (first + kMmaRun < kSize) next = own_rows(own, first + kMmaRun);
        const float factor = 1 + first / kMmaRun % 2 * kGainOfOddRuns;
        multiply_run<false, kOwns == Owns::kQueries>(
            rows.high, rows.low, passing, first, [&](float x, int row, int col) {
              scores(row, col) = first == 0 ? x : fmaf(x, factor, scores(row, col));
            });
        pin_registers(scores.at);  // or the additions would wait, and keep every run's registers
      }
    }

    template <int kLater = 0>
    __device__ __forceinline__ void finish(Scores&) {}
  };

  template <class Meanwhile, class Add>
  static __device__ __forceinline__ void weigh(const SplitRows<kTile / 16>& weights,
                                               const Entries<kSize>& passing, Meanwhile meanwhile,
                                               Add add) {
    meanwhile();
#pragma unroll
    for (int first = 0; first < kTile; first += kMmaRun) {
      multiply_run<true, true>(weights.high + first / 16, weights.low + first / 16, passing, first,
                               add);
    }
  }

 private:
  static __device__ __forceinline__ SplitRows<kSteps> own_rows(const Entries<kSize>& own,
                                                               int first) {
    const int lane = threadIdx.x % 32, eight = threadIdx.x % 128 / 32 * 2;
    SplitRows<kSteps> rows;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      uint32_t (&to)[4] = i % 2 ? rows.low[i / 2] : rows.high[i / 2];
      const auto& from = own.halves[i % 2];
      const int channels = first / 8 + i / 2 * 2;
      if constexpr (Shape::kCopiesOwn) {
        load_core_matrices(to, &from[eight + lane / 8 % 2][channels + lane / 16][lane % 8]);
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          to[j] = reinterpret_cast<const uint32_t*>(from[eight + j % 2][channels + j / 2])[lane];
        }
      }
    }
    return rows;
  }

  // One run of terms from `first` on, along the passing tile's tokens or channels, for all columns.
  template <bool kAlongTokens, bool kOwnLowFirst, class Add>
  static __device__ __forceinline__ void multiply_run(const uint32_t (*high)[4],
                                                      const uint32_t (*low)[4],
                                                      const Entries<kSize>& passing, int first,
                                                      Add add) {
    constexpr int kChains = 2;  // of instructions that do not wait for each other
    // In rows of core matrices.
    constexpr int kAlong = kAlongTokens ? kSize : 8, kAcross = kAlongTokens ? 8 : kSize;
    const auto* row = passing.halves[0][0][0] + (threadIdx.x % 32 / 8 * kAlong + threadIdx.x % 8);
#pragma unroll
    for (int eight = 0; eight < (kAlongTokens ? kSize : kTile) / 8; eight += kChains) {
      uint32_t b[2][kChains][4];
#pragma unroll
      for (int i = 0; i < 2 * kChains; ++i) {
        const int half = i / kChains == kOwnLowFirst, across = eight + i % kChains;
        load_core_matrices<kAlongTokens>(
            b[half][i % kChains], row + (half * kLowRows + first / 8 * kAlong + across * kAcross));
      }
      Fragment<8 * kChains> sum = {};
#pragma unroll
      for (int i = 0; i < 3 * kSteps * kChains; ++i) {
        const int term = i / kChains / kSteps, step = i / kChains % kSteps, chain = i % kChains;
        const uint32_t* pair = b[term == kOwnLowFirst][chain] + 2 * step;
        mma_fp16(sum.at[chain], term == !kOwnLowFirst ? low[step] : high[step], {pair[0], pair[1]});
      }
      sum.for_each([&](float x, int row, int col) { add(x, row, 8 * eight + col); });
    }
  }
};

template <class Shape>
using TensorCores = std::conditional_t<Shape::kUsesWgmma, ByWgmma<Shape>, ByMmaSync<Shape>>;

}  // namespace sgemm::attention
