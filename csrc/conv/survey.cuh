// What must be known of an operand before it is split: its largest entries, and its census.
#pragma once

#include "conv/halves.cuh"
#include "tile/warp_sum.cuh"

namespace sgemm::conv {

// What a thread has seen.
struct Survey {
  float largest = 0;
  Census census;
  unsigned entries = 0, spared = 0;  // as in Tally; `spared` is the whole warp's

  // Inf and NaN count as zeros. They leave NaN in a half, and so fail only the results that read
  // them.
  __device__ __forceinline__ void add(float x) {
    const float finite = fabsf(x) < INFINITY ? x : 0;
    largest = fmaxf(largest, fabsf(finite));
    count_entry(census, finite);
    census.bits |= __float_as_uint(finite);
  }

  // All threads call it, once `of_block` is zero.
  __device__ __forceinline__ void add_to(Tally& whole, Tally& of_block) const {
    unsigned bits = census.bits;
    for (int lanes = 1; lanes < 32; lanes *= 2) bits |= __shfl_xor_sync(~0u, bits, lanes);
    const Tally of_warp{sum_over_warp(entries), sum_over_warp(census.nonzero),
                        sum_over_warp(census.negative), bits, spared};
    const auto merge = [](Tally& to, const Tally& from) {
      atomicAdd(&to.entries, from.entries), atomicAdd(&to.nonzero, from.nonzero);
      atomicAdd(&to.negative, from.negative), atomicOr(&to.bits, from.bits);
      if (from.spared) atomicAdd(&to.spared, from.spared);
    };
    if (threadIdx.x % 32 == 0) merge(of_block, of_warp);
    __syncthreads();
    if (threadIdx.x == 0) merge(whole, of_block);
  }
};

}  // namespace sgemm::conv
