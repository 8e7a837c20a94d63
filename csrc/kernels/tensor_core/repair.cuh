// Recomputes, in float32 FMA, the results that a tensor-core kernel could not vouch for. Deciding
// this on the GPU keeps the host out of it, so a captured graph replays correctly on new data.
//
// A warpgroup repairs a patch of 64 rows at a time: a few failures one by one, and more of them by
// multiplying the whole patch. Either way a result is one chain of FMAs in increasing k, so its
// bits do not depend on what else failed.
#pragma once

#include "device/epilogue.cuh"
#include "device/pipelined_tile.cuh"
#include "device/warp_sum.cuh"

namespace sgemm {

// Each lane loads a run of k, and the sum passes from lane to lane.
__device__ __forceinline__ float dot_by_warp(const Problem& p, int row, int col) {
  constexpr int kRun = 16, kRound = 32 * kRun;
  const int own_k = threadIdx.x % 32 * kRun;
  float sum = 0;
  for (int64_t first = 0; first < p.k && sum == sum; first += kRound) {  // NaN is final
    const int length = at_most(p.k - first, kRound);
    const Input from_a = p.a.from(0, row, first + own_k), from_b = p.b.from(0, first + own_k, col);
    float a[kRun] = {}, b[kRun] = {};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (own_k + i < length) a[i] = from_a(0, i), b[i] = from_b(i, 0);
    }
#pragma unroll 1
    for (int lane = 0; lane * kRun < length; ++lane) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) sum = fmaf(a[i], b[i], sum);
      sum = __shfl_sync(~0u, sum, lane);
    }
  }
  return sum;
}

template <int kPatchCols>  // 32 or 64
class Repair {
 public:
  static constexpr int kRows = 64, kCols = kPatchCols, kWords = kCols / 32;

 private:
  using Block = PipelinedTile<kRows, kCols, 32, kCols / 8, 4, 4, Warpgroup>;
  static_assert(Block::kThreads == Warpgroup::kThreads);
  static constexpr int kWarps = Warpgroup::kThreads / 32;
  static constexpr int kMostSingles = kWarps * kWords;  // beyond this, the whole patch costs less

 public:
  struct Storage {
    typename Block::Shared block;
    uint32_t failed[kRows * kWords];
  };

  __device__ __forceinline__ explicit Repair(Storage& shared) : shared_(shared) {}

  // `patch` starts at the patch's corner, and may reach past it or be empty. failures(row, word)
  // has a bit for each of 32 columns. Other results are stored already, perhaps over their addends.
  template <class Failures>
  __device__ __forceinline__ void run(Problem patch, Failures failures) {
    patch.m = at_most(patch.m, kRows);
    patch.n = at_most(patch.n, kCols);
    const auto word_at = [&](int index) -> unsigned {
      const int row = index / kWords, word = index % kWords, cols = patch.n - 32 * word;
      if (row >= patch.m || cols <= 0) return 0;
      return failures(row, word) & ~0u >> (32 - at_most(cols, 32));
    };
    int count = 0;
#pragma unroll
    for (int first = 0; first < kRows * kWords; first += 32) {
      count += __popc(word_at(first + threadIdx.x % 32));
    }
    count = sum_over_warp(count);
    if (count > kMostSingles) {
      run_whole(patch, word_at);
    } else if (count > 0) {
      run_singly(patch, word_at);
    }
  }

 private:
  template <class Words>
  __device__ __forceinline__ void run_whole(const Problem& patch, Words word_at) {
    const unsigned thread = Warpgroup::thread();
    if (thread < kRows * kWords) shared_.failed[thread] = word_at(thread);
    Block block(shared_.block);
    block.multiply(patch);
    block.store_chosen(patch, [&](int row, int col) {
      return shared_.failed[row * kWords + col / 32] >> col % 32 & 1;
    });
  }

  // Every warp walks all the failures, and takes those whose turn is its own.
  template <class Words>
  __device__ __forceinline__ void run_singly(const Problem& patch, Words word_at) {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int first = 0; first < kRows * kWords; first += 32) {
      const unsigned own_word = word_at(first + lane);
      for (unsigned holders = __ballot_sync(~0u, own_word); holders; holders &= holders - 1) {
        const int holder = __ffs(holders) - 1, index = first + holder;
        for (unsigned word = __shfl_sync(~0u, own_word, holder); word; word &= word - 1) {
          if (turn_++ % kWarps != 0) continue;
          const int row = index / kWords, col = index % kWords * 32 + __ffs(word) - 1;
          const float product = dot_by_warp(patch, row, col);
          if (lane == 0) store_result(patch, row, col, product);
        }
      }
    }
  }

  Storage& shared_;
  unsigned turn_ = threadIdx.x / 32;  // goes on from patch to patch, so that the warps share alike
};

}  // namespace sgemm
