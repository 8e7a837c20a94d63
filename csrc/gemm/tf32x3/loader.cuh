// Streams A and B into tf32x3's ring of stages, running ahead of the arithmetic and across tiles.
#pragma once

#include "gemm/tf32x3/round.cuh"
#include "tile/group_scheduler.cuh"
#include "tile/line_copy.cuh"
#include "tile/shrinkage.cuh"

namespace sgemm::tf32x3 {

template <int kRows>
__device__ __forceinline__ void copy_step(RawTile<kRows>& to, Input from, Layout layout, int rows,
                                          int k) {
  using Raw = RawTile<kRows>;
  if (layout.along_k) {
    copy_lines<kRows, kStepK, Raw::kRowPitch, kLoaders>(to.values, from, layout, rows, k);
  } else {
    copy_lines<kStepK, kRows, Raw::kColumnPitch, kLoaders>(to.values, from.transposed(), layout, k,
                                                           rows);
  }
}

template <class Scheduler>
struct Arguments {
  Problem problem;
  Layout a, b;
  Scheduler scheduler;
  DenseRow dense_row;  // unless K is grouped
};

template <class S, class Scheduler>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Arguments<Scheduler>& args, Round<S>& round)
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
  const Arguments<Scheduler>& args_;
  Round<S>& round_;
  const float *a_ = nullptr, *b_ = nullptr;
  int m_ = 0, n_ = 0;
  int64_t k_left_ = 0;
  unsigned in_flight_ = 0, tile_ends_ = 0;  // a bit for each step in flight, the oldest lowest
};

}  // namespace sgemm::tf32x3
