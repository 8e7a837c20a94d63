// Decides which heads the float16 halves cannot hold in products along the channels: the logits,
// and G V'. audit.cuh watches those along the tokens. docs/attention.md gives the reasons.
#pragma once

#include <cuda_runtime.h>

#include "attention/workspace.h"

namespace sgemm::attention {

// An entry is faint if it is under this share of its token's largest. Its halves then hold fewer
// than 22 bits.
constexpr float kFaint = 0x1p-17f;

template <int kSize>
__device__ __forceinline__ Summary merged(const Summary& x, const Summary& y) {
  Summary both{max(x.largest, y.largest), max(x.largest_sum, y.largest_sum),
               max(x.most_faint, y.most_faint), max(x.sharpness, y.sharpness)};
#pragma unroll
  for (int i = 0; i < kSize / 32; ++i) both.nonzero.bits[i] = x.nonzero.bits[i] | y.nonzero.bits[i];
  return both;
}

// Whether each token of y has enough of its sum in channels where a token of x is not faint. The
// terms of their product then add up to about kFaint of their largest entries' product, or more,
// and what either token's faint entries lose is as small as a rounding.
__device__ __forceinline__ bool covers(const Summary& x, const Summary& y, int empty_channels) {
  return (int(x.most_faint) - empty_channels) * __uint_as_float(y.sharpness) <= 0.8f;
}

// Takes the summaries of whole heads. Each test is written so that NaN fails it.
template <int kSize>
__device__ __forceinline__ bool halves_suffice(const Summary& q, const Summary& k, const Summary& v,
                                               const Summary& g, float scale) {
  constexpr float kMostLogit = 0x1p15f, kMostSize = 0x1p60f;
  const float q_size = __uint_as_float(q.largest), k_size = __uint_as_float(k.largest),
              v_size = __uint_as_float(v.largest), g_size = __uint_as_float(g.largest);
  // Only a logit's absolute error counts, and faint entries add at most 2^-39 of this to it.
  const float logits = fabsf(scale) * (q_size * __uint_as_float(k.largest_sum) +
                                       k_size * __uint_as_float(q.largest_sum));
  const bool is_in_range = q_size + k_size + v_size + g_size + fabsf(scale) < kMostSize &&
                           g_size * v_size * (1 + q_size + k_size) < kMostSize;
  int empty = 0;
#pragma unroll
  for (int i = 0; i < kSize / 32; ++i) empty += __popc(~(v.nonzero.bits[i] | g.nonzero.bits[i]));
  return logits < kMostLogit && is_in_range && (covers(g, v, empty) || covers(v, g, empty));
}

}  // namespace sgemm::attention
