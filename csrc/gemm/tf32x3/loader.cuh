// Streams A and B into tf32x3's ring of stages, running ahead of the arithmetic and across tiles.
#pragma once

#include "gemm/tf32x3/round.cuh"
#include "tile/group_scheduler.cuh"
#include "tile/line_copy.cuh"
#include "tile/shrinkage.cuh"

namespace sgemm::tf32x3 {

template <int kRows>
using Copier =
    LineCopier<kRows, kStepK, RawTile<kRows>::kRowPitch, RawTile<kRows>::kColumnPitch, kLoaders>;

template <class S, class Scheduler>
struct Arguments {
  Problem problem;
  typename Copier<S::kM>::Route a;
  typename Copier<S::kN>::Route b;
  Scheduler scheduler;
  DenseRow dense_row;  // unless K is grouped
};

template <class S, class Scheduler>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Arguments<S, Scheduler>& args, Round<S>& round)
      : args_(args), round_(round), a_(args.a), b_(args.b) {}

  // Starts the copies of the next step, if the round has one.
  __device__ __forceinline__ void load_next(Storage<S>& shared, int stage) {
    if (k_left_ < kStepK) {
      if (k_left_ <= 0) {
        if (!round_.goes_on(shared.failures, args_.scheduler.tiles())) return;
        const Problem p = args_.scheduler.problem(args_.problem, round_.tile());
        a_.start_tile(p.a.data, p.m), b_.start_tile(p.b.data, p.n), k_left_ = p.k;
        round_.advance();
      }
      if (k_left_ < kStepK) a_.set_depth(k_left_), b_.set_depth(k_left_);
    }
    a_.template copy_next</*kMayStream=*/true>(shared.operands.a[stage].values);
    b_.template copy_next</*kMayStream=*/false>(shared.operands.b[stage].values);
    k_left_ -= kStepK;
    tile_ends_ |= unsigned{k_left_ <= 0} << in_flight_++;
  }

  __device__ __forceinline__ bool is_drained() const { return in_flight_ == 0; }

  // Lets go of the oldest step, and says whether it is the last of its tile.
  __device__ __forceinline__ bool pop() {
    const bool ends_tile = tile_ends_ & 1;
    tile_ends_ >>= 1, --in_flight_;
    return ends_tile;
  }

 private:
  const Arguments<S, Scheduler>& args_;
  Round<S>& round_;
  Copier<S::kM> a_;
  Copier<S::kN> b_;
  int64_t k_left_ = 0;
  unsigned in_flight_ = 0, tile_ends_ = 0;  // a bit for each step in flight, the oldest lowest
};

}  // namespace sgemm::tf32x3
