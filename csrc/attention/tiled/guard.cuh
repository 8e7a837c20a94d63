// Decides which heads the float16 halves cannot hold in products along the channels: the logits,
// and G V'. audit.cuh watches those along the tokens. docs/accuracy.md gives the reasons.
#pragma once

#include <cuda_runtime.h>

#include "attention/workspace.h"

namespace sgemm::attention {

// An entry is faint if it is under this share of its token's largest. Its halves then hold fewer
// than 22 bits.
constexpr float kFaint = 0x1p-17f;

template <int kSize>
__device__ __forceinline__ Summary merged(const Summary& x, const Summary& y) {
  Summary both{max(x.largest, y.largest),
               max(x.largest_sum, y.largest_sum),
               max(x.most_faint, y.most_faint),
               max(x.sharpness, y.sharpness),
               max(x.largest_terms, y.largest_terms),
               max(x.fineness, y.fineness)};
#pragma unroll
  for (int i = 0; i < kSize / 32; ++i) {
    both.nonzero.bits[i] = x.nonzero.bits[i] | y.nonzero.bits[i];
    both.has_small.bits[i] = x.has_small.bits[i] | y.has_small.bits[i];
    both.dim.bits[i] = x.dim.bits[i] | y.dim.bits[i];
  }
  return both;
}

// Whether each token of y has enough of its sum in channels where a token of x is not faint. The
// terms of their product then add up to about kFaint of their largest entries' product, or more,
// and what either token's faint entries lose is as small as a rounding.
__device__ __forceinline__ bool covers(const Summary& x, const Summary& y, int empty_channels) {
  return (int(x.most_faint) - empty_channels) * __uint_as_float(y.sharpness) <= 0.8f;
}

// Faint entries add at most 2^-39 of this to the error of a product of two tokens.
__device__ __forceinline__ float reach_of(const Summary& x, const Summary& y) {
  return __uint_as_float(x.largest) * __uint_as_float(y.largest_sum) +
         __uint_as_float(y.largest) * __uint_as_float(x.largest_sum);
}

// Takes the summaries of whole heads. Each test is written so that NaN fails it.
template <int kSize>
__device__ __forceinline__ bool halves_suffice(const Summary& q, const Summary& k, const Summary& v,
                                               const Summary& g, float scale) {
  constexpr float kMostLogit = 0x1p19f, kMostSize = 0x1p60f;
  const float q_size = __uint_as_float(q.largest), k_size = __uint_as_float(k.largest),
              v_size = __uint_as_float(v.largest), g_size = __uint_as_float(g.largest);
  const float logits = fabsf(scale) * reach_of(q, k);  // only their absolute error counts
  const bool is_in_range = q_size + k_size + v_size + g_size + fabsf(scale) < kMostSize &&
                           g_size * v_size * (1 + q_size + k_size) < kMostSize;
  int empty = 0;
#pragma unroll
  for (int i = 0; i < kSize / 32; ++i) empty += __popc(~(v.nonzero.bits[i] | g.nonzero.bits[i]));
  // The last serves a sparse G or V. In float32, G . out alone would be off by as much.
  const bool holds_g_times_v =
      covers(g, v, empty) || covers(v, g, empty) ||
      0x1p-39f / 0x1p-24f * reach_of(g, v) <= __uint_as_float(g.largest_terms);
  return logits < kMostLogit && is_in_range && holds_g_times_v;
}

}  // namespace sgemm::attention
