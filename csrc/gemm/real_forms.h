// The passes that make plain real products of complex ones, and of distances. No size is 0.
#pragma once

#include "core/kernel.h"

namespace sgemm {

// Each complex entry x + iy, with a 2 x 2 real block [p q; r s] in a contiguous batch of matrices
// that are twice as high and wide. With the signs c and t, a launch makes either of the other:
//   the block  [x, c y; -t c y, t x];
//   the entry  p + t s + i c (q - t r).
struct ComplexBlocks {
  int64_t batch, rows, cols;
  Output entries;  // of their real parts, which are 8-byte aligned
  float* blocks;
  float c, t;
  bool makes_blocks;
};

void launch_complex_blocks(const ComplexBlocks& blocks, const Context& context);

// |x - y|^2 is the dot product of (-2 x, |x|^2, 1) and (y, 1, |y|^2). This writes one side's points
// in that form, into contiguous rows that zeros pad to whole runs of four.
struct Lift {
  int64_t batch, rows, cols;
  Input points;
  float* lifted;
  bool is_left;

  static SGEMM_HOST_DEVICE int64_t width(int64_t cols) { return round_up(cols + 2, 4); }
};

void launch_lift(const Lift& lift, const Context& context);

}  // namespace sgemm
