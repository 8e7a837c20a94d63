// Masks: the user's, the causal one, and the padding beyond the last token.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

#include "attention/scores.cuh"

namespace sgemm::attention {

// What a mask's entry adds to a logit.
__device__ __forceinline__ float addend_of(float bias) { return bias; }
__device__ __forceinline__ float addend_of(uint8_t allowed) { return allowed ? 0 : -INFINITY; }

// Of the user's mask, in the workspace.
__device__ __forceinline__ const Coverage* surveyed(const Workspace& w, TilePair at) {
  return &w.coverage.of(at.batch, at.head)(at.query_tile, at.key_tile);
}

// Under a causal mask, a tile's query i sees its keys 0 to i + this.
__device__ __forceinline__ int diagonal_of(const Sequence& sequence, TilePair at) {
  return (at.query_tile - at.key_tile) * kTile + sequence.shift;
}

// The passing tokens from this tile on. Only they count as padding: rows beyond the end are never
// stored.
template <Owns kOwns>
__device__ __forceinline__ int columns_of(const Sequence& sequence, TilePair at) {
  return kOwns == Owns::kQueries ? sequence.keys.tokens - at.key_tile * kTile
                                 : sequence.queries.tokens - at.query_tile * kTile;
}

template <Owns kOwns>
__device__ __forceinline__ Coverage coverage_of(const Problem& p, const Workspace& w,
                                                const Sequence& sequence, TilePair at) {
  const int diagonal = p.is_causal ? diagonal_of(sequence, at) : kTile;
  if (diagonal <= -kTile) return Coverage::kHidden;
  const Coverage coverage = w.coverage.data ? *surveyed(w, at) : Coverage::kClear;
  const bool is_cut = columns_of<kOwns>(sequence, at) < kTile || diagonal < kTile - 1;
  return coverage == Coverage::kClear && is_cut ? Coverage::kMixed : coverage;
}

// Calls use(row, col, addend) for a thread's part of a tile of the user's mask, with zeros beyond
// its last column.
template <Owns kOwns, class T, class Use>
__device__ __forceinline__ void read_mask(Heads<const T> mask, const Problem& p, TilePair at,
                                          Use use) {
  const int query = at.query_tile * kTile, key = at.key_tile * kTile;
  View<const T> tile = mask.of(at.batch, at.head).from(0, query, key);
  int rows = p.queries - query, cols = p.keys - key;
  if (kOwns == Owns::kKeys) tile = tile.transposed(), rows = p.keys - key, cols = p.queries - query;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const T* entry = &tile(min(Scores::first_row() + 8 * row, rows - 1), Scores::first_col());
#pragma unroll
    for (int i = 0; i < kTile / 4; ++i) {
      const int col = Scores::nth_col(i);
      use(row, col, col < cols - Scores::first_col() ? addend_of(*entry) : 0);
      entry += (i % 2 ? 7 : 1) * tile.col_stride;
    }
  }
}

// For a tile of kMixed coverage. With kMayBeNan, a masked logit becomes -Inf even if it was NaN.
template <Owns kOwns, bool kMayBeNan>
__device__ __forceinline__ void apply_masks(Scores& logits, const Problem& p, const Workspace& w,
                                            const Sequence& sequence, TilePair at) {
  const auto add = [&](int row, int col, float addend) {
    logits(row, col) = kMayBeNan && addend == -INFINITY ? addend : logits(row, col) + addend;
  };
  if (const MaskTile* copies = w.mask_tiles[static_cast<int>(kOwns)]) {
    const MaskTile& tile = copies[surveyed(w, at) - w.coverage.data];
#pragma unroll
    for (int i = 0; i < kTile / 8; ++i) {
      const MaskTile::Four four = tile.fours[i][threadIdx.x % 128];
#pragma unroll
      for (int j = 0; j < 4; ++j) add(j / 2, 8 * i + j % 2, four.at[j]);
    }
  } else if (p.bias.data) {
    read_mask<kOwns>(p.bias, p, at, add);
  } else if (p.allowed.data) {
    read_mask<kOwns>(p.allowed, p, at, add);
  }

  constexpr bool kByQueries = kOwns == Owns::kQueries;
  const int cols = columns_of<kOwns>(sequence, at);
  if (!p.is_causal && cols >= kTile) return;
  const int own_cols = cols - logits.first_col();
  int begin[2], end[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int diagonal = (kByQueries ? 1 : -1) * diagonal_of(sequence, at) + logits.first_row() +
                         8 * row - logits.first_col();
    begin[row] = p.is_causal && !kByQueries ? diagonal : 0;
    end[row] = p.is_causal && kByQueries ? min(own_cols, diagonal + 1) : own_cols;
  }
  logits.for_each([&](float& logit, int row, int col) {
    if (col < begin[row] || col >= end[row]) logit = -INFINITY;
  });
}

}  // namespace sgemm::attention
