// Recomputes, from the plain floats, the results that a tensor-core kernel could not vouch for.
// Deciding this on the GPU keeps the host out of it, so a captured graph replays correctly on new
// data.
//
// A block's warpgroups take turns with patches of 64 rows. Each repairs its own: a few failures one
// by one, and more of them by multiplying the whole patch. In a product, a result is one chain of
// FMAs in increasing k either way, so its bits do not depend on what else failed.
#pragma once

#include "kit/epilogue.cuh"
#include "kit/fma/pipelined_tile.cuh"
#include "kit/lanes.cuh"
#include "kit/warp_sum.cuh"

namespace sgemm {

constexpr int kPatchRows = 64;
constexpr int kRepairRun = 16;  // k that a lane loads

// A patch of a product of matrices. Any other kind of patch has the same members.
template <class Functor>
struct MatrixPatch {
  static constexpr int kLeastCols = 32;  // for which a narrower block is compiled
  Problem p;                             // from the patch's corner on

  __device__ __forceinline__ int64_t rows() const { return p.m; }
  __device__ __forceinline__ int64_t cols() const { return p.n; }
  __device__ __forceinline__ int64_t terms() const { return p.k; }
  // Beyond so many for each warp, a whole patch of that width costs less. A single wastes most of
  // what it reads across K.
  __device__ __forceinline__ int most_singles(int width) const {
    return width > 32 && (p.a.col_stride == 1 || p.b.row_stride == 1) ? 2 : 1;
  }

  // The factors of at most `count` terms of one result. It leaves the others alone.
  __device__ __forceinline__ void read(int row, int col, int64_t first, int count,
                                       float (&a)[kRepairRun], float (&b)[kRepairRun]) const {
    const Input from_a = p.a.from(0, row, first), from_b = p.b.from(0, first, col);
#pragma unroll
    for (int i = 0; i < kRepairRun; ++i) {
      if (i < count) a[i] = from_a(0, i), b[i] = from_b(i, 0);
    }
  }
  __device__ __forceinline__ void store(int row, int col, float sum) const {
    store_result<Functor>(p, row, col, sum);
  }

  // Stores the results that failed(row, col) has a bit for, from that column on.
  template <class Block, class Failed>
  __device__ __forceinline__ void recompute(Block& block, int rows, int cols, Failed failed) const {
    Problem tile = p;
    tile.m = rows, tile.n = cols;
    block.multiply(tile);
    block.template store_chosen<Functor>(tile, failed);
  }
};

// Each lane loads a run of k, and the sum passes from lane to lane.
template <class Patch>
__device__ __forceinline__ float dot_by_warp(const Patch& patch, int row, int col) {
  constexpr int kRun = kRepairRun, kRound = 32 * kRun;
  const int own_k = threadIdx.x % 32 * kRun;
  float sum = 0;
  for (int64_t first = 0; first < patch.terms() && sum == sum; first += kRound) {  // NaN is final
    const int length = at_most(patch.terms() - first, kRound);
    float a[kRun] = {}, b[kRun] = {};
    patch.read(row, col, first + own_k, length - own_k, a, b);
#pragma unroll 1
    for (int lane = 0; lane * kRun < length; ++lane) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) sum = fmaf(a[i], b[i], sum);
      sum = __shfl_sync(~0u, sum, lane);
    }
  }
  return sum;
}

// A narrower block fits more stages into the same room.
template <int kStages>
struct FmaTiles {
  template <int kWidth>
  using Block = PipelinedTile<kPatchRows, kWidth, 16, (kWidth > 32 ? 8 : 4), (kWidth > 64 ? 8 : 4),
                              (kWidth > 64 ? kStages : kStages * 5 / 4), Warpgroup>;
};

// kPatchCols is 32, 64 or 128. A Block of some width multiplies a whole patch.
template <int kPatchCols, template <int> class Block = FmaTiles<4>::Block>
class Repair {
 public:
  static constexpr int kRows = kPatchRows, kCols = kPatchCols, kWords = kCols / 32;

 private:
  static constexpr int kWarps = Warpgroup::kThreads / 32;
  static constexpr int kLaneWords = kRows * kWords / 32;

 public:
  struct Storage {
    typename Block<kCols>::Shared block;
    uint32_t failed[kRows * kWords];
  };

  __device__ __forceinline__ explicit Repair(Storage& shared) : shared_(shared) {}

  // `patch` may reach past kRows x kCols, or be empty. failures(row, word) has a bit for each of 32
  // columns. Other results are stored already, perhaps over their addends.
  template <class Patch, class Failures>
  __device__ __forceinline__ void run(const Patch& patch, Failures failures) {
    const int rows = at_most(patch.rows(), kRows), cols = at_most(patch.cols(), kCols);
    const auto word_at = [&](int index) -> unsigned {
      const int row = index / kWords, word = index % kWords, left = cols - 32 * word;
      if (row >= rows || left <= 0) return 0;
      return failures(row, word) & ~0u >> (32 - at_most(left, 32));
    };
    unsigned words[kLaneWords];  // each warp has the whole mask
    int count = 0;
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) {
      count += __popc(words[i] = word_at(32 * i + threadIdx.x % 32));
    }
    count = uniform(sum_over_warp(count));
    if (count > kWarps * patch.most_singles(kCols)) {
      if (Warpgroup::thread() < 32) {
#pragma unroll
        for (int i = 0; i < kLaneWords; ++i) shared_.failed[32 * i + threadIdx.x % 32] = words[i];
      }
      run_whole<kCols>(patch, rows, cols);
    } else if (count > 0) {
      run_singly(patch, word_at);
    }
  }

 private:
  // With the narrowest block that covers the patch.
  template <int kWidth, class Patch>
  __device__ __forceinline__ void run_whole(const Patch& patch, int rows, int cols) {
    if constexpr (kWidth > Patch::kLeastCols) {
      if (cols <= kWidth / 2) return run_whole<kWidth / 2>(patch, rows, cols);
    }
    using Shared = typename Block<kWidth>::Shared;
    static_assert(Block<kWidth>::kThreads == Warpgroup::kThreads &&
                  sizeof(Shared) <= sizeof(shared_.block));
    Block<kWidth> block(reinterpret_cast<Shared&>(shared_.block));
    patch.recompute(block, rows, cols, [&](int row, int col) {
      return shared_.failed[row * kWords + col / 32] >> col % 32;
    });
  }

  // Every warp walks all the failures, and takes those whose turn is its own.
  template <class Patch, class Words>
  __device__ __forceinline__ void run_singly(const Patch& patch, Words word_at) {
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
          if (lane == 0) patch.store(row, col, product);
          __syncwarp();
        }
      }
    }
  }

  Storage& shared_;
  // It goes on from patch to patch, so that the warps share alike. Without uniform(), the
  // compiler fears divergence in the whole kernel, and moves wgmma's descriptors out of uniform
  // registers.
  unsigned turn_ = uniform(threadIdx.x / 32);
};

}  // namespace sgemm
