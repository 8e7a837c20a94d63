// mma.sync.m16n8k8 on TF32, whose operands lose their low 13 bits, and on float64.
#pragma once

#include <cuda_runtime.h>

#include "tensor_core.h"

namespace sgemm {

inline void mma_tf32(float (&d)[4], const float (&a)[4], const float (&b)[2]) {
  emulator::MmaFragments mine{d, a, b};
  emulator::meet_warp(~0u, &mine, emulator::resolve_mma);
}

inline void mma_float64(double (&d)[4], const double (&a)[4], const double (&b)[2]) {
  emulator::MmaFragments mine{d, a, b};
  emulator::meet_warp(~0u, &mine, emulator::resolve_float64_mma);
}

}  // namespace sgemm
