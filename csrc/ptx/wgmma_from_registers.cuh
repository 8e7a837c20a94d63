// wgmma_fp16() with its first operand in registers.
#pragma once

#include "ptx/wgmma.cuh"

namespace sgemm {

// a holds pairs of halves that are laid out like two groups of d.
// clang-format off
#define SGEMM_WGMMA_FP16_FROM_REGISTERS(groups, shape, a_and_b, flag)                             \
  __device__ __forceinline__ void wgmma_fp16(float (&d)[groups][4], const uint32_t (&a)[4],       \
                                             uint64_t b, bool accumulate) {                       \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned." shape \
                 ".f32.f16.f16 {" SGEMM_R##groups "}, " a_and_b ", p, 1, 1, 0;}"                  \
                 : SGEMM_D##groups(0)                                                             \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}));     \
  }
SGEMM_WGMMA_FP16_FROM_REGISTERS(8, "m64n64k16", "{%32,%33,%34,%35}, %36", "%37")
SGEMM_WGMMA_FP16_FROM_REGISTERS(16, "m64n128k16", "{%64,%65,%66,%67}, %68", "%69")
// clang-format on

// Keeps the compiler from moving the making of these operands past a fence.
template <int kCount>
__device__ __forceinline__ void pin_registers(uint32_t (&operands)[kCount][4]) {
#pragma unroll
  for (auto& a : operands) {
    asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
  }
}

}  // namespace sgemm
