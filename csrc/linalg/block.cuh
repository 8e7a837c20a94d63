// A square of 32 x 32 in shared memory, and what one warp can do with it. The caller orders these
// steps with barriers.
#pragma once

#include <cuda_runtime.h>

#include "core/problem.h"
#include "kit/copy/vector_access.cuh"
#include "kit/lanes.cuh"
#include "ptx/async_copy.cuh"

namespace sgemm::linalg {

constexpr int kSide = 32;
constexpr unsigned kAllLanes = ~0u;

struct alignas(16) Block {
  float at[kSide][kSide + 4];  // the padding spreads a column over the banks

  __device__ __forceinline__ void write_four(int row, int col, const float* from) {
    four_at(at[row][col]) = {from[0], from[1], from[2], from[3]};
  }
};

__device__ __forceinline__ int lane_index() { return threadIdx.x % kSide; }
__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / kSide); }

struct Root {
  float value, reciprocal;
};

// Of a positive number. sqrtf and division branch, which would hold up the work around them.
__device__ __forceinline__ Root root_of(float x) {
  const float guess = rsqrtf(x), rough = x * guess;
  const float root = fmaf(fmaf(-rough, rough, x), guess / 2, rough);
  const float reciprocal = fmaf(fmaf(-root, guess, 1), guess, guess);
  return x == INFINITY ? Root{INFINITY, 0} : Root{root, reciprocal};
}

// A stride may be negative.
template <class T>
__device__ __forceinline__ bool lies_by_rows(View<T> view) {
  const auto length = [](int64_t stride) { return stride < 0 ? -stride : stride; };
  return length(view.col_stride) <= length(view.row_stride);
}

// Calls visit(row, col, entry of the view) for each place of a block, with the lanes side by side
// in global memory.
template <class T, class Visit>
__device__ __forceinline__ void for_each_entry(View<T> view, Visit visit) {
  const int lane = lane_index();
  if (lies_by_rows(view)) {
    T* entry = view.data + lane * view.col_stride;
#pragma unroll 8
    for (int row = 0; row < kSide; ++row, entry += view.row_stride) visit(row, lane, entry);
  } else {
    T* entry = view.data + lane * view.row_stride;
#pragma unroll 8
    for (int col = 0; col < kSide; ++col, entry += view.col_stride) visit(lane, col, entry);
  }
}

// Starts copying, with zeros beyond the edges. Asynchronous copies of single floats would crowd
// out the reads of shared memory, so other layouts pass through registers.
template <class T>
__device__ __forceinline__ void load_async(Block& to, View<T> from, int rows, int cols) {
  const int lane = lane_index();
  if (from.has_aligned_rows()) {
    const int col = lane % 8 * 4, floats = max(min(cols - col, 4), 0);
#pragma unroll
    for (int first = 0; first < kSide; first += 4) {
      const int row = first + lane / 8;
      copy_async<4>(&to.at[row][col], &from(row, col), row < rows ? floats : 0);
    }
    return;
  }
  const bool by_rows = lies_by_rows(from);
  const View<T> lines = by_rows ? from : from.transposed();
  const int count = by_rows ? (lane < cols) * rows : (lane < rows) * cols;
  const float* entry = lines.data + lane * lines.col_stride;
  float values[kSide];
#pragma unroll
  for (int i = 0; i < kSide; ++i, entry += lines.row_stride) values[i] = i < count ? *entry : 0;
  if (by_rows) {
#pragma unroll
    for (int i = 0; i < kSide; ++i) to.at[i][lane] = values[i];
  } else {
#pragma unroll
    for (int i = 0; i < kSide; i += 4) to.write_four(lane, i, values + i);
  }
}

__device__ __forceinline__ void store(const Block& from, Output to, int rows, int cols) {
  for_each_entry(to, [&](int row, int col, float* entry) {
    if (row < rows && col < cols) *entry = from.at[row][col];
  });
}

// A sum of products of blocks, of which each lane holds 8 x 4 entries.
class BlockSum {
 public:
  // Adds a^T b. Each product is summed apart, which keeps the chains of roundings short.
  __device__ __forceinline__ void add_product(const Block& a, const Block& b) {
    float product[8][4] = {};
#pragma unroll 8
    for (int k = 0; k < kSide; ++k) {
      float of_a[8], of_b[4];
      read_runs<4>(of_a, &a.at[k][first_row()]);
      read_runs<4>(of_b, &b.at[k][first_col()]);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        product[i / 4][i % 4] = fmaf(of_a[i / 4], of_b[i % 4], product[i / 4][i % 4]);
      }
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) sums_[i / 4][i % 4] += product[i / 4][i % 4];
  }

  __device__ __forceinline__ void subtract_from(Block& c) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float four[4];
      read_runs<4>(four, &c.at[first_row() + i][first_col()]);
#pragma unroll
      for (int j = 0; j < 4; ++j) four[j] -= sums_[i][j];
      c.write_four(first_row() + i, first_col(), four);
    }
  }

 private:
  // Lanes that read the same 16 bytes are 1 or 2 apart, so that their reads merge.
  static __device__ __forceinline__ int first_row() {
    return (lane_index() / 16 * 2 + lane_index() % 2) * 8;
  }
  static __device__ __forceinline__ int first_col() { return lane_index() / 2 % 8 * 4; }

  float sums_[8][4] = {};
};

// values[i] -= factor * block.at[k][i], for each i > k. Once unrolled, k is a constant.
__device__ __forceinline__ void eliminate(float (&values)[kSide], float factor, const Block& block,
                                          int k) {
#pragma unroll
  for (int first = 0; first < kSide; first += 4) {
    if (first + 3 <= k) continue;
    float four[4];
    read_runs<4>(four, &block.at[k][first]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i > k) values[first + i] = fmaf(-factor, four[i], values[first + i]);
    }
  }
}

// x <- L^-1 x, where `columns` holds L transposed. Each lane solves one column.
__device__ __forceinline__ void substitute(Block& x, const Block& columns, bool has_unit_diagonal) {
  const int lane = lane_index();
  // Dividing would hold up every step. The scale keeps each reciprocal a normal number.
  const float divisor = has_unit_diagonal ? 1.f : columns.at[lane][lane];
  const float scale = fabsf(divisor) < 0x1p-64f ? 0x1p64f : fabsf(divisor) > 0x1p64f ? 0x1p-64f : 1;
  const float reciprocal = 1 / (divisor * scale);
  // The right-hand side joins last: where it dwarfs the other terms, it is then rounded once.
  float values[kSide] = {};
#pragma unroll
  for (int k = 0; k < kSide; ++k) {
    values[k] += x.at[k][lane];
    values[k] *= __shfl_sync(kAllLanes, scale, k);
    values[k] *= __shfl_sync(kAllLanes, reciprocal, k);
    eliminate(values, values[k], columns, k);
  }
#pragma unroll
  for (int k = 0; k < kSide; ++k) x.at[k][lane] = values[k];
}

}  // namespace sgemm::linalg
