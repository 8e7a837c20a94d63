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

inline Problem without_a(Problem p) {
  p.m = 0, p.a = p.b.transposed();
  return p;
}

// A has no slabs. Its scales are written with each tile.
inline Workspace lay_out_direct(const Problem& p, Slices slices, Arena arena,
                                std::optional<Arena> prepared_b) {
  const int64_t parts_of_a = (p.a.batch_stride ? p.batch : 1) * slices.count;
  Workspace w;
  lay_out_failures(p.batch * slices.count * ceil_div(p.m, kTile) * ceil_div(p.n, kTile), arena, w);
  w.a = lay_out_operand(parts_of_a, p.m, 0, arena);
  const Workspace rest = lay_out_workspace(without_a(p), slices, arena, prepared_b);
  w.b = rest.b, w.steps = rest.steps, w.bytes = rest.bytes;
  return w;
}

Pass launch_multiply_direct;

}  // namespace sgemm::fp16x3
