// Barriers for some of a block's warps. One opens when `threads` threads have arrived or synced at
// it, and their earlier writes are then visible. Id 0 is __syncthreads'.
#pragma once

#include <cuda_runtime.h>

namespace sgemm {

// Does not wait.
__device__ __forceinline__ void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace sgemm
