// Splits rows into halves chunk by chunk, without knowing their largest entries beforehand.
//
// A row's scale fits the entries seen so far. When a larger one comes, the scale falls, and the
// row's sums fall with it. docs/accuracy.md shows that the proof still holds.
//
// Every instruction here takes time from the tensor cores, so the usual chunk only shows that it
// needs no care.
#pragma once

#include "gemm/fp16x3/fp16x3.h"
#include "kit/halves/guard.cuh"
#include "kit/lanes.cuh"

namespace sgemm::fp16x3 {

constexpr int kChunkOctets = kChunkK / 8, kChunkInstructions = kChunkK / 16;
constexpr Summation kRunningSummation{8, 8, false};

// A thread's share of a row's chunk: two neighbours of each octet. Four threads share two rows.
using Pairs = float2[kChunkOctets];

// Halves of both rows' entries, as wgmma takes them.
using HalvesInRegisters = uint32_t[kChunkInstructions][4];

// Of the magnitudes in a chunk. Each has the least subnormal taken off, so that a zero is negative:
// it then sorts first among signed integers, and last among unsigned ones.
struct Extremes {
  float largest, least_nonzero;  // negative if all entries are zero

  __device__ __forceinline__ explicit Extremes(const Pairs& pairs) {
    const auto key = [](float x) { return __float_as_uint(fabsf(x) - 0x1p-149f); };
    unsigned least = key(pairs[0].x);
    int most = least;
#pragma unroll
    for (int i = 1; i < 2 * kChunkOctets; ++i) {
      const unsigned next = key(i % 2 ? pairs[i / 2].y : pairs[i / 2].x);
      least = min(least, next), most = max(most, static_cast<int>(next));
    }
    largest = __int_as_float(most), least_nonzero = __uint_as_float(least);
  }

  __device__ __forceinline__ bool any_nonzero() const { return __float_as_int(largest) >= 0; }
};

// What a thread knows of one of its rows.
class RunningRow {
 public:
  __device__ __forceinline__ float scale() const { return scale_; }

  __device__ __forceinline__ bool overflows(float x) const { return x * scale_ >= 0x1p15f; }
  __device__ __forceinline__ bool may_have_tiny(Extremes chunk) const {
    return __float_as_uint(chunk.least_nonzero * scale_) < __float_as_uint(kTiny);
  }
  // A sample would miss a band, or the few entries of a sparse row.
  __device__ __forceinline__ bool has_seen_few() const {
    return (counts_ & 0xffff) < kEnoughToSample;
  }

  // Leaves room for twice the largest entry, so that this is seldom needed. Returns the new scale
  // over the old one, or 0 if that is no normal number. The whole warp calls it.
  __device__ __forceinline__ float make_room(float largest) {
    largest = most_of_four_lanes(largest);
    const int wanted = 2 * kBias + 13 - biased_exponent(largest);
    const int fall = overflows(largest) ? biased_exponent(scale_) - wanted : 0;
    scale_ = __int_as_float(__float_as_int(scale_) - (fall << 23));
    if (end_ > 0) doubt_ += fall;
    return __int_as_float(max(kBias - fall, 0) << 23);
  }

  __device__ __forceinline__ void count_tiny(const Pairs& pairs) {
#pragma unroll
    for (const float2 pair : pairs) {
      for (const float x : {pair.x, pair.y}) {
        if ((x != 0) & (fabsf(x * scale_) < kTiny)) doubt_ += kDoubtOfTiny;
      }
    }
  }

  // `octet` counts the row's octets before this chunk.
  __device__ __forceinline__ void take_whole_census(const Pairs& pairs, Extremes chunk,
                                                    unsigned octet) {
    if (chunk.largest > 0 && is_fractional(chunk.largest)) doubt_ |= kHasFraction;
#pragma unroll
    for (int i = 0; i < kChunkOctets; ++i) {
      count(pairs[i], 1);
      if ((pairs[i].x != 0) | (pairs[i].y != 0))
        first_ = min(first_, octet + i), end_ = octet + i + 1;
    }
  }
  __device__ __forceinline__ void take_sample(const Pairs& pairs, Extremes chunk, unsigned octet) {
    count(pairs[0], kChunkOctets);
    if (chunk.any_nonzero()) end_ = octet + kChunkOctets;
  }

  __device__ __forceinline__ Census census() const {
    return {counts_ & 0xffff, counts_ >> 16, bits_, first_, end_};
  }
  __device__ __forceinline__ unsigned tiny_count() const {
    return doubt_ % kHasFraction / kDoubtOfTiny;
  }
  __device__ __forceinline__ bool has_fraction() const { return doubt_ & kHasFraction; }
  // The bits of an entry that the scale makes 2^14, which stands for the row's largest.
  __device__ __forceinline__ unsigned largest() const {
    return static_cast<unsigned>(2 * kBias + 14 - biased_exponent(scale_)) << 23;
  }

 private:
  static constexpr int kBias = 127;
  static constexpr unsigned kEnoughToSample = 8;
  // Sums that have fallen by this many powers of two may underflow, and count as one tiny entry.
  static constexpr unsigned kDoubtOfTiny = 64;
  static constexpr unsigned kHasFraction = 1u << 31;  // in doubt_, to spare a register

  static __device__ __forceinline__ int biased_exponent(float x) { return __float_as_int(x) >> 23; }

  __device__ __forceinline__ void count(float2 pair, unsigned weight) {
    bits_ |= __float_as_uint(pair.x) | __float_as_uint(pair.y);
    for (const float x : {pair.x, pair.y}) {
      if (x != 0) counts_ += weight;
      if (x < 0) counts_ += weight << 16;
    }
  }

  float scale_ = 0x1p126f;
  unsigned doubt_ = 0;
  unsigned counts_ = 0, bits_ = 0, first_ = ~0u, end_ = 0;  // a Census, with both counts in one
};

class RunningSplit {
 public:
  // Scales a chunk that follows so many octets. The whole warp calls it. If a scale falls, it calls
  // shrink(a factor for each row).
  template <class Shrink>
  __device__ __forceinline__ void scale(Pairs (&raw)[2], unsigned octet, Shrink shrink) {
    const Extremes of[] = {Extremes(raw[0]), Extremes(raw[1])};
    const bool overflows = rows_[0].overflows(of[0].largest) || rows_[1].overflows(of[1].largest);
    const auto may_have_tiny = [&] {
      return rows_[0].may_have_tiny(of[0]) || rows_[1].may_have_tiny(of[1]);
    };
    const bool few[] = {rows_[0].has_seen_few(), rows_[1].has_seen_few()};
    bool samples[] = {true, true};
    if (__any_sync(~0u, overflows || may_have_tiny() || few[0] || few[1])) {
      if (__any_sync(~0u, overflows)) {
        const float factors[] = {rows_[0].make_room(of[0].largest),
                                 rows_[1].make_room(of[1].largest)};
        shrink(factors);
      }
      if (__any_sync(~0u, may_have_tiny()))
        rows_[0].count_tiny(raw[0]), rows_[1].count_tiny(raw[1]);
      // Each row decides for itself, so that its bits do not depend on its neighbours.
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        samples[row] = !(few[row] && of[row].any_nonzero());
        if (!samples[row]) rows_[row].take_whole_census(raw[row], of[row], octet);
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (samples[row]) rows_[row].take_sample(raw[row], of[row], octet);
#pragma unroll
      for (float2& pair : raw[row]) pair.x *= rows_[row].scale(), pair.y *= rows_[row].scale();
    }
  }

  // Of the first row in even lanes, and of the second in odd ones.
  template <class Line>
  __device__ __forceinline__ Scale finish(DenseRow dense, bool counts_tiny, Span& span,
                                          Line line) const {
    const bool odd = threadIdx.x % 2;
    const RunningRow first = rows_[0], second = rows_[1];
    const RunningRow own = either(odd, second, first), other = either(odd, first, second);
    const Census census = census_of_four_lanes(own.census(), other.census());
    unsigned tiny = own.tiny_count() + __shfl_xor_sync(~0u, other.tiny_count(), 1);
    tiny += __shfl_xor_sync(~0u, tiny, 2);
    unsigned fractions =
        own.has_fraction() | __shfl_xor_sync(~0u, unsigned{other.has_fraction()}, 1);
    fractions |= __shfl_xor_sync(~0u, fractions, 2);
    // The census has only a sample's bits, but an integer has no more than its size allows.
    const float largest = __uint_as_float(own.largest());
    const Sighting seen{fractions != 0, largest > 0x1p21f ? 1u : largest > 0x1p10f ? 4u : 0u, 1};
    span = {census.first, census.end};
    return scale_of(census.end > 0 ? own.largest() : 0, counts_tiny ? tiny : 0, census,
                    kRunningSummation, dense, seen, line);
  }

 private:
  RunningRow rows_[2];
};

// split_to_fp16() in two stages, so that the high halves can be multiplied meanwhile.
__device__ __forceinline__ void high_halves(const Pairs (&scaled)[2], HalvesInRegisters& high) {
#pragma unroll
  for (int i = 0; i < 2 * kChunkOctets; ++i) {
    const float2 pair = scaled[i % 2][i / 2];
    reinterpret_cast<__half2&>(high[i / 4][i % 4]) = __floats2half2_rn(pair.x, pair.y);
  }
}

__device__ __forceinline__ void low_halves(const Pairs (&scaled)[2], const HalvesInRegisters& high,
                                           HalvesInRegisters& low) {
#pragma unroll
  for (int i = 0; i < 2 * kChunkOctets; ++i) {
    const float2 pair = scaled[i % 2][i / 2];
    const float2 kept = __half22float2(reinterpret_cast<const __half2&>(high[i / 4][i % 4]));
    reinterpret_cast<__half2&>(low[i / 4][i % 4]) =
        __floats2half2_rn((pair.x - kept.x) * kLowScale, (pair.y - kept.y) * kLowScale);
  }
}

}  // namespace sgemm::fp16x3
