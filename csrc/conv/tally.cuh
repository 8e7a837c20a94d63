// The census of a convolution's operands. A result's correction and its guard must rest on the
// entries of its own sum, so there is one for each row of weights, each point and each channel.
#pragma once

#include "conv/halves.cuh"

namespace sgemm::conv {

// Inf and NaN set no scale. They leave NaN in a half, and so fail only the results that read them.
__device__ __forceinline__ float finite_size(float x) { return fabsf(x) < INFINITY ? fabsf(x) : 0; }

// With steps of 8 terms, the products' constants are a compromise that is low for nearly dense
// sums. Code for sm_75 on a later GPU shows that only in the weight's.
inline Adder adder_of(const Device& device, Result result) {
  Adder adder = fp16x3::adder_of(device);
  const bool is_ampere = device.tensor_sums == TensorSums::kAmpere;
  if (is_ampere || (adder.step_k() == 8 && result == Result::kWeight)) {
    adder.later_loss *= is_ampere ? 1.04f : 1.02f, adder.crowding *= 0.9f;
  }
  return adder;
}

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

// Of the points that one result reads, in the order of their shifts. A shift that reads padding
// leaves the others as dense as they are, but idles half of a chunk.
struct ShiftCensus {
  Tally sum{};
  unsigned shifts = 0, busy = 0, changes = 0;  // the last between busy shifts and idle ones
  bool was_busy = false;

  __device__ __forceinline__ void add(const Tally& point) {
    const bool is_busy = point.nonzero() > 0;
    changes += shifts > 0 && is_busy != was_busy;
    sum.counts += point.counts, ++shifts, busy += is_busy, was_busy = is_busy;
  }

  // Where points have few nonzero entries, some are empty by chance.
  __device__ __forceinline__ bool shows_padding() const { return sum.nonzero() > 4 * busy; }

  __device__ __forceinline__ float density(unsigned channels) const {
    return __fdividef(sum.nonzero(), (shows_padding() ? busy : shifts) * channels);
  }

  // Of the busy shifts, those that share their chunk with an idle one.
  __device__ __forceinline__ float share_beside_padding() const {
    return shows_padding() ? __fdividef((changes + 1) / 2, busy) : 0;
  }
};

}  // namespace sgemm::conv
