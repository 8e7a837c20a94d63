// Describes a batch of matrices to the unit that makes bulk copies (TMA), which can then fetch any
// box of them, with zeros beyond their edges. sm_90.
#pragma once

#include "core/problem.h"

namespace sgemm {

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// A line of a box is 128 bytes. In shared memory, its runs of four floats change places: run i of
// line j lies at i ^ j % 8.
constexpr int kBoxCols = 32;

// `matrices` has aligned rows that do not overlap. A box has `box_rows` lines.
TensorMap tensor_map(Input matrices, int64_t batch, int64_t rows, int64_t cols, int box_rows);

}  // namespace sgemm
