// fp16x3's direct variant. Only B goes through the split pass: the multipliers read A where it
// lies, and split it in registers. That pays where A is the larger operand.
#pragma once

#include "gemm/fp16x3/fp16x3.h"

namespace sgemm::fp16x3 {

constexpr Tile kDirectTile{kTile, kTile, kStepK};
// So that RunningSplit's counts cannot overflow.
constexpr int64_t kLongestDirectK = (1 << 18) - kChunkK;

// A and B are not treated alike, so a square result, which may have to be symmetric, is left to the
// other variants. The rest is what bulk copies ask of A.
inline bool takes_directly(const Problem& p) {
  const bool along_k = p.a.is_row_major();
  const Input lines = along_k ? p.a : p.a.transposed();
  constexpr int64_t kLongestStride = int64_t{1} << 37;
  return p.m != p.n && p.k <= kLongestDirectK && lines.has_aligned_rows() &&
         lines.row_stride >= (along_k ? p.k : p.m) && lines.row_stride < kLongestStride &&
         lines.batch_stride < kLongestStride;
}

Pass launch_multiply_direct;

}  // namespace sgemm::fp16x3
