// What every kernel computes: D = activation(alpha A B + beta C), for a batch of strided matrices.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SGEMM_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define SGEMM_HOST_DEVICE inline
#endif

namespace sgemm {

template <class T, class U>
SGEMM_HOST_DEVICE constexpr auto ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
SGEMM_HOST_DEVICE constexpr auto round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The smaller of a size and a cap, in the cap's type.
template <class Cap>
SGEMM_HOST_DEVICE constexpr Cap at_most(int64_t size, Cap cap) {
  return size < static_cast<int64_t>(cap) ? static_cast<Cap>(size) : cap;
}

// Strides count elements and may be zero. Transposes, biases and broadcasts are only strides.
template <class T>
struct View {
  T* data;
  int64_t row_stride, col_stride, batch_stride;

  SGEMM_HOST_DEVICE T& operator()(int64_t row, int64_t col) const {
    return data[row * row_stride + col * col_stride];
  }
  SGEMM_HOST_DEVICE View from(int64_t matrix, int64_t row, int64_t col) const {
    return {data + matrix * batch_stride + row * row_stride + col * col_stride, row_stride,
            col_stride, batch_stride};
  }
  SGEMM_HOST_DEVICE View transposed() const { return {data, col_stride, row_stride, batch_stride}; }

  // Neighbours in a row are at least as close in memory as neighbours in a column.
  SGEMM_HOST_DEVICE bool is_row_major() const {
    return col_stride == 1 || (row_stride != 1 && col_stride <= row_stride);
  }
  // Every row is contiguous and starts on a 16-byte boundary.
  SGEMM_HOST_DEVICE bool has_aligned_rows() const {
    return col_stride == 1 && (row_stride | batch_stride) % 4 == 0 &&
           reinterpret_cast<uintptr_t>(data) % 16 == 0;
  }
  // Its rows, of this length, are made of whole aligned runs of four.
  SGEMM_HOST_DEVICE bool has_rows_of_fours(int64_t cols) const {
    return has_aligned_rows() && cols % 4 == 0;
  }
  // Along its rows or its columns, whichever way it lies, it is made of whole aligned runs of four.
  SGEMM_HOST_DEVICE bool has_aligned_runs(int64_t rows, int64_t cols) const {
    return is_row_major() ? has_rows_of_fours(cols) : transposed().has_rows_of_fours(rows);
  }
};

using Input = View<const float>;
using Output = View<float>;

// GELU is the tanh approximation, as in torch's own fused product on CUDA. kRoot is the square
// root of ReLU, which makes distances of their squares.
enum class Activation { kNone, kRelu, kGelu, kRoot };

// Of a square matrix. Each includes the diagonal.
enum class Triangle { kBoth, kLower, kUpper };

// The contract between execute() and a kernel:
// - batch, m, n and k are at least 1; m, n and the number of tiles fit an int, while k may not;
// - C is not read when beta is 0, and is then null with zero strides;
// - D overlaps neither itself, A nor B, but may be the very same view as C;
// - a teaching kernel is never asked for an activation;
// - the kernel writes every entry of D, and reads nothing outside the views.
struct Problem {
  int64_t batch, m, n, k;
  float alpha, beta;
  Input a;   // m x k
  Input b;   // k x n
  Input c;   // m x n
  Output d;  // m x n
  Activation activation = Activation::kNone;
  // A hint for when it is_gram(): the caller does not care whether the rest of D is
  // computed or left as it is.
  Triangle needed = Triangle::kBoth;
  // A hint: an error that is tiny beside the row's and the column's largest entries will do,
  // however small the result.
  bool is_normwise = false;

  // Whether B is A's own transposed view.
  SGEMM_HOST_DEVICE bool is_gram() const {
    return a.data && a.data == b.data && m == n && a.row_stride == b.col_stride &&
           a.col_stride == b.row_stride && a.batch_stride == b.batch_stride;
  }

  // What lies from this matrix, entry of the result and k onward.
  SGEMM_HOST_DEVICE Problem from(int64_t matrix, int64_t row, int64_t col,
                                 int64_t first_k = 0) const {
    Problem p = *this;
    p.batch -= matrix, p.m -= row, p.n -= col, p.k -= first_k;
    p.a = a.from(matrix, row, first_k), p.b = b.from(matrix, first_k, col);
    p.c = c.from(matrix, row, col), p.d = d.from(matrix, row, col);
    return p;
  }

  // The same work, written as D' = alpha B' A' + beta C'.
  SGEMM_HOST_DEVICE Problem transposed() const {
    Problem p = *this;
    p.m = n, p.n = m;
    p.a = b.transposed(), p.b = a.transposed(), p.c = c.transposed(), p.d = d.transposed();
    if (needed != Triangle::kBoth) {
      p.needed = needed == Triangle::kLower ? Triangle::kUpper : Triangle::kLower;
    }
    return p;
  }
};

// Whether D, and C if it is read, are made of whole aligned runs of four.
SGEMM_HOST_DEVICE bool takes_vector_stores(const Problem& p) {
  return p.d.has_rows_of_fours(p.n) && (p.beta == 0 || p.c.has_aligned_rows());
}

}  // namespace sgemm
