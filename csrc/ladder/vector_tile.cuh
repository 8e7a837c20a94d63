// What lets rungs 6 to 8 move 16 bytes at a time where a tile is whole and aligned, and a float at
// a time where it is not.
#pragma once

#include "kit/copy/vector_access.cuh"
#include "kit/epilogue.cuh"

namespace sgemm {

// The four floats that a thread loads of each tile of an operand, which is seen as k x width: B as
// it is, and A transposed. They lie along k or along the width, whichever is contiguous.
template <int kDepth, int kWidth>
class RunOfFour {
 public:
  __device__ __forceinline__ RunOfFour(Input operand, int64_t depth, int width)
      : along_k(!operand.is_row_major()),
        k(along_k ? threadIdx.x % (kDepth / 4) * 4 : threadIdx.x / (kWidth / 4)),
        col(along_k ? threadIdx.x / (kDepth / 4) : threadIdx.x % (kWidth / 4) * 4),
        is_aligned_(width == kWidth &&
                    (along_k ? operand.transposed() : operand).has_aligned_rows()),
        from_(operand.from(0, k, col)),
        depth_left_(depth - k),
        width_left_(width - col) {}

  __device__ __forceinline__ const float& first() const { return *from_.data; }

  __device__ __forceinline__ bool is_vector() const {
    return is_aligned_ && depth_left_ >= (along_k ? 4 : 1);
  }

  // With zeros beyond the operand's edges.
  __device__ __forceinline__ float4 read_singly() const {
    const int deep = at_most(depth_left_, 4);
    const int length = along_k ? deep : width_left_;
    const bool inside = deep > 0 && width_left_ > 0;
    const int64_t stride = along_k ? from_.row_stride : from_.col_stride;
    const auto entry = [&](int i) { return inside && i < length ? from_.data[i * stride] : 0.f; };
    return make_float4(entry(0), entry(1), entry(2), entry(3));
  }

  __device__ __forceinline__ void move_to_next_tile() {
    from_ = from_.from(0, kDepth, 0);
    depth_left_ -= kDepth;
  }

  const bool along_k;
  const int k, col;  // of the first float, in a tile

 private:
  bool is_aligned_;
  Input from_;
  int64_t depth_left_;
  int width_left_;
};

// Stores a thread's sums, which are 4 x 4 squares at the given spacings from (row, col).
template <int kTileM, int kTileN, int kRowSpacing, int kColSpacing, int kRows, int kCols>
__device__ __forceinline__ void store_squares(const Problem& p, int row, int col,
                                              const float (&sums)[kRows][kCols]) {
  const bool vectors = p.m == kTileM && p.n == kTileN && takes_vector_stores(p);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int j = 0; j < kCols; j += 4) {
      const int r = row + i / 4 * kRowSpacing + i % 4, c = col + j / 4 * kColSpacing;
      const float* run = &sums[i][j];
      if (vectors) {
        const float4 addends = p.beta == 0 ? float4{} : four_at(p.c(r, c));
        four_at(p.d(r, c)) =
            finish<Identity>(p, make_float4(run[0], run[1], run[2], run[3]), addends);
      } else {
#pragma unroll
        for (int step = 0; step < 4; ++step) store_result(p, r, c + step, run[step]);
      }
    }
  }
}

}  // namespace sgemm
