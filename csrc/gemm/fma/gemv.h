// One to eight rows times a matrix that is read once.
#pragma once

#include "gemm/fma/staged_shape.h"

namespace sgemm {

// One row, and B's columns are contiguous: for a long K, and for a short one.
inline constexpr Tile kDownTwoColumns{1, 2, 2048}, kDownManyColumns{1, 32, 128};
// One row, and B's rows are contiguous. Narrow tiles fill the GPU without a split of K.
inline constexpr Tile kAlongShortRows{1, 16, 512}, kAlongRows{1, 32, 256},
    kAlongLongRows{1, 64, 128};
// Several rows, and both operands are contiguous and aligned along K, as in a linear layer.
inline constexpr Tile kSeveralRows{8, 4, 1024};
// Several rows in any layout.
inline constexpr StagedShape kStagedRowShapes[] = {
    {{8, 32, 64}, 128, 4, 6},
    {{8, 128, 128}, 512, 3, 1},
};

// The narrowest tile is for products with few blocks, so it may have more registers.
SGEMM_HOST_DEVICE constexpr int along_rows_resident(int cols) { return cols < 32 ? 3 : 4; }

inline bool is_aligned_along_k(const Problem& p) {
  return p.a.has_rows_of_fours(p.k) && p.b.transposed().has_rows_of_fours(p.k);
}

inline bool is_aligned_across_k(const Problem& p) { return p.b.has_rows_of_fours(p.n); }

template <bool (*kIsAligned)(const Problem&)>
NarrowAccess gemv_access(const Problem& p, const Variant&) {
  return {!kIsAligned(p), !kIsAligned(p), false};
}

inline std::vector<Variant> gemv_variants() {
  const CostFamily down{"gemv down", gemv_access<is_aligned_along_k>};
  const CostFamily along{"gemv along", gemv_access<is_aligned_across_k>};
  // A tile of one row reads B again for each row of A, so it takes only a few.
  constexpr int kMostRows = 16;
  const auto by_rows = [](const Problem& p) { return p.m <= kMostRows && p.b.is_row_major(); };
  const auto by_columns = [](const Problem& p) { return p.m <= kMostRows && !p.b.is_row_major(); };
  std::vector<Variant> variants = staged_variants(kStagedRowShapes);
  variants.insert(variants.end(),
                  {{kDownTwoColumns, down, 4, 0, by_columns},
                   {kDownManyColumns, down, 4, 0, by_columns},
                   {kAlongShortRows, along, along_rows_resident(kAlongShortRows.n), 0, by_rows},
                   {kAlongRows, along, along_rows_resident(kAlongRows.n), 0, by_rows},
                   {kAlongLongRows, along, along_rows_resident(kAlongLongRows.n), 0, by_rows},
                   {kSeveralRows, {"gemv several"}, 4, 0, is_aligned_along_k}});
  return variants;
}

}  // namespace sgemm
