// Bulk copies (TMA) from shared to global memory. sm_90.
#pragma once

#include "ptx/barrier.cuh"

namespace sgemm {

// Whether this lane is the one that acts for its warp, which is always the same. All call it.
__device__ __forceinline__ bool is_elected() {
  unsigned elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Addresses and size are multiples of 16 bytes. The writer calls publish_shared_writes() first.
__device__ __forceinline__ void bulk_store(void* to, const void* from, unsigned bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

// Waits until this thread's stores have read their shared memory.
__device__ __forceinline__ void wait_for_bulk_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace sgemm
