// What lets the rungs' loads take any size and any strides.
#pragma once

#include <cuda_runtime.h>

#include "core/problem.h"

namespace sgemm {

// A matrix from some entry onward. Zeros stand beyond its edges, so the arithmetic never has to
// know of them.
template <class Rows, class Cols>
struct Window {
  Input view;
  Rows rows;
  Cols cols;

  __device__ __forceinline__ float operator()(int row, int col) const {
    return row < rows && col < cols ? view(row, col) : 0.f;
  }
  __device__ __forceinline__ Window from(int row, int col) const {
    return {view.from(0, row, col), rows - row, cols - col};
  }
};

// Only K may be too long for an int.
__device__ __forceinline__ Window<int, int64_t> window_on_a(const Problem& p) {
  return {p.a, static_cast<int>(p.m), p.k};
}
__device__ __forceinline__ Window<int64_t, int> window_on_b(const Problem& p) {
  return {p.b, p.k, static_cast<int>(p.n)};
}

// In a tile of A, `across` is the row. In a tile of B, it is the column.
struct LoadPlace {
  int k, across;
};

// A thread's place, when the block loads kDepth x kAcross entries at once. Neighbouring threads
// follow the direction in which the operand is contiguous, so that every layout is coalesced.
template <int kDepth, int kAcross>
__device__ __forceinline__ LoadPlace load_place(bool is_contiguous_along_k) {
  const int thread = threadIdx.x % (kDepth * kAcross);
  return is_contiguous_along_k ? LoadPlace{thread % kDepth, thread / kDepth}
                               : LoadPlace{thread / kAcross, thread % kAcross};
}

}  // namespace sgemm
