// Warpgroups of a block trade registers (setmaxnreg; nothing happens outside sm_90a). All four
// warps of a group must make the same call.
#pragma once

#include <cuda_runtime.h>

namespace sgemm {

template <int kRegisters>
__device__ __forceinline__ void shrink_registers_to() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
#endif
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers_to() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
#endif
}

}  // namespace sgemm
