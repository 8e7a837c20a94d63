// The two products that every pass is made of, from float16 halves and from plain floats:
//   scores    own tokens times passing tokens, along the channels;
//   weighted  scores times the passing tokens, along those tokens, added to the totals.
#pragma once

#include <cuda_runtime.h>

#include "attention/channels.cuh"
#include "attention/tiled/audit.cuh"
#include "attention/tiled/plain_sums.cuh"
#include "attention/tiled/tensor_cores.cuh"
#include "kit/halves/shrinkage.h"
#include "kit/halves/split.cuh"
#include "kit/lanes.cuh"
#include "ptx/pinned.cuh"

namespace sgemm::attention {

// The shares by which truncation shrinks the halves' sums of ordinary data; see docs/accuracy.md.
struct Losses {
  float restored_scale;  // of the logits
  float of_g_times_v;
  float of_eights[kTile / 8];  // weighted sums of up to 8 tokens, 16, and so on

  Losses(const Problem& p, const Device& device)
      : restored_scale(p.scale * (1.0 + along_channels(p.head_size, kLogitRun, device))),
        of_g_times_v(along_channels(p.value_size, kGradientRun, device)) {
    for (int i = 0; i < kTile / 8; ++i) of_eights[i] = of_sum(8 * (i + 1), kTile, device);
  }

  __device__ __forceinline__ float of_weighted(int tokens) const {
    return of_eights[min(tokens - 1u, kTile - 1u) / 8];
  }

  // A term loses in its own step of the tensor cores, and in those that follow it in its run.
  static float of_sum(int terms, int wgmma_run, const Device& device) {
    const int run = mainloop_of(device) == Mainloop::kWgmma ? wgmma_run : kMmaRun;
    const Adder adder = fp16x3::adder_of(device);
    const int steps = ceil_div(at_most(terms, run), int(adder.step_k()));
    return (adder.own_loss + adder.later_loss * (steps - 1) / 2) * kUnitRoundoff;
  }

  static float along_channels(int size, int wgmma_run, const Device& device) {
    const float loss = of_sum(size, wgmma_run, device);
    if (mainloop_of(device) == Mainloop::kWgmma) return loss;
    const int in_odd_runs =
        size / (2 * kMmaRun) * kMmaRun + std::max(size % (2 * kMmaRun) - kMmaRun, 0);
    return loss - kGainOfOddRuns * in_odd_runs / size;
  }
};

// A passing tile, and where its tokens lie in the user's tensor.
template <int kSize>
struct Passing {
  const Tokens<kSize>& tile;
  unsigned failed_eights;  // in the audit of the pass before
  Input tokens;
  int count, size;            // of the tokens from there on, and of each
  const float* inverse_sums;  // which G's weights lack; null for the others

  __device__ __forceinline__ void apply_units(Scores& weights) const {
    weights.for_each([&](float& x, int, int col) { x *= of_column(tile.notes.unit, col); });
  }
};

// Three float16 products for each. A run's sum joins the totals by a rounded FMA.
template <class Shape>
struct Halves : TensorCores<Shape> {
  static constexpr int kSize = Shape::kSize;
  static constexpr bool kIsPlain = false, kRepeats = false;
  static constexpr float kExcess = kHalvesScale * kHalvesScale;  // in scores and in totals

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
    SplitRows<kTile / 16> halves;
    weights.for_each([&](float x, int row, int col) {
      if (col % 2) return;
      const int step = col / 16, i = col / 8 % 2 * 2 + row;
      split_to_fp16(x * scale[row], weights(row, col + 1) * scale[row],
                    reinterpret_cast<__half2&>(halves.high[step][i]),
                    reinterpret_cast<__half2&>(halves.low[step][i]), 1);
    });
    Halves::weigh(halves, passing.tile.entries, meanwhile, [&](float x, int row, int col) {
      totals(row, col) = fmaf(x, unit[row], totals(row, col));
    });
    totals.reach[0] += unit[0], totals.reach[1] += unit[1];
  }
};

constexpr int kWideChannels = 32;

// Adds `factor` times the weighted sums to kWideChannels of the totals, from `first` on.
// entry(token, i) gives channel lane / 4 of the ith eight, for a token counted from the thread's
// first column.
template <class Shape, int kSize, class Entry>
__device__ __forceinline__ void add_wide_sums(Totals<kSize>& totals, Scores& weights, int first,
                                              float factor, Entry entry) {
  PlainSums<Shape, kWideChannels> sums;
  pin_registers(weights.at);  // or all of them would stay converted from one call to the next
#pragma unroll
  for (int token = 0; token < kTile; token += 8) {
    const float* four = weights.at[token / 8];
    sums.add({four[0], four[1]}, {four[2], four[3]},
             [&](int i) { return float2{entry(token, i), entry(token + 1, i)}; });
  }
#pragma unroll
  for (int own = 0; own < kSize; own += kWideChannels) {
    if (own != first) continue;
    Fragment<kWideChannels>{}.for_each([&](float, int row, int col) {
      totals(row, own + col) = fmaf(sums(row, col), factor, totals(row, own + col));
    });
  }
}

// A second pass for the channels that fail the audit. Its scores are the first's, bit for bit, and
// it multiplies them with the user's own tensor.
template <class Shape>
struct Repair : Halves<Shape> {
  static constexpr int kSize = Shape::kSize;
  static constexpr bool kRepeats = true;

  // Registers hold only a few of the entries at a time. So that not each few wait for L2, a warp
  // first reads one float of each sector. It returns 0, which keeps those reads alive.
  static __device__ __forceinline__ int warm_cache(const Passing<kSize>& passing, int first) {
    const int channel = min(first + int(threadIdx.x % 4 * 8), passing.size - 1);
    int bits = 0;
#pragma unroll
    for (int token = 0; token < kTile; token += 8) {
      bits |= __float_as_int(
          passing.tokens(min(token + int(threadIdx.x % 32 / 4), passing.count - 1), channel));
    }
    return pinned(bits) ^ bits;
  }

  template <bool kHaveExcess, class Meanwhile>
  static __device__ __forceinline__ void add_weighted(Totals<kSize>& totals, Scores& weights,
                                                      const Passing<kSize>& passing,
                                                      Meanwhile meanwhile) {
    meanwhile();
    // Beyond the last token or channel it reads that one again, which takes fewer instructions.
    const int count = passing.count - weights.first_col();
    weights.for_each([&](float& x, int, int col) {
      x = col >= count           ? 0
          : passing.inverse_sums ? x * passing.inverse_sums[weights.first_col() + col]
                                 : x;
    });
#pragma unroll 1
    for (int first = 0; first < kSize; first += kWideChannels) {
      if ((passing.failed_eights >> first / 8) % (1 << kWideChannels / 8) == 0) continue;
      const int channel = first + threadIdx.x % 32 / 4 + warm_cache(passing, first);
      const float* columns[kWideChannels / 8];
#pragma unroll
      for (int i = 0; i < kWideChannels / 8; ++i)
        columns[i] = &passing.tokens(0, min(channel + 8 * i, passing.size - 1));
      add_wide_sums<Shape>(totals, weights, first, kHaveExcess ? 1 : Repair::kExcess,
                           [&](int token, int i) {
                             const int row = min(weights.first_col() + token, passing.count - 1);
                             return __ldg(columns[i] + row * passing.tokens.row_stride);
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

  template <Owns kOwns, int>
  struct Product {
    __device__ __forceinline__ void start(Scores& scores, const Entries<kSize>& own,
                                          const Entries<kSize>& passing) {
      constexpr int kTokens = kTile / 2;
      const auto pairs_of = [](const Entries<kSize>& x, int token) {
        return reinterpret_cast<const float2*>(x.plain[0][x.plain_slot(token)].at) +
               threadIdx.x % 4;
      };
      constexpr int kNextEight = 8 * 4, kNextChannels = kTile * 4;  // in pairs
#pragma unroll
      for (int first = 0; first < kTile; first += kTokens) {
        const float2* rows = pairs_of(own, scores.first_row());
        const float2* cols = pairs_of(passing, first + threadIdx.x % 32 / 4);
        PlainSums<Shape, kTokens, kOwns> sums;
#pragma unroll 2
        for (int i = 0; i < kSize / 8; ++i, rows += kNextChannels, cols += kNextChannels) {
          sums.add(rows[0], rows[kNextEight], [&](int eight) { return cols[eight * kNextEight]; });
        }
        Fragment<kTokens>{}.for_each(
            [&](float, int row, int col) { scores(row, first + col) = sums(row, col); });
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
#pragma unroll 1
    for (int first = 0; first < kSize; first += kWideChannels) {
      const float* own = entries.plain[first / 8][threadIdx.x % 4].at + threadIdx.x % 32 / 4;
      add_wide_sums<Shape>(totals, weights, first, 1, [&](int token, int i) {
        return own[8 * (i * kTile + entries.plain_slot(token))];
      });
    }
  }
};

}  // namespace sgemm::attention
