// Describes a batch of matrices to the unit that makes bulk copies (TMA), which can then fetch any
// box of them, with zeros beyond their edges. sm_90.
#pragma once

#include <algorithm>

#include "core/problem.h"

namespace sgemm {

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// A box is at most 256 each way, and its rows are whole runs of four floats.
struct Box {
  int rows, cols;
  // For rows of 32 floats: in shared memory, run i of row j then lies at i ^ j % 8.
  bool is_swizzled = false;
};

// Whether the matrices, or else their transposes, have aligned rows that do not overlap.
inline bool is_mappable(Input matrices, int64_t rows, int64_t cols) {
  constexpr int64_t kLongestSide = 1 << 30, kLongestStride = int64_t{1} << 37;
  if (!matrices.is_row_major()) matrices = matrices.transposed(), std::swap(rows, cols);
  return matrices.has_aligned_rows() && matrices.row_stride >= cols &&
         std::max(rows, cols) <= kLongestSide &&
         std::max(matrices.row_stride, matrices.batch_stride) < kLongestStride;
}

// `matrices` are mappable and row-major. With a batch stride of 0, the map has just one.
TensorMap tensor_map(Input matrices, int64_t batch, int64_t rows, int64_t cols, Box box);

// For any that are mappable. If they are not row-major, the map is that of their transposes.
inline TensorMap tensor_map_as_stored(Input matrices, int64_t batch, int64_t rows, int64_t cols,
                                      Box box, Box box_of_transposes) {
  return matrices.is_row_major()
             ? tensor_map(matrices, batch, rows, cols, box)
             : tensor_map(matrices.transposed(), batch, cols, rows, box_of_transposes);
}

}  // namespace sgemm
