// Bulk copies (TMA) of a box out of the matrices that a tensor map describes. sm_90.
#pragma once

#include "ptx/barrier.cuh"

namespace sgemm {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasBoxCopies = true;
#else
constexpr bool kHasBoxCopies = false;
#endif

// `map` is a kernel's __grid_constant__ parameter, and `to` is aligned to 128 bytes, or to 1,024 if
// the box is swizzled. L2 drops a box that streams before other data.
__device__ __forceinline__ void copy_box(void* to, const void* map, int matrix, int row, int col,
                                         Barrier& done, bool streams = false) {
#define SGEMM_COPY_BOX "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
  asm volatile(
      "{.reg .pred streams; .reg .b64 drop; setp.ne.b32 streams, %6, 0;"
      "createpolicy.fractional.L2::evict_first.b64 drop, 1.0;"
      "@streams " SGEMM_COPY_BOX
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], drop;"
      "@!streams " SGEMM_COPY_BOX " [%0], [%1, {%2, %3, %4}], [%5];}" ::"r"(shared_address(to)),
      "l"(map), "r"(col), "r"(row), "r"(matrix), "r"(shared_address(&done)), "r"(int{streams})
      : "memory");
#undef SGEMM_COPY_BOX
}

}  // namespace sgemm
