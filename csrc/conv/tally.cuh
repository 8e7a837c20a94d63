// The census of a convolution's operands. A result's correction and its guard must rest on the
// entries of its own sum, so there is one for each row of weights, each point and each channel.
#pragma once

#include "conv/halves.cuh"

namespace sgemm::conv {

// Inf and NaN set no scale. They leave NaN in a half, and so fail only the results that read them.
__device__ __forceinline__ float finite_size(float x) { return fabsf(x) < INFINITY ? fabsf(x) : 0; }

// Only integers, so the order in which threads add theirs does not matter.
struct alignas(16) Tally {
  unsigned long long counts;  // of the nonzero entries, and in the upper half of the negative ones
  unsigned bits;              // of all entries, ORed together
  unsigned tiny;              // how many lose bits

  __device__ __forceinline__ unsigned nonzero() const { return counts; }
  __device__ __forceinline__ unsigned negative() const { return counts >> 32; }

  __device__ __forceinline__ void add(float x) {
    Census one;
    count_entry(one, x);
    counts += one.nonzero | 1ull * one.negative << 32, bits |= __float_as_uint(x);
  }

  __device__ __forceinline__ void add_to(Tally& shared) const {
    if (bits << 1) atomicAdd(&shared.counts, counts), atomicOr(&shared.bits, bits);
    if (tiny) atomicAdd(&shared.tiny, tiny);
  }

  // The mean sign of the nonzero entries.
  __device__ __forceinline__ float sign() const {
    return __fdividef(nonzero() - 2.f * negative(), max(nonzero(), 1u));
  }

  // In u: what a long row loses if this share of it is nonzero, with that mean sign.
  __device__ __forceinline__ float loss(const Adder& adder, float density, float sign) const {
    density = __saturatef(density);
    const float others = adder.neighbours * density * fullness_of(count_fraction_bits(bits));
    const float chance = chance_of_loss(others, adder);
    return chance * loss_of(1, adder.followers, density * fabsf(sign), adder);
  }

  // `largest` has the bits of the magnitude that set the line's scale.
  __device__ __forceinline__ Scale scale(unsigned largest, float share) const {
    const RowScaling scaled(largest);
    const bool is_zero = bits << 1 == 0;
    const Width width = is_zero || is_fractional(__uint_as_float(largest))
                            ? kNoIntegers
                            : width_of(bits | (tiny > 0));
    const bool selects = nonzero() == 1 && bits << 9 == 0;
    return {scaled.first_inverse(), scaled.second_inverse(),
            fp16x3::floor_of(is_zero ? 0 : largest, tiny),
            selects ? selecting(0) : with_width(shrinkage_of({0, 0, bits}, share), width)};
  }
};

}  // namespace sgemm::conv
