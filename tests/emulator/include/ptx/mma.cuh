// mma.sync on TF32, whose operands lose their low 13 bits, on float64 and on float16; and ldmatrix.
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

inline void mma_fp16(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  emulator::MmaFragments mine{d, a, b};
  emulator::meet_warp(~0u, &mine, emulator::resolve_fp16_mma);
}

template <bool kTransposed = false>
void load_core_matrices(uint32_t (&to)[4], const void* row) {
  emulator::CoreMatrixRow mine{to, *static_cast<const uint4*>(row), kTransposed};
  emulator::meet_warp(~0u, &mine, emulator::resolve_core_matrices);
}

}  // namespace sgemm
