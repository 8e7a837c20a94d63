// The threads that work on one tile together: how they are numbered, and how they wait for each
// other.
#pragma once

#include <cuda_runtime.h>

#include "device/ptx/named_barrier.cuh"

namespace sgemm {

struct WholeBlock {
  static __device__ __forceinline__ unsigned thread() { return threadIdx.x; }
  static __device__ __forceinline__ void sync() { __syncthreads(); }
};

// Four warps. A block may have two such teams, next to each other; they take barriers 6 and 7.
struct Warpgroup {
  static constexpr int kThreads = 128;

  static __device__ __forceinline__ unsigned thread() { return threadIdx.x % kThreads; }
  // Constant ids keep the block from reserving all 16 barriers.
  static __device__ __forceinline__ void sync() {
    threadIdx.x / kThreads % 2 ? barrier_sync(7, kThreads) : barrier_sync(6, kThreads);
  }
};

}  // namespace sgemm
