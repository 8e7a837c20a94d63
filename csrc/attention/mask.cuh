// Masks: the user's, the causal one, and the padding beyond the last token.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

#include "attention/scores.cuh"

namespace sgemm::attention {

// What a mask's entry adds to a logit.
__device__ __forceinline__ float addend_of(float bias) { return bias; }
__device__ __forceinline__ float addend_of(uint8_t allowed) { return allowed ? 0 : -INFINITY; }

// Only passing tokens count as padding: rows beyond the end are never stored.
template <Owns kOwns>
__device__ __forceinline__ Coverage coverage_of(const Problem& p, const Workspace& w, Place at) {
  if (p.is_causal && at.key_tile > at.query_tile) return Coverage::kHidden;
  Coverage coverage = Coverage::kClear;
  if (w.coverage.data) {
    coverage = w.coverage.of(at.head / p.heads, at.head % p.heads)(at.query_tile, at.key_tile);
  }
  const bool is_ragged = kOwns == Owns::kQueries ? p.keys - at.key_tile * kTile < kTile
                                                 : p.queries - at.query_tile * kTile < kTile;
  const bool is_cut = is_ragged || (p.is_causal && at.key_tile == at.query_tile);
  return coverage == Coverage::kClear && is_cut ? Coverage::kMixed : coverage;
}

// Adds a mask's entries from the tile's corner on. With kMayBeNan, a masked logit becomes -Inf even
// if it was NaN.
template <Owns kOwns, bool kMayBeNan, class T>
__device__ __forceinline__ void add_mask(Scores& logits, View<const T> mask, int rows, int cols) {
  const auto add = [&](int row, int col, float addend) {
    float& logit = logits(row, col);
    logit = kMayBeNan && addend == -INFINITY ? addend : logit + addend;
  };
  struct alignas(2 * sizeof(T)) Pair {
    T at[2];
  };
  const bool is_usual = rows >= kTile && cols >= kTile && mask.col_stride == 1 &&
                        mask.row_stride % 2 == 0 &&
                        reinterpret_cast<uintptr_t>(mask.data) % sizeof(Pair) == 0;
  if (kOwns == Owns::kKeys) mask = mask.transposed();
  if (is_usual) {
    const T* first = &mask(logits.first_row(), logits.first_col());
    logits.for_each([&](float, int row, int col) {
      if (kOwns == Owns::kKeys) return add(row, col, addend_of(first[col * mask.col_stride + 8 * row]));
      if (col % 2) return;
      const Pair pair = reinterpret_cast<const Pair&>(first[8 * row * mask.row_stride + col]);
      add(row, col, addend_of(pair.at[0])), add(row, col + 1, addend_of(pair.at[1]));
    });
    return;
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const T* entry = mask.from(0, min(logits.first_row() + 8 * row, rows - 1), logits.first_col()).data;
#pragma unroll
    for (int i = 0; i < kTile / 4; ++i) {
      const int col = i / 2 * 8 + i % 2;
      add(row, col, col < cols - logits.first_col() ? addend_of(*entry) : 0);
      entry += (i % 2 ? 7 : 1) * mask.col_stride;
    }
  }
}

template <Owns kOwns, bool kMayBeNan>
__device__ __forceinline__ void apply_masks(Scores& logits, const Problem& p, Place at) {
  constexpr bool kByQueries = kOwns == Owns::kQueries;
  const int query = at.query_tile * kTile, key = at.key_tile * kTile;
  const int rows = kByQueries ? p.queries - query : p.keys - key;
  const int cols = kByQueries ? p.keys - key : p.queries - query;
  const auto add = [&](const auto& mask) {
    if (!mask.data) return;
    add_mask<kOwns, kMayBeNan>(
        logits, mask.of(at.head / p.heads, at.head % p.heads).from(0, query, key), rows, cols);
  };
  add(p.bias), add(p.allowed);

  if (!p.is_causal && cols >= kTile) return;
  const int own_cols = cols - logits.first_col();
  int begin[2], end[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int diagonal = (kByQueries ? query - key : key - query) + logits.first_row() + 8 * row -
                         logits.first_col();
    begin[row] = p.is_causal && !kByQueries ? diagonal : 0;
    end[row] = p.is_causal && kByQueries ? min(own_cols, diagonal + 1) : own_cols;
  }
  logits.for_each([&](float& logit, int row, int col) {
    if (col < begin[row] || col >= end[row]) logit = -INFINITY;
  });
}

}  // namespace sgemm::attention
