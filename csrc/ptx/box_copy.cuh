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
// the box is swizzled.
__device__ __forceinline__ void copy_box(void* to, const void* map, int matrix, int row, int col,
                                         Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
      "l"(map), "r"(col), "r"(row), "r"(matrix), "r"(shared_address(&done))
      : "memory");
}

}  // namespace sgemm
