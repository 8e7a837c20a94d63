// Streams A and B into tf32x3's ring of stages, running ahead of the arithmetic and across tiles.
#pragma once

#include "gemm/tf32x3/round.cuh"
#include "ptx/cache_policy.cuh"
#include "tile/shrinkage.cuh"

namespace sgemm::tf32x3 {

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
template <int kLines, int kWidth, int kPitch, int kFloats, class Copy>
__device__ __forceinline__ void for_each_run(float* to, Input from, int lines, int width,
                                             Copy copy) {
  constexpr int kAcross = kWidth / kFloats, kDown = kLoaders / kAcross;
  static_assert(kLoaders % kAcross == 0 && kLines % kDown == 0);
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
template <int kLines, int kWidth, int kPitch>
__device__ __forceinline__ void copy_lines(float* to, Input from, Layout layout, int lines,
                                           int width) {
  const auto by_fours = [&](auto copy) {
    for_each_run<kLines, kWidth, kPitch, 4>(to, from, lines, width, copy);
  };
  const auto singly = [&](auto copy) {
    for_each_run<kLines, kWidth, kPitch, 1>(to, from, lines, width, copy);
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

template <int kRows>
__device__ __forceinline__ void copy_step(RawTile<kRows>& to, Input from, Layout layout, int rows,
                                          int k) {
  using Raw = RawTile<kRows>;
  if (layout.along_k) {
    copy_lines<kRows, kStepK, Raw::kRowPitch>(to.values, from, layout, rows, k);
  } else {
    copy_lines<kStepK, kRows, Raw::kColumnPitch>(to.values, from.transposed(), layout, k, rows);
  }
}

struct Arguments {
  Problem problem;
  Layout a, b;
  Scheduler scheduler;
  DenseRow dense_row;
};

template <class S>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Arguments& args, Round<S>& round)
      : args_(args), round_(round) {}

  // Starts the copies of the next step, if the round has one.
  __device__ __forceinline__ void load_next(Storage<S>& shared, int stage) {
    const Problem& whole = args_.problem;
    if (k_left_ <= 0 && round_.goes_on(shared.failures, args_.scheduler.tiles())) {
      const Problem p = args_.scheduler.problem(whole, round_.tile());
      a_ = p.a.data, b_ = p.b.data, m_ = p.m, n_ = p.n, k_left_ = p.k;
      round_.advance();
    }
    if (k_left_ > 0) {
      const Input a{a_, whole.a.row_stride, whole.a.col_stride, 0};
      const Input b{b_, whole.b.col_stride, whole.b.row_stride, 0};
      const int k = at_most(k_left_, kStepK);
      copy_step(shared.operands.a[stage], a, args_.a, m_, k);
      copy_step(shared.operands.b[stage], b, args_.b, n_, k);
      a_ += kStepK * a.col_stride, b_ += kStepK * b.col_stride, k_left_ -= kStepK;
      tile_ends_ |= unsigned{k_left_ <= 0} << in_flight_++;
    }
    commit_copies();  // even an empty group, so that the waits can count
  }

  __device__ __forceinline__ bool is_drained() const { return in_flight_ == 0; }

  // Lets go of the oldest step, and says whether it is the last of its tile.
  __device__ __forceinline__ bool pop() {
    const bool ends_tile = tile_ends_ & 1;
    tile_ends_ >>= 1, --in_flight_;
    return ends_tile;
  }

 private:
  const Arguments& args_;
  Round<S>& round_;
  const float *a_ = nullptr, *b_ = nullptr;
  int m_ = 0, n_ = 0;
  int64_t k_left_ = 0;
  unsigned in_flight_ = 0, tile_ends_ = 0;  // a bit for each step in flight, the oldest lowest
};

}  // namespace sgemm::tf32x3
