// Moving four floats with one 16-byte instruction.
#pragma once

#include <cuda_runtime.h>

#include "core/problem.h"

namespace sgemm {

// `first` must be 16-byte aligned.
__device__ __forceinline__ float4& four_at(float& first) {
  return reinterpret_cast<float4&>(first);
}
__device__ __forceinline__ const float4& four_at(const float& first) {
  return reinterpret_cast<const float4&>(first);
}

// Fills `values` with runs of four that start kSpacing apart, from an aligned address.
template <int kSpacing, int kCount>
__device__ __forceinline__ void read_runs(float (&values)[kCount], const float* from) {
  static_assert(kCount % 4 == 0 && kSpacing % 4 == 0);
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float4 run = four_at(from[i / 4 * kSpacing]);
    values[i] = run.x, values[i + 1] = run.y, values[i + 2] = run.z, values[i + 3] = run.w;
  }
}

}  // namespace sgemm
