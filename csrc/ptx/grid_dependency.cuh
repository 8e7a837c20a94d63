// Programmatic dependent launch (sm_90 and later); see Grid::starts_early.
#pragma once

#include <cuda_runtime.h>

namespace sgemm {

// Returns once the kernel before this one has finished and its writes are visible.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or left, the next kernel may start, if it starts early.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace sgemm
