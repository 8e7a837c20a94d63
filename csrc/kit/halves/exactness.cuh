// Two halves hold 22 or 23 bits, and float32 has 24. That matters where float32 is exact:
//   a selection  is a row of A or column of B whose one nonzero entry is a power of two.
//                Its results are read from the other operand;
//   integers     are exact while |A||B| is at most 2^24. Results that the halves may have missed
//                go to the repair.
// A line's Shrinkage also says which it is, in bits that are too low to change its share.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

#include "core/problem.h"
#include "kit/halves/shrinkage.h"

namespace sgemm {

// A line that may be all integers has at most 11, 22 or 24 significant bits.
enum Width : unsigned { kNoIntegers, kNarrow, kMiddle, kWide };

__device__ __forceinline__ bool is_fractional(float x) { return x != rintf(x); }

// `bits` are those of a line's entries, ORed together.
__device__ __forceinline__ Width width_of(unsigned bits) {
  return bits % 4 ? kWide : bits % (1 << 13) ? kMiddle : kNarrow;
}

__device__ __forceinline__ Shrinkage with_width(Shrinkage x, Width width) {
  return {__uint_as_float(__float_as_uint(x.signed_share) & ~3u | width)};
}

// Whether any result of the line may need what follows. It is one bit, so lines can be ORed first.
__device__ __forceinline__ bool needs_care(unsigned shrinkage_bits) {
  return shrinkage_bits & kMiddle;
}
__device__ __forceinline__ unsigned bits_of(Shrinkage x) { return __float_as_uint(x.signed_share); }
__device__ __forceinline__ Width width_of(Shrinkage x) { return Width(bits_of(x) % 4); }

// A selection has no share, and holds its k in that place. Read as a share, it is under 2^-63.
constexpr unsigned kMostSelected = (1 << 27) - 2;

__device__ __forceinline__ Shrinkage selecting(unsigned k) {
  return {-__uint_as_float((k + 1) << 2 | kWide)};
}

// Negative unless the line is a selection.
__device__ __forceinline__ int selected_by(Shrinkage x) {
  const unsigned k = (bits_of(x) << 1 >> 3) - 1;
  return k <= kMostSelected ? static_cast<int>(k) : -1;
}

// What a kernel has seen of a line, beside its Census. The largest of some entries shows best
// whether they have fractions, as zeros have none.
struct Sighting {
  bool has_fraction;
  unsigned doubtful_bits;  // that count toward its width, though the census lacks them
  unsigned eights;         // of k: how finely the census says where the line begins
  bool is_huge = false;    // from 2^23 on there are no fractions to find
};

// A line of A or B, as the first row of a view. One in the padding has no length.
struct LineView {
  Input from;
  int64_t length;
};

__device__ __forceinline__ LineView row_of(const Problem& p, int row) {
  return {p.a.from(0, row, 0), row < p.m ? p.k : 0};
}

// Most lines have shown a fraction, or are narrow. For the others it reads the first entries again:
// line() gives it.
template <class Line>
__device__ __forceinline__ Shrinkage classified(Shrinkage x, const Census& census, Sighting seen,
                                                Line line) {
  Width width = seen.has_fraction || census.end == 0 ? kNoIntegers
                                                     : width_of(census.bits | seen.doubtful_bits);
  const bool may_select =
      census.bits << 9 == 0 && census.end > 0 && census.end - census.first <= seen.eights;
  if (__builtin_expect(may_select || (width > kNarrow && !seen.is_huge), false)) {
    const LineView all = line();
    const int64_t first = int64_t{8} * census.first;
    const int count = at_most(max(all.length - first, int64_t{0}), 8 * seen.eights);
    int nonzero = 0, last = 0;
#pragma unroll 2
    for (int i = 0; i < count; ++i) {
      const float entry = all.from(0, first + i);
      if (entry != 0) ++nonzero, last = i;
      if (is_fractional(entry)) width = kNoIntegers;
    }
    if (may_select && nonzero == 1 && first + last <= kMostSelected) return selecting(first + last);
  }
  return with_width(x, width);
}

constexpr float kMostExact = 0x1p24f + 0x1p15f;  // with room for the result's error

// Whether a product of integers may be exact in float32, but not from the halves. Narrow lines have
// no low halves, and against one of them a middle line is exact until the high halves add up to
// 2^24.
__device__ __forceinline__ bool may_have_missed_integer(float product, Shrinkage row,
                                                        Shrinkage col) {
  const unsigned widths = width_of(row) * width_of(col);
  const float size = fabsf(product);
  return size <= kMostExact &&
         (widths > kMiddle || (widths == kMiddle && size >= 0x1p24f - 0x1p15f));
}

// The k that the row or the column selects; negative if neither does. The result is then that one
// term, unless the other line holds Inf or NaN.
__device__ __forceinline__ int selected_by(Shrinkage row, Shrinkage col) {
  return max(selected_by(row), selected_by(col));
}

__device__ __forceinline__ float one_term(const Problem& p, int row, int col, int k) {
  return fmaf(p.a(row, k), p.b(k, col), 0);
}

// It reads some term in any case, since behind a branch each load would wait for the one before it.
__device__ __forceinline__ float one_term_if(bool is_wanted, const Problem& p, int row, int col,
                                             int k) {
  return one_term(p, is_wanted * row, is_wanted * col, is_wanted * k);
}

// Gives a thread's finite results their one term, in those of its two rows that select. They lie as
// tensor cores leave them: each four has two of the first row, and then two of the row 8 below.
// `p` starts at the thread's first result, and col_of(i) is its i-th column.
template <int kFours, class ColOf>
__device__ __forceinline__ void read_selected_rows(float (&fours)[kFours][4], const Problem& p,
                                                   const Shrinkage (&rows)[2], ColOf col_of) {
  const int cols = at_most(p.n, col_of(2 * kFours));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int k = selected_by(rows[half]);
    if (k < 0) continue;
    // All loads come first, or each would wait for the one before it.
    const float factor = p.a(8 * half, k);
    const float* from = &p.b(k, 0);
    float entries[2 * kFours];
#pragma unroll
    for (int i = 0; i < 2 * kFours; ++i) {
      entries[i] = col_of(i) < cols ? *from : 0;
      from += (col_of(i + 1) - col_of(i)) * p.b.col_stride;
    }
#pragma unroll
    for (int i = 0; i < 2 * kFours; ++i) {
      float& x = fours[i / 2][2 * half + i % 2];
      if (fabsf(x) < INFINITY) x = fmaf(factor, entries[i], 0);
    }
  }
}

}  // namespace sgemm
