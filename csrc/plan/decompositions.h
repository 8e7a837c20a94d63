// LU and QR as LAPACK builds them: a panel, and then an update of the columns after it. They work
// in place, and every size is at least 1 unless it says otherwise.
#pragma once

#include "plan/solvers.h"

namespace sgemm::linalg {

// matrix <- L and U, as getrf leaves them. It has at most most_lu_rows().
struct Lu {
  int64_t batch, rows, cols;
  Output matrix;
  Pivots pivots;
  int* info;  // zeros at first
};

void factor(const Lu& lu, const Steps& steps);

// x <- A^-1 x or A^-T x, where the system's triangle is all of A's LU. Its flags are not read.
void solve_lu(System system, Pivots pivots, bool is_transposed, const Steps& steps);

// The matrix has at most most_qr_rows(), and no more columns than rows. Of a wide one, the columns
// past the square are the `others`.
struct Qr {
  int64_t batch, rows, cols;
  Output matrix;
  Output r;     // cols x cols; it gets R, with its zeros
  Output taus;  // 1 x cols
  // With 0, the matrix is left as V, with its ones and zeros. Otherwise, it has this many columns,
  // from `cols` to `rows`, and they become those of Q.
  int64_t q_cols = 0;
  int64_t other_cols = 0;
  Output others{};           // rows x other_cols; they are multiplied by Q^T
  float* scratch = nullptr;  // aligned to 16 bytes

  int64_t scratch_floats() const;
};

void factor(const Qr& qr, const Steps& steps);

}  // namespace sgemm::linalg
