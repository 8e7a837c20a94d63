// The persistent kernel behind fp16x3's products and convolutions, for sm_90a. Each SM keeps one
// block, whose warps are specialised:
//   consumers       run the mainloop, 16 rows each, and stage the finished tile in shared memory;
//   epilogue warps  certify and store that tile while the consumers start on the next;
//   the producer    streams operands into rings of stages.
//
// A Job holds the kernel's arguments. It has a Storage for shared memory, and these members:
//   init()                          sets up the barriers, in one thread;
//   consume(), finish(), produce()  are the three roles;
//   kConsumers                      the warps after them finish, and the last one produces;
//   kWaitsItself                    if it calls wait_for_previous_kernel() itself;
//   kRepairs                        if all warps end with has_failures() and repair().
#pragma once

#include "kit/halves/slab.h"
#include "kit/lanes.cuh"
#include "kit/team.cuh"
#include "ptx/barrier.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/registers.cuh"
#include "runtime/launch.cuh"

#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#pragma nv_diag_suppress declared_but_not_referenced  // the kernel is empty, so no job is used
#endif

namespace sgemm::fp16x3 {

constexpr int kConsumers = kTile / 16, kEpilogueWarps = 3;  // for a tile of kTile rows
constexpr int kProducer = kConsumers + kEpilogueWarps, kThreads = 32 * (kProducer + 1);
constexpr int kFirstFreeBarrier = 3;

// The tile that a block has come to. Each warp keeps its own.
struct Turn {
  unsigned tile = blockIdx.x, parity = 0;

  __device__ __forceinline__ void advance() { tile += gridDim.x, parity ^= 1; }

  // No products hide the storing of a block's last tile, so the consumers take part in it.
  template <class Schedule>
  __device__ __forceinline__ bool is_last(const Schedule& schedule) const {
    return tile + gridDim.x >= schedule.tiles();
  }
};

// Passes the staged tile from the consumers to the epilogue warps, and its room back.
class Handover {
 public:
  __device__ __forceinline__ void init(int consumers, int epilogue_warps) {
    full_.init(32 * consumers);
    free_.init(32 * epilogue_warps);
  }

  __device__ __forceinline__ void wait_until_free(Turn turn) { free_.wait(turn.parity ^ 1); }
  __device__ __forceinline__ void mark_full() { full_.arrive(); }
  __device__ __forceinline__ void wait_until_full(Turn turn) { full_.wait(turn.parity); }
  __device__ __forceinline__ void mark_free() { free_.arrive(); }

 private:
  Barrier full_, free_;
};

template <class Job>
__global__ void __launch_bounds__(kThreads, 1) tile_kernel(const __grid_constant__ Job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // For each thread. The consumers take what the other warps give up.
  constexpr int kEvenRegisters = 168, kConsumerRegisters = 216;
  auto& shared = dynamic_shared<typename Job::Storage>();
  if (threadIdx.x == 0) {
    job.init(shared);
    publish_barriers();
  }
  __syncthreads();
  let_next_kernel_start();
  if (!Job::kWaitsItself) wait_for_previous_kernel();

  constexpr int kConsumersWait = 1, kOthersWait = 2;
  const auto needs_repair = [&](int own_barrier, int other_barrier) {
    if constexpr (Job::kRepairs) {
      meet_other_branch(own_barrier, other_barrier, kThreads);
      return bool(__any_sync(~0u, job.has_failures(shared)));
    }
    return false;
  };
  const int warp = uniform(threadIdx.x / 32);
  // The compiler lays these out in reverse, and a block with one tile needs no epilogue warps. Its
  // code is then all within the first 40 KB or so, which the GPU fetches ahead.
  if (warp >= Job::kConsumers) {
    shrink_registers_to<3 * kEvenRegisters - 2 * kConsumerRegisters>();
    warp < kProducer ? job.finish(shared, warp - Job::kConsumers) : job.produce(shared);
    __syncwarp();
    if (!needs_repair(kOthersWait, kConsumersWait)) return;
    grow_registers_to<kEvenRegisters>();
  } else {
    grow_registers_to<kConsumerRegisters>();
    job.consume(shared, warp);
    if (!needs_repair(kConsumersWait, kOthersWait)) return;
    shrink_registers_to<kEvenRegisters>();
  }
  if constexpr (Job::kRepairs) job.repair(shared);
#endif
}

template <class Job>
void launch_tiles(const Job& job, int64_t tiles, const Context& context) {
  const int blocks = at_most(tiles, context.device.sm_count);
  launch(tile_kernel<Job>, starting_early({blocks, kThreads, sizeof(typename Job::Storage)}),
         context, job);
}

}  // namespace sgemm::fp16x3
