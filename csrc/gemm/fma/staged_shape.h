// The compile-time sizes of a staged product (staged_product.cuh). Plain C++.
#pragma once

#include <algorithm>
#include <vector>

#include "core/kernel.h"

namespace sgemm {

// The room for a matrix in shared memory, whichever way round it lies; see padded().
SGEMM_HOST_DEVICE constexpr int padded_floats(int rows, int cols) {
  return rows * cols + (rows > cols ? rows : cols);
}

// A smaller tile gains nothing from 16-byte copies. Narrow ones keep all threads busy and pass
// through L1, which matters when every block reads the same tile.
SGEMM_HOST_DEVICE constexpr bool gains_from_wide_copies(int entries, int threads) {
  return entries > 2 * threads;
}

inline NarrowAccess staged_access(const Problem& p, const Variant& variant) {
  const auto [m, n, k, matrices] = variant.tile;
  const auto is_small = [threads = variant.threads](int entries) {
    return !gains_from_wide_copies(entries, threads);
  };
  return {is_small(matrices * m * k) || !p.a.has_aligned_runs(p.m, p.k),
          is_small(matrices * k * n) || !p.b.has_aligned_runs(p.k, p.n),
          !p.d.has_aligned_runs(p.m, p.n)};
}

struct StagedShape {
  Tile tile;
  int threads;  // each sums 4x4 blocks of results; if they outnumber the blocks, they share K
  int stages;   // steps of tile.k that shared memory holds at most
  int resident_blocks;     // sets the register limit
  bool may_stream = true;  // see streaming.h; a cache policy adds to the latency of a step

  // A short K needs fewer stages, and leaves room for more blocks.
  constexpr size_t shared_bytes(int64_t k) const {
    const int stage = padded_floats(tile.m, tile.k) + padded_floats(tile.k, tile.n);
    const int operands = at_most(ceil_div(k, tile.k), stages) * tile.matrices * stage;
    const int sums =
        std::max(threads * 16 / (tile.m * tile.n), tile.matrices) * padded_floats(tile.m, tile.n);
    return sizeof(float) * std::max(operands, sums);
  }
};

template <size_t kCount>
std::vector<Variant> staged_variants(const StagedShape (&shapes)[kCount]) {
  std::vector<Variant> variants;
  for (const StagedShape& shape : shapes) {
    variants.push_back({shape.tile,
                        {"staged", staged_access},
                        shape.resident_blocks,
                        shape.shared_bytes(shape.stages * shape.tile.k),
                        nullptr,
                        shape.threads});
  }
  return variants;
}

}  // namespace sgemm
