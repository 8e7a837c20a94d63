// From a row's entries to the share by which its results shrink; see shrinkage.h.
#pragma once

#include <cuda_runtime.h>

#include "core/problem.h"
#include "kit/halves/shrinkage.h"

namespace sgemm {

__device__ __forceinline__ void count_entry(Census& census, float x) {
  const unsigned bits = __float_as_uint(x + 0.f);  // without -0
  census.nonzero += (bits | -bits) >> 31;          // a comparison compiles to slower code
  census.negative += bits >> 31;
}

// `bits` are those of some entries that lie in the eights from `first` to `end`, ORed together.
__device__ __forceinline__ void note_entries(Census& census, unsigned bits, unsigned first,
                                             unsigned end) {
  census.bits |= bits;
  if (bits << 1) census.first = min(census.first, first), census.end = max(census.end, end);
}

__device__ __forceinline__ Census merged(const Census& x, const Census& y) {
  return {x.nonzero + y.nonzero, x.negative + y.negative, x.bits | y.bits, min(x.first, y.first),
          max(x.end, y.end)};
}

// The whole warp calls it.
__device__ __forceinline__ Census from_other_lane(const Census& census, int lane_bits) {
  const auto fetch = [&](unsigned x) { return __shfl_xor_sync(~0u, x, lane_bits); };
  return {fetch(census.nonzero), fetch(census.negative), fetch(census.bits), fetch(census.first),
          fetch(census.end)};
}

// Four neighbouring lanes have each seen a part of two rows. Even lanes own one row, and odd ones
// the other. Returns the census of the lane's own.
__device__ __forceinline__ Census census_of_four_lanes(const Census& own, const Census& other) {
  const Census of_two = merged(own, from_other_lane(other, 1));
  return merged(of_two, from_other_lane(of_two, 2));
}

// How a kernel takes its census and orders its products, on any GPU.
struct Summation {
  int counted, among;   // the census counts the first so many entries of every so many
  bool starts_inexact;  // the cross products are in the chunk before its first step
};

// How many steps follow one in its chunk, summed over those from `first` to `last`.
SGEMM_HOST_DEVICE unsigned count_followers(unsigned first, unsigned last, const Adder& adder) {
  const unsigned most = adder.chunk_steps - 1;
  const auto before = [&](unsigned i) {
    return ((i & ~most) * most + (i & most) * (2 * most + 1 - (i & most))) / 2;
  };
  return before(last + 1) - before(first) -
         (~last & most) * at_most(last - first + 1, (last & most) + 1);
}

// What the host works out from K, so that a row without zeros, the usual kind, costs little.
struct DenseRow {
  Adder adder;
  unsigned k, counted;
  float followers;  // of a step, on average

  SGEMM_HOST_DEVICE DenseRow(int64_t length, Summation sums, Adder adder)
      : adder(adder), k(at_most(length, 1u << 30)) {
    const unsigned steps = (k + adder.step_k() - 1) / 4 >> adder.step_shift;
    counted = k / sums.among * sums.counted + at_most(k % sums.among, sums.counted);
    followers = 1.f * count_followers(0, steps - 1, adder) / steps;
  }
};

// The chance that a step truncates as a full one does, if a term shares it with so many of 22 bits.
__device__ __forceinline__ float chance_of_loss(float others, const Adder& adder) {
  const float rest = __saturatef(fmaf(others, -adder.crowding, 1));
  const float chance = fmaf(-rest * rest, rest, 1);
  return fmaf(adder.tail, fmaf(-adder.neighbours, chance, others), chance);
}

__device__ __forceinline__ int count_fraction_bits(unsigned bits) {
  return 24 - __ffs(bits | 1 << 23);
}

// Entries of few bits make short products, which truncation spares.
__device__ __forceinline__ float fullness_of(int fraction_bits) {
  return min(fraction_bits * fraction_bits, 121) * (1 / 121.f);
}

// In u, for so many truncations in a term's own step and in its followers. `sign` is the size of
// the entries' mean sign.
__device__ __forceinline__ float loss_of(float own, float later, float sign, const Adder& adder) {
  return fmaf(later, fmaf(sign * sign, sign * adder.one_sign_loss, adder.later_loss),
              own * adder.own_loss);
}

// What happens to a term of a row, on average.
struct Truncations {
  float own, later;  // how many of its own step and of its followers truncate
  float counted;     // entries from the row's first nonzero one to its last that the census saw
};

__device__ __forceinline__ Truncations truncations_of(const Census& census, Summation sums,
                                                      const DenseRow& dense) {
  const Adder& adder = dense.adder;
  const unsigned k = dense.k, spanned = census.end - census.first;
  const unsigned first = 2 * census.first >> adder.step_shift,
                 last = (min(2 * census.end, ceil_div(k, 4)) - 1) >> adder.step_shift;
  const float followers = __fdividef(count_followers(first, last, adder), last - first + 1);
  const float span = min(k, spanned * 8),
              counted = min(k, spanned * (8 * sums.counted / sums.among));

  // The density is that of a term's neighbours. So the term itself is left out, which a sample
  // holds only now and then; but where a lone term is exact, it must come to 0.
  const int fraction_bits = count_fraction_bits(census.bits);
  const float itself =
      sums.starts_inexact && fraction_bits > 0 ? 1.f * sums.counted / sums.among : 1;
  const float density = __saturatef(__fdividef(census.nonzero - itself, counted - 1));

  const float fullness = fullness_of(fraction_bits);
  const float chance =
      chance_of_loss((fminf(span, adder.step_k()) - 1) * density * fullness, adder);
  const float own = !sums.starts_inexact ? chance
                    : fraction_bits > 0  ? 1
                                         : chance_of_loss((fminf(span, 32) - 1) * density, adder);
  return {own, fminf(followers, adder.followers) * chance, counted};
}

// In u: the loss against an operand that is dense, and of one sign if this one is.
// A row of A and the same column of B must come to the same bits, in different threads. So every
// sum with a product in it is an explicit FMA, which leaves the compiler no choice.
__device__ __forceinline__ float estimate_loss(const Census& census, Summation sums,
                                               const DenseRow& dense) {
  constexpr unsigned kBeyondFloat16 = (1 << 13) - 1;
  Truncations count{1, dense.followers, static_cast<float>(dense.counted)};
  const bool is_usual =
      census.nonzero == dense.counted && census.bits & kBeyondFloat16 && dense.k >= 8;
  if (!is_usual) count = truncations_of(census, sums, dense);

  const float balance = static_cast<int>(census.nonzero - 2 * census.negative);
  const float sign = __saturatef(__fdividef(fabsf(balance), count.counted));
  return loss_of(count.own, count.later, sign, dense.adder);
}

// Adding s u of a result that is rounded already moves it by 0, 1 or 2 ulps, depending on where
// in its binade it lies. This gives the s for which that comes to `loss` u on average.
__device__ __forceinline__ float share_for_rounded(float loss) {
  constexpr float kMeanUlp = 1.4427f;  // in u: 1 / ln 2
  return loss < kMeanUlp ? fmaf(loss, 0.5f / kMeanUlp, 0.5f) : loss * (1.5f / kMeanUlp);
}

__device__ __forceinline__ Shrinkage shrinkage_of(const Census& census, float share) {
  return {census.bits % 4 ? share : -share};
}

// The lesser of the two shares, and so the same with the row and the column swapped. It is 0 if
// the halves hold both exactly, as they do integers, whose sums are then often exact too.
__device__ __forceinline__ float share_to_add(Shrinkage row, Shrinkage col) {
  // As integers these sort like the floats, and Hopper takes the min and the max in one step.
  const int of_row = __float_as_int(row.signed_share), of_col = __float_as_int(col.signed_share);
  return __int_as_float(max(min(of_row & INT32_MAX, of_col & (of_row | INT32_MAX)), 0));
}

}  // namespace sgemm
