// Finds the Scale of a row of A or a column of B, where all of it is seen before any is split.
#pragma once

#include "kit/halves/guard.cuh"

namespace sgemm::fp16x3 {

// What a thread has seen of its row.
struct Survey {
  // fmaxf skips NaN. Inf and NaN both leave NaN in a half, which never certifies.
  float largest = 0;
  unsigned least_key = ~0u;  // sorts like the entries' sizes, but with zero last
  Census census;

  // Neighbours in the row's octet of that number.
  template <int kCount>
  __device__ __forceinline__ void add(const float (&entries)[kCount], unsigned octet) {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float x = entries[i];
      largest = fmaxf(largest, fabsf(x));
      least_key = min(least_key, 2 * __float_as_uint(x) - 2);
      bits |= __float_as_uint(x);
      if (i < kSummation.counted) count_entry(census, x);
    }
    note_entries(census, bits, octet, octet + 1);
  }

  __device__ __forceinline__ bool has_tiny(RowScaling scaled) const {
    const float least_nonzero = __uint_as_float(least_key / 2 + 1);  // -0 if there is none
    return least_nonzero > 0 && scaled(least_nonzero) < kTiny;
  }
};

// `largest` has the bits of the row's largest magnitude, and line() gives its LineView.
template <class Line>
__device__ __forceinline__ Scale scale_of_row(unsigned largest, const unsigned& tiny_count,
                                              const Census& census, DenseRow dense, Line line) {
  // Beside 2^54, entries up to 2^24 are tiny, and the guard refuses a result that small.
  const float size = __uint_as_float(largest);
  const Sighting seen{is_fractional(size) || size >= 0x1p54f, 0, 1};
  return scale_of(largest, tiny_count, census, kSummation, dense, seen, line);
}

}  // namespace sgemm::fp16x3
