// How rungs 6 and 7 read and write global memory: 16 bytes at a time where a tile is whole and
// aligned, and a float at a time where it is not.
#pragma once

#include "tile/vector_access.cuh"

namespace sgemm {

// TileLoader for a run of four floats a thread, which lies along k or along the width, whichever
// is contiguous. The tile in shared memory is always k x width.
template <int kDepth, int kWidth, int kThreads>
class VectorLoader {
  static_assert(kDepth == 8 && kDepth * kWidth == 4 * kThreads);
  // With 4 floats of padding, a warp that writes runs along k touches each bank once.
  static constexpr int kPitch = kWidth + 4;

 public:
  using Tile = float[kDepth][kPitch];

  __device__ __forceinline__ VectorLoader(Input from, int64_t depth, int width, Tile& tile)
      : along_k_(!from.is_row_major()) {
    const int k = along_k_ ? threadIdx.x % 2 * 4 : threadIdx.x / (kWidth / 4);
    const int col = along_k_ ? threadIdx.x / 2 : threadIdx.x % (kWidth / 4) * 4;
    vectors_ = width == kWidth && (along_k_ ? from.transposed() : from).has_aligned_rows();
    from_ = from.from(0, k, col);
    to_ = &tile[k][col];
    depth_left_ = depth - k;
    width_left_ = width - col;
  }

  // From global memory to registers.
  __device__ __forceinline__ void read_next() {
    if (vectors_ && depth_left_ >= (along_k_ ? 4 : 1)) {
      run_ = four_at(*from_.data);
    } else {
      const int deep = at_most(depth_left_, 4);
      const int length = along_k_ ? deep : width_left_;
      const bool inside = deep > 0 && width_left_ > 0;
      const int64_t stride = along_k_ ? from_.row_stride : from_.col_stride;
      const auto entry = [&](int i) { return inside && i < length ? from_.data[i * stride] : 0.f; };
      run_ = make_float4(entry(0), entry(1), entry(2), entry(3));
    }
    from_ = from_.from(0, kDepth, 0);
    depth_left_ -= kDepth;
  }

  // From registers to shared memory.
  __device__ __forceinline__ void write() const {
    if (along_k_) {
      to_[0] = run_.x, to_[kPitch] = run_.y, to_[2 * kPitch] = run_.z, to_[3 * kPitch] = run_.w;
    } else {
      four_at(*to_) = run_;
    }
  }

 private:
  bool along_k_, vectors_;
  // All from this thread's run onward.
  Input from_;
  float* to_;
  int64_t depth_left_;
  int width_left_;
  float4 run_;
};

// Stores a thread's sums, which are 4 x 4 squares at the given spacings from (row, col).
template <int kTile, int kRowSpacing, int kColSpacing, int kRows, int kCols>
__device__ __forceinline__ void store_squares(const Problem& p, int row, int col,
                                              const float (&sums)[kRows][kCols]) {
  const bool vectors = p.m == kTile && p.n == kTile && takes_vector_stores(p);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int j = 0; j < kCols; j += 4) {
      const int r = row + i / 4 * kRowSpacing + i % 4, c = col + j / 4 * kColSpacing;
      const float* run = &sums[i][j];
      if (vectors) {
        const float4 addends = p.beta == 0 ? float4{} : four_at(p.c(r, c));
        four_at(p.d(r, c)) = blend(p, make_float4(run[0], run[1], run[2], run[3]), addends);
      } else {
#pragma unroll
        for (int step = 0; step < 4; ++step) store_result(p, r, c + step, run[step]);
      }
    }
  }
}

}  // namespace sgemm
