// Barriers in shared memory (mbarrier), and the bulk copies (TMA) that signal them. sm_90.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace sgemm {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// A phase ends when all arrivals and all expected bytes are in; then the next one begins.
struct Barrier {
  uint64_t state;

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }
  // Before init() is called again.
  __device__ __forceinline__ void invalidate() {
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ __forceinline__ void arrive_and_expect(unsigned bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  // Waits for the end of the latest phase of this parity. On a new barrier, parity 1 has ended.
  __device__ __forceinline__ void wait(unsigned parity) {
    asm volatile(
        "{.reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra RETRY;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Call after init(), and before the __syncthreads() that lets others use the barriers.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Must stand between ordinary writes to shared memory, and a wgmma that reads them or a bulk copy
// that overwrites them.
__device__ __forceinline__ void publish_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Addresses and size are multiples of 16 bytes.
__device__ __forceinline__ void bulk_copy(void* to, const void* from, unsigned bytes,
                                          Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&done))
      : "memory");
}

}  // namespace sgemm
