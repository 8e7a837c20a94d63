// Copies from global to shared memory that bypass registers (cp.async). Before sm_80 they are
// ordinary loads and stores.
#pragma once

#include <cuda_runtime.h>

namespace sgemm {

// Copies kFloats (1 or 4) floats between addresses aligned to that size. Only the first
// `valid_floats` are read, and the rest become zero; with none, `from` may point anywhere.
template <int kFloats>
__device__ __forceinline__ void copy_async(float* to, const float* from, int valid_floats) {
  static_assert(kFloats == 1 || kFloats == 4);
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(to);
  if constexpr (kFloats == 4) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(4 * valid_floats));
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(address), "l"(from),
                 "r"(4 * valid_floats));
  }
#else
  for (int i = 0; i < kFloats; ++i) to[i] = i < valid_floats ? from[i] : 0.f;
#endif
}

// The same for 16 bytes of any kind, all of which exist. Only from sm_80 on.
__device__ __forceinline__ void copy_16_bytes_async(void* to, const void* from) {
  const unsigned address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(from));
}

// Closes the group of this thread's copies since the last call.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;");
#endif
}

// Waits until at most kPending of this thread's groups are unfinished. Other threads see the data
// only after a barrier.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

}  // namespace sgemm
