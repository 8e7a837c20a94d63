// Asynchronous tensor core products of a warpgroup: four warps, 16 rows each (wgmma, sm_90a only).
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace sgemm {

// Describes an operand in shared memory that is made of core matrices: 8 rows by 16 bytes of K, as
// 128 contiguous bytes. Those of the next eight rows lie kEightRowsBytes further on.
template <int kEightRowsBytes>
class CoreMatrices {
 public:
  __device__ __forceinline__ explicit CoreMatrices(const void* first_row)
      : start_(static_cast<uint32_t>(__cvta_generic_to_shared(first_row)) % (1 << 18) / 16) {}

  __device__ __forceinline__ CoreMatrices after(unsigned bytes) const {
    CoreMatrices moved = *this;
    moved.start_ += bytes / 16;
    return moved;
  }

  // The descriptor for one instruction, which reads two core matrices along K: the one of that
  // index, and the one `gap` after it.
  __device__ __forceinline__ uint64_t pair(int index, int gap = 1) const {
    constexpr uint32_t kCoreMatrix = 128 / 16;
    uint64_t descriptor;
    asm("mov.b64 %0, {%1, %2};"
        : "=l"(descriptor)
        : "r"(start_ + kCoreMatrix * (index + (gap << 16))), "n"(kEightRowsBytes / 16));
    return descriptor;
  }

 private:
  uint32_t start_;  // in units of 16 bytes
};

// Needed before the first product, and whenever other instructions touched its registers.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of these registers across a fence or a wait.
template <int kGroups>
__device__ __forceinline__ void pin_registers(float (&values)[kGroups][4]) {
#pragma unroll
  for (auto& four : values) {
    asm volatile("" : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3])::"memory");
  }
}

// Says that these registers will be written before they are read, so what they hold need not be
// kept.
template <int kGroups>
__device__ __forceinline__ void forget_registers(float (&values)[kGroups][4]) {
#pragma unroll
  for (auto& four : values) {
    asm volatile("" : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]), "=f"(four[3]));
  }
}

// clang-format off
#define SGEMM_D1(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define SGEMM_D2(i) SGEMM_D1(i), SGEMM_D1(i + 1)
#define SGEMM_D4(i) SGEMM_D2(i), SGEMM_D2(i + 2)
#define SGEMM_D8(i) SGEMM_D4(i), SGEMM_D4(i + 4)
#define SGEMM_D16(i) SGEMM_D8(i), SGEMM_D8(i + 8)
#define SGEMM_R2 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SGEMM_R4 SGEMM_R2 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SGEMM_R8 SGEMM_R4 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SGEMM_R16 SGEMM_R8 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                           ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// d (64 x 8 groups) = a (64 x 16) b (16 x 8 groups), plus d if `accumulate`. d[i] holds columns 8i
// to 8i + 7 of the warp's rows, laid out as in mma_tf32. The sum is truncated.
#define SGEMM_WGMMA_FP16(groups, shape, a_and_b, flag)                                            \
  __device__ __forceinline__ void wgmma_fp16(float (&d)[groups][4], uint64_t a, uint64_t b,       \
                                             bool accumulate) {                                   \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " flag ", 0;"                                     \
                 "wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 {" SGEMM_R##groups "}, "     \
                 a_and_b ", p, 1, 1, 0, 0;}"                                                      \
                 : SGEMM_D##groups(0) : "l"(a), "l"(b), "r"(int{accumulate}));                    \
  }
SGEMM_WGMMA_FP16(8, "m64n64k16", "%32, %33", "%34")
SGEMM_WGMMA_FP16(16, "m64n128k16", "%64, %65", "%66")

// The same with a in registers, as pairs of halves that are laid out like two groups of d. Each
// core matrix of b is read transposed, as 8 k by 8 columns.
#define SGEMM_WGMMA_FP16_TRANSPOSED(groups, shape, a_and_b, flag)                                 \
  __device__ __forceinline__ void wgmma_fp16_transposed(float (&d)[groups][4],                    \
                                                        const uint32_t (&a)[4], uint64_t b,       \
                                                        bool accumulate) {                        \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " flag ", 0;"                                     \
                 "wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 {" SGEMM_R##groups "}, "     \
                 a_and_b ", p, 1, 1, 1;}"                                                         \
                 : SGEMM_D##groups(0)                                                             \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}));     \
  }
SGEMM_WGMMA_FP16_TRANSPOSED(4, "m64n32k16", "{%16,%17,%18,%19}, %20", "%21")
SGEMM_WGMMA_FP16_TRANSPOSED(8, "m64n64k16", "{%32,%33,%34,%35}, %36", "%37")
SGEMM_WGMMA_FP16_TRANSPOSED(16, "m64n128k16", "{%64,%65,%66,%67}, %68", "%69")

// The same for TF32, 8 k at a time, with a in registers as in mma_tf32.
#define SGEMM_WGMMA_TF32(groups, shape, a_and_b, flag)                                            \
  __device__ __forceinline__ void wgmma_tf32(float (&d)[groups][4], const float (&a)[4],          \
                                             uint64_t b, bool accumulate) {                       \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " flag ", 0;"                                     \
                 "wgmma.mma_async.sync.aligned." shape ".f32.tf32.tf32 {" SGEMM_R##groups "}, "   \
                 a_and_b ", p, 1, 1;}"                                                            \
                 : SGEMM_D##groups(0)                                                             \
                 : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])),                        \
                   "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])), "l"(b),                \
                   "r"(int{accumulate}));                                                         \
  }
SGEMM_WGMMA_TF32(2, "m64n16k8", "{%8,%9,%10,%11}, %12", "%13")
SGEMM_WGMMA_TF32(4, "m64n32k8", "{%16,%17,%18,%19}, %20", "%21")
SGEMM_WGMMA_TF32(8, "m64n64k8", "{%32,%33,%34,%35}, %36", "%37")
SGEMM_WGMMA_TF32(16, "m64n128k8", "{%64,%65,%66,%67}, %68", "%69")
// clang-format on

}  // namespace sgemm
