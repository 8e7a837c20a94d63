// The tile shapes of `large`.
#pragma once

#include "core/kernel.h"

namespace sgemm {

struct LargeShape {
  Tile tile;
  int rows, cols;  // entries for each thread
  int stages;
  int resident_blocks;

  constexpr size_t shared_bytes() const {
    const int pipeline = stages * tile.k * (tile.m + tile.n + 4);
    const int slab = 4 * tile.m / rows * (tile.n + 4);
    return sizeof(float) * (pipeline > slab ? pipeline : slab);
  }
};

inline constexpr LargeShape kLargeShapes[] = {
    {{128, 256, 16}, 16, 8, 3, 1},
    {{64, 128, 16}, 8, 8, 3, 3},
    {{64, 64, 16}, 8, 8, 3, 6},
    {{32, 32, 16}, 4, 4, 4, 8},
};

// Only an operand whose runs lie across K is copied by fours, and then only if the other one's
// layout has a kernel of its own.
inline NarrowAccess large_access(const Problem& p, const Variant&) {
  const bool a_across = !p.a.is_row_major(), b_across = p.b.is_row_major();
  const bool usual = (!a_across || p.a.has_aligned_runs(p.m, p.k)) &&
                     (!b_across || p.b.has_aligned_runs(p.k, p.n));
  return {!(usual && a_across), !(usual && b_across), !p.d.has_rows_of_fours(p.n)};
}

inline std::vector<Variant> large_variants() {
  std::vector<Variant> variants;
  for (const LargeShape& shape : kLargeShapes) {
    variants.push_back(
        {shape.tile, {"large", large_access}, shape.resident_blocks, shape.shared_bytes()});
  }
  return variants;
}

}  // namespace sgemm
