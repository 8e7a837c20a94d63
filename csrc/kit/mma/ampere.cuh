// fp16x3's mainloop for GPUs without wgmma, on mma.sync, and the persistent kernel that runs it.
// These GPUs cannot move registers between warps, so no warp is specialised: all eight copy,
// multiply, and then store.
#pragma once

#include "kit/halves/slab.h"
#include "kit/halves/split.cuh"
#include "kit/lanes.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/mma.cuh"
#include "runtime/launch.cuh"

namespace sgemm::fp16x3::ampere {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

// The rows of A from the tile's first on, and of B from the first of one of its halves on.
struct StepSources {
  StepRows a, b;
};

// For each of a chunk's two steps, a high and a low plane.
template <int kRows>
struct Buffers {
  EightHalves a[2][2][2][kRows / 8][Slab::kPieces][8], b[2][2][kTile / 8][Slab::kPieces][8];
};

// A warp's share of 16 rows, as four results of mma_fp16().
using Sums = float[4][4];

template <class Visit>
__device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
  for (int i = 0; i < 16; ++i) visit(i / 4, i % 4);
}

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }

// Where a warp's results begin in the tile, and where one of its Sums lies among them.
template <int kRows>
__device__ __forceinline__ int first_row() {
  return threadIdx.x / 128 * (kRows / 2);
}
__device__ __forceinline__ int first_col() { return threadIdx.x / 32 % 4 * 32; }
__device__ __forceinline__ int row_of(int e) { return e / 2 * 8 + lane() / 4; }
__device__ __forceinline__ int col_of(int j, int e) { return 8 * j + lane() % 4 * 2 + e % 2; }

// A block multiplies kRows x kTile, a chunk at a time. A warp has half of the rows and a quarter of
// the columns, and keeps its part of B's chunk in registers. So only A needs two buffers.
//
// feed(step, half) gives the StepSources. With kIsSymmetric, swapping A and B changes no bit.
template <int kRows, bool kIsSymmetric, class Feed>
class Mainloop {
 public:
  static constexpr int kBlocks = kRows / 32;  // of 16 rows, in a warp

  // It starts the first copies. Until then, other code may use the buffers.
  __device__ __forceinline__ Mainloop(Buffers<kRows>& shared, Feed feed, int steps)
      : shared_(shared), feed_(feed), steps_(steps) {
    aim_at(0);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) fetch(i, 0);
  }

  // Tensor cores truncate as they add, so each chunk is summed from zero, and then joins a rounded
  // total. Where joiner.takes(step) for a chunk's first step, joiner.add() does that in our place.
  template <class Joiner>
  __device__ __forceinline__ void run(const Joiner& joiner, Sums (&total)[kBlocks]) {
    if constexpr (kIsHeld) {
      aim_at(2);
#pragma unroll
      for (int i = 0; i < kCopies; ++i) copy(i, 0);
    }
    publish_copies();
#pragma unroll
    for (int k = 0; k < kParts; ++k) load_b(k);
    load_a(0, 0, 0);
#pragma unroll 1
    for (int step = 0; step < steps_; step += 2) {
      aim_at(step + (kIsHeld ? 4 : 2));
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        Sums high = {}, cross = {};
        multiply(block, step / 2 % 2, high, cross);
        // Without a branch here, ptxas would put off the additions until it runs out of registers.
        if (__builtin_expect(joiner.takes(step), false)) {
          joiner.add(step, block, high, cross, total[block]);
        } else {
          for_each([&](int j, int e) {
            total[block][j][e] += fmaf(cross[j][e], 1 / kLowScale, high[j][e]);
          });
        }
      }
    }
    __syncthreads();  // the buffers are free again
  }

 private:
  static constexpr int kParts = kChunkK / 16;
  // A short tile is multiplied too soon for a copy to arrive meanwhile, and sm_75 has no cp.async.
  // So there, the next chunk waits in registers.
  static constexpr bool kIsHeld = kRows < kTile;
  // A warp copies half a plane of each operand, 8 rows at a time: B's, and then A's.
  static constexpr int kCopiesOfB = kTile / 16, kCopies = kCopiesOfB + kRows / 16;

  __device__ __forceinline__ void aim_at(int step) {
    exists_ = step < steps_;
    const int plane = warp_ / 2 % 2, half = warp_ % 2;
    const StepSources from = feed_((exists_ ? step : 0) + warp_ / 4, half);
    const auto own = [&](StepRows x) {
      return static_cast<const EightHalves*>(plane ? x.low : x.high) + lane();
    };
    from_a_ = own(from.a) + half * kRows / 2 * Slab::kPieces, from_b_ = own(from.b);
  }

  __device__ __forceinline__ EightHalves* place_of(int i, int buffer) const {
    return i < kCopiesOfB ? shared_.b[0][0][0][0] + (warp_ * kCopiesOfB + i) * 32 + lane()
                          : shared_.a[buffer][0][0][0][0] +
                                (warp_ * (kRows / 16) + i - kCopiesOfB) * 32 + lane();
  }

  __device__ __forceinline__ void fetch(int i, int buffer) {
    const EightHalves* from = i < kCopiesOfB ? from_b_ + 32 * i : from_a_ + 32 * (i - kCopiesOfB);
    if (!exists_) return;
    if constexpr (kIsHeld) {
      held_[i] = *from;
    } else {
      copy_16_bytes_async(place_of(i, buffer), from);
    }
  }

  __device__ __forceinline__ void copy(int i, int buffer) {
    if constexpr (kIsHeld) *place_of(i, buffer) = held_[i];
    fetch(i, buffer);
  }

  static __device__ __forceinline__ void publish_copies() {
    if constexpr (!kIsHeld) commit_copies(), wait_for_copies<0>();
    __syncthreads();
  }

  __device__ __forceinline__ void load_a(int buffer, int block, int k) {
    const int eight = warp_ / 4 * (kRows / 16) + 2 * block + lane() / 8 % 2;
#pragma unroll
    for (int plane = 0; plane < 2; ++plane) {
      load_core_matrices(
          a_[k % 2][plane],
          &shared_.a[buffer][k / 2][plane][eight][k % 2 * 2 + lane() / 16][lane() % 8]);
    }
  }

  __device__ __forceinline__ void load_b(int k) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      load_core_matrices(b_[k][j], &shared_.b[k / 2][lane() / 16][warp_ % 4 * 4 + j]
                                             [k % 2 * 2 + lane() / 8 % 2][lane() % 8]);
    }
  }

  // The first blocks also copy the next chunk, and the last one loads its B as this one's is used.
  __device__ __forceinline__ void multiply(int block, int buffer, Sums& high, Sums& cross) {
    const bool is_last = block == kBlocks - 1;
    // Ampere adds an instruction's terms in an order, so each cross product has a sum of its own.
    Sums other = {};
#pragma unroll
    for (int k = 0; k < kParts; ++k) {
      k + 1 < kParts ? load_a(buffer, block, k + 1)
                     : load_a(buffer ^ is_last, (block + 1) % kBlocks, 0);
      if (block == 0 && k == 1) __syncthreads();  // all have B, and are done with the other A
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto& [a_high, a_low] = a_[k % 2];
        const uint32_t (&b)[4] = b_[k][j];
        mma_fp16(cross[j], a_low, {b[0], b[1]});
        mma_fp16(high[j], a_high, {b[0], b[1]});
        mma_fp16(kIsSymmetric ? other[j] : cross[j], a_high, {b[2], b[3]});
        const int i = 4 * (kParts * block + k - 1) + j;
        if (i >= 0 && i < kCopies) copy(i, buffer ^ 1);
      }
      if (is_last && k == 0) publish_copies();
      if (is_last) load_b(k);
    }
    if (kIsSymmetric) for_each([&](int j, int e) { cross[j][e] += other[j][e]; });
  }

  Buffers<kRows>& shared_;
  const Feed feed_;
  const int steps_, warp_ = uniform(threadIdx.x / 32);
  const EightHalves *from_a_, *from_b_;
  bool exists_;
  EightHalves held_[kIsHeld ? kCopies : 1];
  uint32_t a_[2][2][4];       // for two parts of a chunk, high and low
  uint32_t b_[kParts][4][4];  // for 8 columns each, high and then low
};

// Code with wgmma needs neither tile, and code without cp.async only the short one.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr int kMostCompiledRows = 0;
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int kMostCompiledRows = kTile / 2;
#else
constexpr int kMostCompiledRows = kTile;
#endif

// job.run(shared memory) takes the block through its tiles.
template <class Job>
__global__ void __launch_bounds__(kThreads, 1) tile_kernel(const __grid_constant__ Job job) {
  if constexpr (Job::kTileRows <= kMostCompiledRows) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    job.run(dynamic_shared<typename Job::Storage>());
  }
}

template <class Job>
void launch_tiles(const Job& job, int64_t tiles, const Context& context) {
  constexpr size_t kBytes = sizeof(typename Job::Storage);
  static_assert(kBytes <= needs_of(Job::kTileRows).shared_bytes);
  const int blocks = at_most(tiles, context.device.sm_count);
  launch(tile_kernel<Job>, starting_early({blocks, kThreads, kBytes}), context, job);
}

}  // namespace sgemm::fp16x3::ampere
