// Decides which heads the float16 halves cannot hold. docs/attention.md gives the reasons.
#pragma once

#include <cuda_runtime.h>

#include "attention/workspace.h"

namespace sgemm::attention {

// An entry is faint if it is under this share of its token's largest. Its halves then hold fewer
// than 22 bits. A zero is faint too: it leaves its channel to other tokens, whose weights lose bits
// in the same way if they are far smaller.
constexpr float kFaint = 0x1p-17f;

// A few faint entries come by chance, and what they lose vanishes beside the others.
__device__ __forceinline__ bool are_many(unsigned faint, unsigned clear) {
  return 3 * faint > clear;
}

// Of one channel in one tile. Only channels with a faint entry are counted.
struct ChannelCensus {
  unsigned faint, clear;
  unsigned largest, highest_floor;  // under which one of its entries was faint

  // Such a channel has nothing to lose.
  __device__ __forceinline__ bool is_zero() const { return faint && !largest; }

  __device__ __forceinline__ bool loses_bits() const {
    return !is_zero() && (are_many(faint, clear) || largest < highest_floor);
  }
};

__device__ __forceinline__ Summary merged(const Summary& x, const Summary& y) {
  return {max(x.largest, y.largest), max(x.largest_sum, y.largest_sum),
          x.loses_bits | y.loses_bits};
}

// Takes the summaries of whole heads. Each test is written so that NaN fails it.
__device__ __forceinline__ bool halves_suffice(const Summary& q, const Summary& k, const Summary& v,
                                               const Summary& g, float scale, Direction direction) {
  constexpr float kMostLogit = 0x1p15f, kMostSize = 0x1p60f;
  const float q_size = __uint_as_float(q.largest), k_size = __uint_as_float(k.largest),
              v_size = __uint_as_float(v.largest), g_size = __uint_as_float(g.largest);
  // Only a logit's absolute error counts, and faint entries add at most 2^-39 of this to it.
  const float logits = fabsf(scale) * (q_size * __uint_as_float(k.largest_sum) +
                                       k_size * __uint_as_float(q.largest_sum));
  const bool is_in_range = q_size + k_size + v_size + g_size + fabsf(scale) < kMostSize &&
                           g_size * v_size * (1 + q_size + k_size) < kMostSize;
  const bool loses_bits = v.loses_bits || (direction == Direction::kBackward &&
                                           (q.loses_bits | k.loses_bits | g.loses_bits));
  return logits < kMostLogit && is_in_range && !loses_bits;
}

}  // namespace sgemm::attention
