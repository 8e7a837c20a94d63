// How rungs 3 to 5 fill shared memory. Ragged edges and strides end here.
#pragma once

#include <cuda_runtime.h>

#include "core/problem.h"

namespace sgemm {

// Slides along K, copying one kDepth x kWidth tile of an operand after another, with zeros beyond
// its edges. The operand is seen as k x width: B as it is, and A transposed.
template <int kDepth, int kWidth, int kThreads>
class TileLoader {
  static constexpr int kAcross = kThreads / kDepth;  // columns that the block copies at once
  static_assert(kThreads % kDepth == 0 && kWidth % kAcross == 0);

 public:
  static __device__ __forceinline__ TileLoader of_a(const Problem& p,
                                                    float (&tile)[kWidth][kDepth]) {
    return {p.a.transposed(), p.k, p.m, {tile[0], 1, kDepth, 0}};
  }
  static __device__ __forceinline__ TileLoader of_b(const Problem& p,
                                                    float (&tile)[kDepth][kWidth]) {
    return {p.b, p.k, p.n, {tile[0], kWidth, 1, 0}};
  }

  // From global memory to registers.
  __device__ __forceinline__ void read_next() {
#pragma unroll
    for (int i = 0; i < kWidth / kAcross; ++i) {
      const int col = i * kAcross;
      values_[i] = k_ < depth_left_ && col < width_left_ ? from_(0, col) : 0.f;
    }
    from_ = from_.from(0, kDepth, 0);
    depth_left_ -= kDepth;
  }

  // From registers to shared memory.
  __device__ __forceinline__ void write() const {
#pragma unroll
    for (int i = 0; i < kWidth / kAcross; ++i) to_(0, i * kAcross) = values_[i];
  }

 private:
  // A warp reads along whichever direction is contiguous, so every layout is coalesced.
  __device__ __forceinline__ TileLoader(Input from, int64_t depth, int64_t width, Output to) {
    const int k = from.is_row_major() ? threadIdx.x / kAcross : threadIdx.x % kDepth;
    const int col = from.is_row_major() ? threadIdx.x % kAcross : threadIdx.x / kDepth;
    from_ = from.from(0, k, col);
    to_ = to.from(0, k, col);
    k_ = k;
    depth_left_ = depth;
    width_left_ = width - col;
  }

  int64_t depth_left_;
  int k_;  // of this thread's entries in a tile
  // All from its first entry onward.
  Input from_;
  Output to_;
  int width_left_;
  float values_[kWidth / kAcross];
};

// The step along K that `smem` spells out, for the rungs above it.
template <class Loader>
__device__ __forceinline__ void load_next_tiles(Loader& a, Loader& b) {
  a.read_next();
  b.read_next();
  __syncthreads();  // everyone is done with the old tiles
  a.write();
  b.write();
  __syncthreads();  // the tiles are complete
}

}  // namespace sgemm
