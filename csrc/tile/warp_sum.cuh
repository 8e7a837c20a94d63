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

}  // namespace sgemm
