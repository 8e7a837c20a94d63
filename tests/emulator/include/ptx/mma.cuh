// mma.sync.m16n8k8 on TF32: operands lose their low 13 bits.
#pragma once

#include <cuda_runtime.h>

#include "tensor_core.h"

namespace emulator {

struct MmaFragments {
  float* d;
  const float *a, *b;
};

inline Factor as_tf32(float x) { return {__uint_as_float(__float_as_uint(x) & 0xffffe000u), -126}; }

EMULATOR_UNSANITIZED inline void resolve_mma(void* const* records) {
  Factor a[16][8], b[8][8];
  for (int lane = 0; lane < warpSize; ++lane) {
    if (!records[lane]) fault("mma.sync needs every lane of the warp");
    const auto& mine = *static_cast<MmaFragments*>(records[lane]);
    for (int i = 0; i < 4; ++i) a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = as_tf32(mine.a[i]);
    for (int i = 0; i < 2; ++i) b[lane / 4][lane % 4 + i * 4] = as_tf32(mine.b[i]);
  }
  for (int lane = 0; lane < warpSize; ++lane) {
    float* d = static_cast<MmaFragments*>(records[lane])->d;
    for (int i = 0; i < 4; ++i) {
      d[i] = add_products<8>(d[i], a[lane / 4 + i / 2 * 8], b[lane % 4 * 2 + i % 2]);
    }
  }
}

}  // namespace emulator

namespace sgemm {

inline void mma_tf32(float (&d)[4], const float (&a)[4], const float (&b)[2]) {
  emulator::MmaFragments mine{d, a, b};
  emulator::meet_warp(~0u, &mine, emulator::resolve_mma);
}

}  // namespace sgemm
