// Thread block clusters (sm_90 and later). A launch without clusters has clusters of one block.
#pragma once

#include <cuda_runtime.h>

namespace sgemm {

// The two halves of a barrier over all threads of the cluster. Writes before the arrival are
// visible after the wait.
__device__ __forceinline__ void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}

__device__ __forceinline__ void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// The same place in the dynamic shared memory of block `rank`, which must not have exited.
template <class T>
__device__ __forceinline__ T* in_cluster_block(T* shared, unsigned rank) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
#endif
  return shared;
}

}  // namespace sgemm
