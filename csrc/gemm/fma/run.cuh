// Neighbouring floats that move in one aligned access.
#pragma once

#include <cuda_runtime.h>

namespace sgemm {

template <int kWidth>
struct alignas(sizeof(float) * kWidth) Run {
  float at[kWidth];
};

template <int kWidth>
__device__ __forceinline__ Run<kWidth>& run_at(float* first) {
  return *reinterpret_cast<Run<kWidth>*>(first);
}

template <int kWidth>
__device__ __forceinline__ const Run<kWidth>& run_at(const float* first) {
  return *reinterpret_cast<const Run<kWidth>*>(first);
}

}  // namespace sgemm
