// Copies a tile to shared memory the way round that it lies in global memory, with zeros beyond its
// edges. The block's first kThreads threads share the work.
#pragma once

#include <cuda_runtime.h>

#include "core/problem.h"
#include "ptx/cache_policy.cuh"

namespace sgemm {

// How an operand lies in memory. Its rows are A's rows or B's columns.
struct Layout {
  bool along_k, aligned;
  bool streamed;  // large and read once, so not worth a place in L2

  Layout(Input rows_by_k, bool streamed)
      : along_k(rows_by_k.is_row_major()),
        aligned((along_k ? rows_by_k : rows_by_k.transposed()).has_aligned_rows()),
        streamed(streamed) {}
};

// Calls copy(to, from, is_inside) for this thread's runs of kFloats in kLines lines of kWidth.
template <int kLines, int kWidth, int kPitch, int kThreads, int kFloats, class Copy>
__device__ __forceinline__ void for_each_run(float* to, Input from, int lines, int width,
                                             Copy copy) {
  constexpr int kAcross = kWidth / kFloats, kDown = kThreads / kAcross;
  static_assert(kThreads % kAcross == 0 && kLines % kDown == 0);
  const int line = threadIdx.x / kAcross, place = threadIdx.x % kAcross * kFloats;
  if (kFloats > 1) from.col_stride = 1;
  const float* source = from.from(0, line, place).data;
  const int lines_left = place < width ? lines - line : 0;
#pragma unroll
  for (int i = 0; i < kLines; i += kDown, source += kDown * from.row_stride) {
    copy(to + (line + i) * kPitch + place, source, i < lines_left);
  }
}

// Fills the tile, with zeros beyond `lines` and `width`. Whole tiles have paths of their own,
// since a copy of constant size takes a third of the instructions.
template <int kLines, int kWidth, int kPitch, int kThreads>
__device__ __forceinline__ void copy_lines(float* to, Input from, Layout layout, int lines,
                                           int width) {
  const auto by_fours = [&](auto copy) {
    for_each_run<kLines, kWidth, kPitch, kThreads, 4>(to, from, lines, width, copy);
  };
  const auto singly = [&](auto copy) {
    for_each_run<kLines, kWidth, kPitch, kThreads, 1>(to, from, lines, width, copy);
  };
  const bool whole = lines == kLines && width == kWidth;
  if (layout.aligned && whole && !layout.streamed) {
    // No hint at all: even the normal policy, spelt out, costs a tall product 20%.
    by_fours([](float* x, const float* y, bool) { copy_async<4>(x, y, 4); });
  } else if (layout.aligned && whole) {
    const CachePolicy policy(true);
    by_fours([&](float* x, const float* y, bool) { policy.copy<4>(x, y, 4); });
  } else if (layout.aligned && width % 4 == 0) {
    by_fours([](float* x, const float* y, bool inside) { copy_async<4>(x, y, inside ? 4 : 0); });
  } else if (whole) {
    singly([](float* x, const float* y, bool) { copy_async<1>(x, y, 1); });
  } else {
    singly([](float* x, const float* y, bool inside) { copy_async<1>(x, y, inside); });
  }
}

}  // namespace sgemm
