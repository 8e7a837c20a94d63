// Reads that tell L2, by a choice made at run time, whether their data is worth keeping. Before
// sm_80 they are ordinary reads.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "ptx/async_copy.cuh"

namespace sgemm {

// Brings a line into L2.
__device__ __forceinline__ void prefetch(const float* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

class CachePolicy {
 public:
  // L2 drops streamed data first, so that it does not push other data out.
  __device__ __forceinline__ explicit CachePolicy(bool streams) {
#if __CUDA_ARCH__ >= 800
    uint64_t drop, keep;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(drop));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(keep));
    bits_ = streams ? drop : keep;
#endif
  }

  // Reads 1 or 4 floats, aligned to that size, that this SM will not need again.
  template <int kFloats>
  __device__ __forceinline__ void read(float (&to)[kFloats], const float* from) const {
    static_assert(kFloats == 1 || kFloats == 4);
#if __CUDA_ARCH__ >= 800
    if constexpr (kFloats == 4) {
      asm volatile("ld.global.L1::evict_first.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3])
                   : "l"(from), "l"(bits_));
    } else {
      asm volatile("ld.global.L1::evict_first.L2::cache_hint.f32 %0, [%1], %2;"
                   : "=f"(to[0])
                   : "l"(from), "l"(bits_));
    }
#else
    for (int i = 0; i < kFloats; ++i) to[i] = from[i];
#endif
  }

  // copy_async(), under this policy.
  template <int kFloats>
  __device__ __forceinline__ void copy(float* to, const float* from, int valid_floats) const {
#if __CUDA_ARCH__ >= 800
    const unsigned address = __cvta_generic_to_shared(to);
    if constexpr (kFloats == 4) {
      asm volatile(
          "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
              address),
          "l"(from), "r"(4 * valid_floats), "l"(bits_));
    } else {
      asm volatile(
          "cp.async.ca.shared.global.L2::cache_hint.L2::128B [%0], [%1], 4, %2, %3;" ::"r"(address),
          "l"(from), "r"(4 * valid_floats), "l"(bits_));
    }
#else
    copy_async<kFloats>(to, from, valid_floats);
#endif
  }

 private:
  uint64_t bits_ = 0;
};

}  // namespace sgemm
