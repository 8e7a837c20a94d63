// A sum over neighbouring lanes, in a fixed order.
#pragma once

#include <cuda_runtime.h>

namespace sgemm {

// The whole warp calls it, and each lane gets the sum of its group of kLanes.
template <int kLanes = 32, class T>
__device__ __forceinline__ T sum_over_warp(T value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0u, value, distance);
  }
  return value;
}

// CUDA has these from sm_80 on.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
__device__ __forceinline__ unsigned __reduce_or_sync(unsigned mask, unsigned x) {
  for (int lanes = 1; lanes < 32; lanes *= 2) x |= __shfl_xor_sync(mask, x, lanes);
  return x;
}
__device__ __forceinline__ unsigned __reduce_max_sync(unsigned mask, unsigned x) {
  for (int lanes = 1; lanes < 32; lanes *= 2) x = max(x, __shfl_xor_sync(mask, x, lanes));
  return x;
}
__device__ __forceinline__ unsigned __reduce_min_sync(unsigned mask, unsigned x) {
  return ~__reduce_max_sync(mask, ~x);
}
#endif

}  // namespace sgemm
