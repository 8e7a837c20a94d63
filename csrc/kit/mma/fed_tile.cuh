// A warpgroup multiplies 64 rows of plain floats, which a feed copies for it. Float64 tensor cores
// are no faster than FMA, but take few instructions, which leaves those to a feed that needs many.
// Where float64 is slow, the Sum is a float.
#pragma once

#include <type_traits>

#include "kit/copy/copy_ring.cuh"
#include "kit/copy/vector_access.cuh"
#include "kit/team.cuh"
#include "ptx/mma.cuh"

namespace sgemm {

template <int kCols, class Sum>
class FedTile {
  static constexpr bool kIsWide = std::is_same_v<Sum, double>;

 public:
  static constexpr int kThreads = Warpgroup::kThreads, kRows = 64, kDepth = 16,
                       kStages = kIsWide ? 4 : 3;
  // With 4 floats of padding, neither 8 k by 4 lines nor a warp's fragments meet in a bank.
  static constexpr int kPitch = kRows + kCols + 4;

  struct Shared {
    alignas(16) float stages[kStages][kDepth * kPitch];  // for each k, A's column and B's row
  };

  __device__ __forceinline__ explicit FedTile(Shared& shared) : shared_(shared) {}

  // The feed has these members:
  //   begin_stage(), copy(stage, part)   start the copies into the next stage, in kParts parts;
  //   hand_over(stage, *this)            is the team's barrier, and returns false to end early.
  static constexpr int kParts = 4;
  template <class Feed>
  __device__ __forceinline__ void multiply(Feed& feed, int stages) {
    CopyRing<kStages> ring;
#pragma unroll 1
    for (; ring.is_filling(); ring.commit()) {
      feed.begin_stage();
#pragma unroll
      for (int part = 0; part < kParts; ++part) feed.copy(shared_.stages[ring.free_stage()], part);
    }
#pragma unroll 1
    for (; stages > 0; --stages, ring.commit()) {
      feed.begin_stage();
      float* stage = shared_.stages[ring.wait_for_oldest()];
      if (!feed.hand_over(stage, *this)) break;
#pragma unroll
      for (int eight = 0; eight < kDepth / 8; ++eight) {
        add_terms(stage + 8 * eight * kPitch, [&](int half) {
          feed.copy(shared_.stages[ring.free_stage()], 2 * eight + half);
        });
      }
    }
    wait_for_copies<0>();
  }

  // Calls visit(sum, row, col) for each of this thread's.
  template <class Visit>
  __device__ __forceinline__ void for_each_sum(Visit visit) {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
#pragma unroll
      for (int i = 0; i < kWarpCols / 4; ++i) {
        visit(sum_at(row, i), first_row() + row, first_col() + i / 8 * 32 + i % 8);
      }
    }
  }

 private:
  // A warp has a quarter of the tile, as mma's results whose rows and columns interleave.
  static constexpr int kWarpCols = kCols / 2;

  static __device__ __forceinline__ int first_row() {
    return Warpgroup::thread() / 64 * 32 + threadIdx.x % 32 / 4 * 4;
  }
  static __device__ __forceinline__ int warps_col() { return threadIdx.x / 32 % 2 * kWarpCols; }

  static __device__ __forceinline__ int first_col() { return warps_col() + threadIdx.x % 4 * 8; }

  __device__ __forceinline__ Sum& sum_at(int row, int i) {
    return sums_[row / 2][i / 8 * 4 + i % 4][row % 2 * 2 + i / 4 % 2];
  }

  // Eight of them. It calls after_half(0) and after_half(1) on the way.
  template <class AfterHalf>
  __device__ __forceinline__ void add_terms(const float* terms, AfterHalf after_half) {
    if constexpr (kIsWide) {
      // The order of the terms is free, so a thread gives each instruction two neighbours.
      float a[2][4], b[2][kWarpCols / 8];
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const float* term = terms + (threadIdx.x % 4 * 2 + k) * kPitch;
        read_runs<4>(a[k], term + first_row());
        read_runs<32>(b[k], term + kRows + warps_col() + threadIdx.x % 32 / 4 * 4);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int j = 0; j < kWarpCols / 8; ++j) {
          mma_float64(sums_[i][j], {a[0][2 * i], a[0][2 * i + 1], a[1][2 * i], a[1][2 * i + 1]},
                      {b[0][j], b[1][j]});
        }
        after_half(i);
      }
    } else {
#pragma unroll
      for (int k = 0; k < 8; ++k, terms += kPitch) {
        float a[4], b[2][kWarpCols / 8];
        read_runs<4>(a, terms + first_row());
        for (int i = 0; i < 2; ++i) read_runs<32>(b[i], terms + kRows + first_col() + 4 * i);
#pragma unroll
        for (int n = 0; n < kWarpCols; ++n) {
          const int row = n % 4, i = n / 4;
          sum_at(row, i) = fmaf(a[row], b[i / 4 % 2][i / 8 * 4 + i % 4], sum_at(row, i));
        }
        if (k % 4 == 3) after_half(k / 4);
      }
    }
  }

  Shared& shared_;
  Sum sums_[2][kWarpCols / 8][4] = {};
};

}  // namespace sgemm
