// Like a bulk copy, a box lands at once.
#pragma once

#include "ptx/barrier.cuh"
#include "runtime/tensor_map.h"

namespace sgemm {

// What the emulator keeps in a TensorMap.
struct MappedMatrices {
  Input matrices;
  int64_t batch, rows, cols;
  int box_rows;
};

inline void copy_box(void* to, const void* map, int matrix, int row, int col, Barrier& done) {
  const auto& [matrices, batch, rows, cols, box_rows] = *static_cast<const MappedMatrices*>(map);
  if (reinterpret_cast<uintptr_t>(to) % 1024) emulator::fault("a box is misaligned");
  for (int i = 0; i < box_rows; ++i) {
    for (int j = 0; j < kBoxCols; ++j) {
      const bool inside = matrix < batch && row + i < rows && col + j < cols;
      static_cast<float*>(to)[i * kBoxCols + (j ^ i % 8 * 4)] =
          inside ? matrices.from(matrix, row, col)(i, j) : 0;
    }
  }
  done.account_for(-box_rows * kBoxCols * static_cast<int>(sizeof(float)));
}

}  // namespace sgemm
