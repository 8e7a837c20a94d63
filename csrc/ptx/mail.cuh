// Passing values between running blocks, with no fence: each value brings its own sign of arrival.
#pragma once

#include "ptx/barrier.cuh"

namespace sgemm {

// Through global memory. The eight bytes arrive as one.
struct alignas(8) Letter {
  float value;
  unsigned stamp;
};

__device__ __forceinline__ void post(Letter& to, Letter letter) {
  asm volatile("{.reg .b64 x; mov.b64 x, {%1, %2}; st.relaxed.gpu.global.b64 [%0], x;}" ::"l"(&to),
               "f"(letter.value), "r"(letter.stamp));
}

__device__ __forceinline__ Letter peek(const Letter& at) {
  Letter letter;
  asm volatile("{.reg .b64 x; ld.relaxed.gpu.global.b64 x, [%2]; mov.b64 {%0, %1}, x;}"
               : "=f"(letter.value), "=r"(letter.stamp)
               : "l"(&at));
  return letter;
}

// Between two looks. The emulator lets other blocks run here.
__device__ __forceinline__ void wait_for_mail() {}

// Writes to this place in the shared memory of another block of the cluster, and counts the bytes
// on that block's barrier. sm_90.
__device__ __forceinline__ void post_in_cluster(const float4& place, float4 four, Barrier& barrier,
                                                int rank) {
  asm volatile(
      "{.reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2;"
      "mapa.shared::cluster.u32 done, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [to], {%3, %4, %5, %6}, [done];}" ::"r"(shared_address(&place)),
      "r"(shared_address(&barrier)), "r"(rank), "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w));
}

}  // namespace sgemm
