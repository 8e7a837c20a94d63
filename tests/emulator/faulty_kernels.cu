// Stands in for 03_smem.cu in test_emulator.py. K picks a kernel, and alpha = 2 turns its fault on.
// Without the fault, each copies the first 64 floats of B to D.
#include <cuda_fp16.h>

#include "ptx/async_copy.cuh"
#include "ptx/named_barrier.cuh"
#include "runtime/launch.cuh"

namespace sgemm {
namespace {

constexpr int kThreads = 64;

template <int kSize>
__device__ float through_static_shared(float value, int place) {
  __shared__ float values[kSize];
  values[place] = value;
  return static_cast<volatile float*>(values)[place];
}

__global__ void misaligned_vector(const float* from, float* to, bool fault) {
  if (threadIdx.x > 0 && fault) return;
  const float4 four = *reinterpret_cast<const float4*>(from + threadIdx.x / 4 * 4 + fault);
  to[threadIdx.x] = (&four.x)[threadIdx.x % 4];
}

__global__ void static_shared_overrun(const float* from, float* to, bool fault) {
  to[threadIdx.x] = through_static_shared<kThreads>(from[threadIdx.x], threadIdx.x + fault);
}

__global__ void dynamic_shared_overrun(const float* from, float* to, bool fault) {
  float* values = &dynamic_shared<float>();
  to[threadIdx.x] = values[threadIdx.x + fault] = from[threadIdx.x];
}

__global__ void divergent_shuffle(const float* from, float* to, bool fault) {
  if (fault && threadIdx.x == 5) __syncthreads();
  to[threadIdx.x] = __shfl_xor_sync(~0u, from[threadIdx.x ^ 9], 9);
}

__global__ void copy_not_awaited(const float* from, float* to, bool fault) {
  float* mine = &dynamic_shared<float>() + threadIdx.x;
  copy_async<1>(mine, from + threadIdx.x, 1);
  commit_copies();
  fault ? wait_for_copies<1>() : wait_for_copies<0>();
  to[threadIdx.x] = *mine;
}

__global__ void warp_not_synchronised(const float* from, float* to, bool fault) {
  __shared__ float values[kThreads];
  values[threadIdx.x ^ 1] = from[threadIdx.x ^ 1];
  if (!fault) __syncwarp();
  to[threadIdx.x] = values[threadIdx.x];
}

__global__ void named_barrier_short(const float* from, float* to, bool fault) {
  __shared__ float values[kThreads];
  if (threadIdx.x < warpSize) {
    for (int i = threadIdx.x; i < kThreads; i += warpSize) values[i] = from[i];
    if (!fault) barrier_arrive(1, kThreads);
  } else {
    barrier_sync(1, kThreads);
    for (int i = threadIdx.x - warpSize; i < kThreads; i += warpSize) to[i] = values[i];
  }
}

// No fault: here the switch rounds to float16.
__global__ void through_half(const float* from, float* to, bool rounds) {
  to[threadIdx.x] = rounds ? __half2float(__float2half_rn(from[threadIdx.x])) : from[threadIdx.x];
}

}  // namespace

void launch_smem(const Problem& p, const Context& context) {
  const auto kernels = {misaligned_vector,   static_shared_overrun, dynamic_shared_overrun,
                        divergent_shuffle,   copy_not_awaited,      warp_not_synchronised,
                        named_barrier_short, through_half};
  launch(kernels.begin()[p.k - 1], {1, kThreads, kThreads * sizeof(float)}, context, p.b.data,
         p.d.data, p.alpha == 2);
}

}  // namespace sgemm
