// Values that stay in a register. ptxas would work them out again at each use, and in a warp that
// others wait for, the latency of those instructions shows. It cannot see through a shuffle.
#pragma once

#include <cuda_runtime.h>

namespace sgemm {

// The whole warp calls it.
__device__ __forceinline__ int pinned(int value) {
  return __shfl_sync(~0u, value, threadIdx.x % 32);
}

// The same for the address of the block's shared memory, which on Hopper comes from a slow special
// register.
template <class Storage>
__device__ __forceinline__ Storage& pinned_shared(Storage& shared) {
  const unsigned address = __cvta_generic_to_shared(&shared);
  return *static_cast<Storage*>(__cvta_shared_to_generic(__shfl_sync(~0u, address, 0)));
}

}  // namespace sgemm
