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

// Masked logits become -Inf, even if they were NaN, when `may_be_nan`.
template <Owns kOwns, bool kMayBeNan>
__device__ __forceinline__ void apply_masks(Scores& logits, const Problem& p, Place at) {
  constexpr bool kByQueries = kOwns == Owns::kQueries;
  const int first_row = (kByQueries ? at.query_tile : at.key_tile) * kTile + logits.first_row();
  const int first_col = (kByQueries ? at.key_tile : at.query_tile) * kTile + logits.first_col();
  const int last_row = (kByQueries ? p.queries : p.keys) - 1;
  const int cols = (kByQueries ? p.keys : p.queries) - first_col;

  const auto add = [&](auto mask) {
    auto matrix = mask.of(at.head / p.heads, at.head % p.heads);
    if (!kByQueries) matrix = matrix.transposed();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      auto* entry = matrix.from(0, min(first_row + 8 * row, last_row), first_col).data;
#pragma unroll
      for (int i = 0; i < kTile / 4; ++i) {
        const int col = i / 2 * 8 + i % 2;
        const float addend = col < cols ? addend_of(__ldg(entry)) : 0;
        float& logit = logits(row, col);
        logit = kMayBeNan && addend == -INFINITY ? addend : logit + addend;
        entry += (i % 2 ? 7 : 1) * matrix.col_stride;
      }
    }
  };
  if (p.bias.data) add(p.bias);
  if (p.allowed.data) add(p.allowed);

  if (!p.is_causal && cols + logits.first_col() >= kTile) return;
  int begin[2], end[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int diagonal = first_row + 8 * row - first_col;
    begin[row] = p.is_causal && !kByQueries ? diagonal : 0;
    end[row] = p.is_causal && kByQueries ? min(cols, diagonal + 1) : cols;
  }
  logits.for_each([&](float& logit, int row, int col) {
    if (col < begin[row] || col >= end[row]) logit = -INFINITY;
  });
}

}  // namespace sgemm::attention
