#pragma once

#include <cuda_runtime.h>

namespace sgemm {

inline float flushed_exp(float x) {
  const float result = exp2f(x * 1.4426950408889634f);
  return result < 0x1p-126f ? 0 : result;
}

}  // namespace sgemm
