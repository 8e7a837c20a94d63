// The special function unit's exponential.
#pragma once

#include <cuda_runtime.h>

namespace sgemm {

// As __expf, but subnormal results become 0, which saves three of its five instructions.
__device__ __forceinline__ float flushed_exp(float x) {
  constexpr float kLog2OfE = 1.4426950408889634f;
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * kLog2OfE));
  return result;
}

}  // namespace sgemm
