// A square of 32 x 32 in shared memory, and what one warp can do with it. The caller orders these
// steps with barriers.
#pragma once

#include <cuda_runtime.h>

#include "core/problem.h"
#include "ptx/async_copy.cuh"

namespace sgemm::linalg {

constexpr int kSide = 32;
constexpr unsigned kAllLanes = ~0u;

struct alignas(16) Block {
  float at[kSide][kSide + 4];  // the padding spreads a column over the banks

  __device__ __forceinline__ void read_four(int row, int col, float* to) const {
    const float4 four = *reinterpret_cast<const float4*>(&at[row][col]);
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
  }
};

__device__ __forceinline__ int lane_index() { return threadIdx.x % kSide; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kSide; }

// Calls visit(row, col, entry of the view) for each place of a block, with the lanes side by side
// in global memory. A stride may be negative.
template <class T, class Visit>
__device__ __forceinline__ void for_each_entry(View<T> view, Visit visit) {
  const auto length = [](int64_t stride) { return stride < 0 ? -stride : stride; };
  const int lane = lane_index();
  if (length(view.col_stride) <= length(view.row_stride)) {
    T* entry = view.data + lane * view.col_stride;
#pragma unroll 8
    for (int row = 0; row < kSide; ++row, entry += view.row_stride) visit(row, lane, entry);
  } else {
    T* entry = view.data + lane * view.row_stride;
#pragma unroll 8
    for (int col = 0; col < kSide; ++col, entry += view.col_stride) visit(lane, col, entry);
  }
}

// Starts copying, with zeros beyond the edges.
template <class T>
__device__ __forceinline__ void load_async(Block& to, View<T> from, int rows, int cols) {
  for_each_entry(from, [&](int row, int col, const float* entry) {
    copy_async<1>(&to.at[row][col], entry, row < rows && col < cols);
  });
}

__device__ __forceinline__ void store(const Block& from, Output to, int rows, int cols) {
  for_each_entry(to, [&](int row, int col, float* entry) {
    if (row < rows && col < cols) *entry = from.at[row][col];
  });
}

// c -= a^T b.
__device__ __forceinline__ void subtract_product(Block& c, const Block& a, const Block& b) {
  const int first_row = lane_index() / 8 * 8, first_col = lane_index() % 8 * 4;
  float sums[8][4] = {};
#pragma unroll 8
  for (int k = 0; k < kSide; ++k) {
    float of_a[8], of_b[4];
    a.read_four(k, first_row, of_a);
    a.read_four(k, first_row + 4, of_a + 4);
    b.read_four(k, first_col, of_b);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i][j] = fmaf(of_a[i], of_b[j], sums[i][j]);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float4& four = *reinterpret_cast<float4*>(&c.at[first_row + i][first_col]);
    four = {four.x - sums[i][0], four.y - sums[i][1], four.z - sums[i][2], four.w - sums[i][3]};
  }
}

// values[i] -= factor * block.at[k][i], for each i > k. Once unrolled, k is a constant.
__device__ __forceinline__ void eliminate(float (&values)[kSide], float factor, const Block& block,
                                          int k) {
#pragma unroll
  for (int first = 0; first < kSide; first += 4) {
    if (first + 3 <= k) continue;
    float four[4];
    block.read_four(k, first, four);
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
  float values[kSide];
#pragma unroll
  for (int k = 0; k < kSide; ++k) values[k] = x.at[k][lane];
#pragma unroll
  for (int k = 0; k < kSide; ++k) {
    values[k] *= __shfl_sync(kAllLanes, scale, k);
    values[k] *= __shfl_sync(kAllLanes, reciprocal, k);
    eliminate(values, values[k], columns, k);
  }
#pragma unroll
  for (int k = 0; k < kSide; ++k) x.at[k][lane] = values[k];
}

}  // namespace sgemm::linalg
