// From a row's entries to the share by which its results shrink; see shrinkage.h.
#pragma once

#include <cuda_runtime.h>

#include "core/problem.h"
#include "kernels/tensor_core/shrinkage.h"

namespace sgemm {

constexpr float kMostShrinkage = 0x1p-22f;  // 4 u; the estimates below are shares of this

__device__ __forceinline__ void count_entry(Census& census, float x) {
  census.nonzero += x != 0;
  census.negative += x < 0;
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

// How a kernel sums. A chunk is the four instructions between two rounded additions.
struct Summation {
  int instruction_k;
  int counted_in_eight;  // entries that the census counts
  bool starts_inexact;   // the cross products are in the chunk before its first instruction
  float own_loss;        // if a term's own instruction truncates
  float later_loss;      // if a later one does
  float lean;            // the root of the extra loss where all terms have one sign
};

// How many instructions follow one in its chunk, on average over those from `first` to `last`.
__device__ __forceinline__ float mean_followers(unsigned first, unsigned last) {
  const auto before = [](unsigned i) { return i / 4 * 6 + i % 4 * (7 - i % 4) / 2; };
  const unsigned count = last - first + 1, missing = (3 - last % 4) * min(count, last % 4 + 1);
  return __fdividef(before(last + 1) - before(first) - missing, count);
}

// The chance that an instruction truncates, if a term shares it with so many of 22 bits.
__device__ __forceinline__ float chance_of_loss(float others) {
  const float rest = __saturatef(fmaf(others, -1 / 7.7f, 1));
  return fmaf(-rest * rest, rest, 1);
}

// A row of A and the same column of B must come to the same bits, in different threads. So every
// sum with a product in it is an explicit FMA, which leaves the compiler no choice.
__device__ __forceinline__ Shrinkage shrinkage_of(const Census& census, Summation sums, int64_t k) {
  if (census.end == 0) return {0};
  const unsigned eights = sums.instruction_k / 8, end = at_most(ceil_div(k, 8), census.end);
  const float followers = mean_followers(census.first / eights, (end - 1) / eights);
  const float span = at_most(k, int64_t{end - census.first} * 8);
  const float counted =
      fmaxf(at_most(k, int64_t{census.end - census.first} * sums.counted_in_eight), 2);
  const float nonzero = census.nonzero;
  const int fraction_bits = 24 - __ffs(census.bits | 1 << 23);
  // Of a term's neighbours, so without the term itself, which a sample holds only now and then. A
  // row of the identity must come to 0.
  const float itself = fraction_bits > 0 ? sums.counted_in_eight / 8.f : 1;
  const float density = __saturatef(__fdividef(nonzero - itself, counted - 1));

  // Entries of few bits make short products, which truncation spares.
  const float fullness = min(fraction_bits * fraction_bits, 121) * (1 / 121.f);
  const float later = chance_of_loss((fminf(span, sums.instruction_k) - 1) * density * fullness);
  const float own = !sums.starts_inexact ? later
                    : fraction_bits > 0  ? 1
                                         : chance_of_loss((fminf(span, 32) - 1) * density);
  const float loss = fmaf(followers * later, sums.later_loss, own * sums.own_loss);

  // The square of the mean sign, without the part that chance would give it.
  const float balance = static_cast<int>(census.nonzero - 2 * census.negative);
  const float lean = __fdividef(fmaf(balance, balance, -nonzero), counted * (counted - 1)) *
                     fmaf(followers, sums.lean / 2, sums.lean / 4);

  const bool halves_hold_it = fraction_bits < 22;
  const unsigned upper = __float_as_uint(halves_hold_it ? -loss : loss) + 0x8000 & 0xFFFF0000;
  return {upper | (halves_hold_it ? 0 : __float_as_uint(lean) >> 16)};
}

// From 0 to 1, and the same with the row and the column swapped. It is 0 if the halves hold both
// exactly, as they do integers, whose sums are then often exact too.
__device__ __forceinline__ float expected_loss(Shrinkage row, Shrinkage col) {
  const auto lean = [](Shrinkage x) { return __uint_as_float(x.word << 16); };
  const unsigned kept_sign = row.word | 0x7FFFFFFF;
  const float loss = fminf(fabsf(__uint_as_float(row.word)), __uint_as_float(col.word & kept_sign));
  return __saturatef(fmaf(lean(row), lean(col), loss));
}

}  // namespace sgemm
