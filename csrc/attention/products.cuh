// The two products that every pass is made of, on tensor cores and in plain float32:
//   scores    own tokens times passing tokens, along the channels;
//   weighted  scores times the passing tokens, along those tokens, added to the totals.
#pragma once

#include <cuda_runtime.h>

#include "attention/audit.cuh"
#include "attention/channels.cuh"
#include "ptx/wgmma.cuh"
#include "tile/lanes.cuh"
#include "tile/split.cuh"
#include "tile/warp_sum.cuh"

namespace sgemm::attention {

// Truncation grows with the length of a sum. G V' gets the shorter runs, because what it loses
// stays when G . out, which is nearly equal if V has an offset, is taken from it.
constexpr int kLogitRun = 128, kGradientRun = 64;

// A passing tile, and where its tokens lie in the user's tensor.
template <int kSize>
struct Passing {
  const Tokens<kSize>& tile;
  unsigned failed_eights;  // in the audit of the pass before
  Input tokens;
  int count, size;         // of the tokens from there on, and of each
  const Softmax* softmax;  // G's weights lack their queries' inverse sums; null for the others

  __device__ __forceinline__ void apply_units(Scores& weights) const {
    weights.for_each([&](float& x, int, int col) { x *= of_column(tile.notes.unit, col); });
  }
};

// Three float16 products for each. Tensor cores truncate as they add, so the two small ones come
// first, and each tile's sum starts from zero and joins the totals by a rounded FMA.
template <class Shape>
struct Halves {
  static constexpr int kSize = Shape::kSize;
  static constexpr bool kIsPlain = false, kRepeats = false;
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

  // The weights include kExcess if they come from scores. `meanwhile` runs beside the product,
  // before the totals are touched.
  template <bool kHaveExcess, class Meanwhile>
  static __device__ __forceinline__ void add_weighted(Totals<kSize>& totals, Scores& weights,
                                                      const Passing<kSize>& passing,
                                                      Meanwhile meanwhile) {
    constexpr float kOwnExcess = kHaveExcess ? kExcess : 1;
    passing.apply_units(weights);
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

    const CoreMatrices<128> b(&passing.tile.entries);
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
    totals.reach[0] += unit[0], totals.reach[1] += unit[1];
  }
};

// A second pass for the channels that fail the audit. Its scores are the first's, bit for bit, and
// it multiplies them with the user's own tensor in plain float32.
template <class Shape>
struct Repair : Halves<Shape> {
  static constexpr int kSize = Shape::kSize;
  static constexpr bool kRepeats = true;

  template <bool kHaveExcess, class Meanwhile>
  static __device__ __forceinline__ void add_weighted(Totals<kSize>& totals, Scores& weights,
                                                      const Passing<kSize>& passing,
                                                      Meanwhile meanwhile) {
    meanwhile();
    const int lane = threadIdx.x % 32, count = passing.count - weights.first_col();
    if (passing.softmax) {
      weights.for_each([&](float& x, int, int col) {
        if (col < count) x *= passing.softmax[weights.first_col() + col].inverse_sum;
      });
    }
#pragma unroll 1
    for (unsigned left = passing.failed_eights; left; left &= left - 1) {
      // Each four lanes read one of the eight channels, and then lend it to the others.
      const int eight = __ffs(left) - 1, channel = 8 * eight + lane / 4;
      const float* entry = passing.tokens.from(0, weights.first_col(), channel).data;
      float entries[kTile / 4];
#pragma unroll
      for (int i = 0; i < kTile / 4; ++i) {
        entries[i] = channel < passing.size && Scores::nth_col(i) < count ? *entry : 0;
        entry += (i % 2 ? 7 : 1) * passing.tokens.row_stride;
      }
      Fragment<8> own = {};
#pragma unroll 1
      for (int pair = 0; pair < 4; ++pair) {
        Fragment<8> sums = {};
#pragma unroll
        for (int i = 0; i < kTile / 2; ++i) {
          const int col = i % 2, token = Scores::nth_col(i / 2);
          const float x = __shfl_sync(~0u, entries[i / 2], 8 * pair + 4 * col + lane % 4);
          sums(0, col) = fmaf(weights(0, token), x, sums(0, col));
          sums(1, col) = fmaf(weights(1, token), x, sums(1, col));
        }
        sums.for_each([&](float x, int row, int col) {
          x = sum_over_warp<4>(x);
          if (pair == lane % 4) own(row, col) = x * (kHaveExcess ? 1 : Repair::kExcess);
        });
      }
      totals.for_each([&](float& x, int row, int col) {
        if (col / 8 == eight) x += own(row, col % 8);
      });
    }
  }
};

// The same interface for the heads that the guard refuses.
template <class Shape>
struct Plain {
  static constexpr int kSize = Shape::kSize;
  static constexpr bool kIsPlain = true, kRepeats = false;
  static constexpr float kExcess = 1;

  template <Owns, int>
  struct Product {
    __device__ __forceinline__ void start(Scores& scores, const Entries<kSize>& own,
                                          const Entries<kSize>& passing) {
      scores = {};
      const float* rows = own.plain[0][own.plain_slot(scores.first_row())].at;
      const float* cols = passing.plain[0][passing.plain_slot(scores.first_col())].at;
#pragma unroll 1
      for (int offset = 0; offset < kSize * kTile; offset += 8 * kTile) {
        scores.for_each([&](float& sum, int row, int col) {
          float a[8], b[8];
          read_runs<4>(a, rows + offset + 8 * 8 * row);
          read_runs<4>(b, cols + offset + 8 * passing.plain_slot(col));
          add_dot_product(sum, a, b);
        });
      }
    }

    template <int kLater = 0>
    __device__ __forceinline__ void finish(Scores&) {}
  };

  template <bool, class Meanwhile>
  static __device__ __forceinline__ void add_weighted(Totals<kSize>& totals, Scores& weights,
                                                      const Passing<kSize>& passing,
                                                      Meanwhile meanwhile) {
    meanwhile();
    passing.apply_units(weights);
    const Entries<kSize>& entries = passing.tile.entries;
#pragma unroll
    for (int first = 0; first < kSize; first += Shape::kChannelsAtOnce) {
      Fragment<Shape::kChannelsAtOnce> sum = {};
#pragma unroll 1
      for (int holder = 0; holder < 4; ++holder) {
        const float* tokens = entries.plain[first / 8][holder].at + sum.first_col();
#pragma unroll
        for (int i = 0; i < kTile / 4; ++i) {
          const int token = Scores::nth_col(i);
          const float weight[2] = {__shfl_sync(~0u, weights(0, token), holder, 4),
                                   __shfl_sync(~0u, weights(1, token), holder, 4)};
          sum.for_each([&](float& x, int row, int col) {
            const float2 pair = reinterpret_cast<const float2&>(
                tokens[col / 8 * 8 * kTile + 8 * entries.plain_slot(token)]);
            x = fmaf(weight[row], col % 2 ? pair.y : pair.x, x);
          });
        }
      }
      sum.for_each([&](float x, int row, int col) { totals(row, first + col) += x; });
    }
  }
};

}  // namespace sgemm::attention
