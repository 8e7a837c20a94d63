// The solvers' own kernels. plan/solvers.h composes them, and products, into whole solvers.
#pragma once

#include "core/kernel.h"

namespace sgemm::linalg {

// The largest triangle that one launch solves or factors.
constexpr int kLeafOrder = 256;

// Whole leaves lie in shared memory.
constexpr size_t kMostSharedBytes = 162 << 10, kSharedBytesOfHalfLeaf = 54 << 10;

// x <- triangle^-1 x. What lies in the other triangle, or on a unit diagonal, has no effect.
struct System {
  int64_t batch, order, columns;
  Input triangle;  // order x order
  Output x;        // order x columns
  bool is_upper, has_unit_diagonal;
};

// The lower triangle <- its Cholesky factor. What lies above it has no effect, and is spoilt.
struct Factoring {
  int64_t batch, order;
  Output matrix;
  // For each matrix. If it is still 0, it becomes the number of the first pivot that is not
  // positive, counted from first_row + 1. The columns from that one on mean nothing.
  int* info;
  int64_t first_row = 0;
};

enum class Part { kAll, kLower, kAboveDiagonal };

// Writes that part of `to`: with zeros if `from` is null. The part that it reads is either the
// very same view, or apart from it.
struct Copy {
  int64_t batch, rows, cols;
  Input from;
  Output to;
  Part part;
  // Null, or a Factoring's. The lower triangle then also gets NaN, from each failed column on.
  const int* info = nullptr;
};

// Every size is at least 1, and orders are at most kLeafOrder.
void launch_substitution(const System& system, const Context& context);
void launch_cholesky(const Factoring& factoring, const Context& context);
void launch_copy(const Copy& copy, const Context& context);

}  // namespace sgemm::linalg
