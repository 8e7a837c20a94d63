// The last step of every kernel: alpha, beta and the addend, and the ragged edge of D.
#pragma once

#include <cuda_runtime.h>

#include "core/problem.h"

namespace sgemm {

// Every path rounds alike, so a result's bits do not depend on which one stores it.
__device__ __forceinline__ float blend(const Problem& p, float product, float addend) {
  return fmaf(p.beta, addend, p.alpha * product);
}

// Writes one entry, if it lies inside D.
__device__ __forceinline__ void store_result(const Problem& p, int64_t row, int64_t col,
                                             float product) {
  if (row >= p.m || col >= p.n) return;
  p.d(row, col) = blend(p, product, p.beta == 0 ? 0.f : p.c(row, col));
}

}  // namespace sgemm
