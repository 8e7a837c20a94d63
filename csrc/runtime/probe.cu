#include <memory>

#include "runtime/check.cuh"
#include "runtime/launch.cuh"
#include "runtime/probe_sums.cuh"

namespace sgemm {
namespace {

__device__ TensorReading last_reading;  // allocating and freeing would wait for the whole GPU

// Independent chains hide the latency, so one warp fills its tensor core.
__device__ __forceinline__ float clocks_for_each_mma() {
  constexpr int kTrials = 16, kRounds = 64, kChains = 8;
  float sums[kChains][4];
  for (int i = 0; i < 4 * kChains; ++i) sums[i / 4][i % 4] = i;
  unsigned least = ~0u;  // another process may get the GPU in the middle of a trial
#pragma unroll 1
  for (int trial = 0; trial < kTrials; ++trial) {
    const unsigned start = clock();
#pragma unroll 4
    for (int round = 0; round < kRounds; ++round) {
#pragma unroll
      for (auto& chain : sums) {
        constexpr uint32_t x = kTwoHalfOnes;
        mma_fp16(chain, {x, x, x, x}, {x, x});
      }
    }
    least = min(least, static_cast<unsigned>(clock()) - start);
  }
  float total = 0;
  for (const auto& chain : sums) total += chain[0];
  return total > 0 ? 1.f * least / (kRounds * kChains)
                   : INFINITY;  // or they would be optimised away
}

__global__ void read_tensor_cores(TensorReading* to) {
  const TensorReading reading{read_sums(), clocks_for_each_mma()};
  if (threadIdx.x == 0) *to = reading;
}

// While any thread captures a graph, a wait would otherwise spoil that capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&other_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&other_); }

 private:
  cudaStreamCaptureMode other_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace

TensorReading probe_tensor_cores(const Device& device) {
  constexpr const char* kDoing = "probing the tensor cores";
  const RelaxedCapture relaxed;
  int most_urgent = 0;  // so that it waits for running blocks, but not for queued ones
  check(cudaDeviceGetStreamPriorityRange(nullptr, &most_urgent), kDoing);
  cudaStream_t stream;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, most_urgent), kDoing);
  const std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> owner(stream, cudaStreamDestroy);

  void* on_gpu = nullptr;
  check(cudaGetSymbolAddress(&on_gpu, last_reading), kDoing);
  // With all of an SM's shared memory, it shares that SM's tensor cores with no other block.
  launch(read_tensor_cores, {1, 32, device.shared_per_block}, {device, stream},
         static_cast<TensorReading*>(on_gpu));
  TensorReading reading;
  check(cudaMemcpyAsync(&reading, on_gpu, sizeof reading, cudaMemcpyDeviceToHost, stream), kDoing);
  check(cudaStreamSynchronize(stream), kDoing);
  return reading;
}

}  // namespace sgemm
