// One block multiplies one tile on CUDA cores, while the copies for later k are in flight.
// Each entry is a single FMA chain in increasing k, whatever the shape, layout or strides.
#pragma once

#include <cuda_runtime.h>

#include "kit/copy/copy_ring.cuh"
#include "kit/copy/tile_feed.cuh"
#include "kit/copy/vector_access.cuh"
#include "kit/epilogue.cuh"
#include "kit/fma/outer_product.cuh"
#include "kit/team.cuh"

namespace sgemm {

// kM x kN entries, kRows x kCols in each thread, through kStages buffers of kDepth k. The threads
// form a grid, and each owns a 4 x 4 square in every repeat of that grid over the tile.
// All kThreads threads of the team call multiply(), and then store() or store_chosen(). They may
// then start on another tile at once.
template <int kM, int kN, int kDepth, int kRows, int kCols, int kStages, class Team = WholeBlock>
class PipelinedTile {
  static constexpr int kGridM = kM / kRows, kGridN = kN / kCols;
  static constexpr int kSlabRows = 4 * kGridM;
  // With 4 floats of padding, a warp that writes 8 k by 4 columns touches each bank once.
  static constexpr int kPitch = kM + kN + 4;
  static constexpr int kCopyEvery = 4, kFirstCopy = 1;  // in k
  static_assert(kRows % 4 == 0 && kCols % 4 == 0 && kM % kRows == 0 && kN % kCols == 0);
  static_assert(kGridM % 4 == 0 && kGridN % 8 == 0, "a warp is 4 x 8 threads");
  static_assert(kStages >= 2 && kDepth % kCopyEvery == 0 && kFirstCopy < kCopyEvery - 1);

 public:
  static constexpr int kThreads = kGridM * kGridN;
  static_assert(kThreads % kN == 0);

  union alignas(16) Shared {
    float stages[kStages][kDepth * kPitch];  // for each k, a column of A and then a row of B
    float slab[kSlabRows][kN + 4];           // sums on their way out
  };

  __device__ __forceinline__ explicit PipelinedTile(Shared& shared)
      : shared_(shared),
        row_(4 * (Team::thread() / 32 / (kGridN / 8) * 4 + row_in_warp())),
        col_(4 * (Team::thread() / 32 % (kGridN / 8) * 8 + col_in_warp())) {}

  // `tile` has at most kM x kN entries.
  template <Copy kCopyA = Copy::kAnyStrides, Copy kCopyB = Copy::kAnyStrides>
  __device__ __forceinline__ void multiply(const Problem& tile) {
    int64_t steps = ceil_div(tile.k, kDepth);
    const int padding = steps * kDepth - tile.k;
    TileFeed<kDepth, kM, kPitch, kThreads, kCopyA> a(tile.a.transposed(), tile.m, padding,
                                                     Team::thread());
    TileFeed<kDepth, kN, kPitch, kThreads, kCopyB> b(tile.b, tile.n, padding, Team::thread());
    const auto fill = [&](int stage, bool exists, int part, int parts) {
      a.copy_next(shared_.stages[stage], exists, part, parts);
      b.copy_next(shared_.stages[stage] + kM, exists, part, parts);
    };
    CopyRing<kStages> ring;
    // Closes the stage being copied, and returns the oldest one in flight once that is complete.
    const auto await_stage = [&] {
      ring.commit();
      const int oldest = ring.wait_for_oldest();
      Team::sync();
      return oldest;
    };
    a.copy_first(shared_.stages[0]);
    b.copy_first(shared_.stages[0] + kM);
#pragma unroll
    for (int stage = 1; stage < kStages - 1; ++stage) {
      ring.commit();
      if (stage < steps) fill(stage, true, 0, 1);
    }
#pragma unroll
    for (int i = 0; i < kRows * kCols; ++i) sums_[i / kCols][i % kCols] = 0;

    Values values[2];  // one k is read while the one before it is multiplied
    int reading = await_stage();
    read(values[0], reading, 0);
#pragma unroll 1
    for (; steps > 0; --steps) {
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        // The rest of this stage is in registers, so one barrier frees it and completes the next.
        if (k == kDepth - 1) reading = await_stage();
        read(values[(k + 1) % 2], reading, (k + 1) % kDepth);
        // Copies share a queue with the reads, which would starve behind a whole stage of them.
        if (k % kCopyEvery == kFirstCopy) {
          fill(ring.free_stage(), steps >= kStages, k / kCopyEvery, kDepth / kCopyEvery);
        }
        add_outer_product(sums_, values[k % 2].a, values[k % 2].b);
      }
    }
    wait_for_copies<0>();
  }

  // D = functor(alpha (the sums) + beta C).
  template <class Functor>
  __device__ __forceinline__ void store(const Problem& tile) {
    const bool vectors = takes_vector_stores(tile);
    for_each_slab([&](int first_row) {
      vectors ? store_slab<Functor, float4>(tile, first_row)
              : store_slab<Functor, float>(tile, first_row);
    });
  }

  // The same for only some entries: chosen(row, col) has a bit for each of four columns.
  template <class Functor, class Chosen>
  __device__ __forceinline__ void store_chosen(const Problem& tile, Chosen chosen) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kCols; j += 4) {
        const unsigned bits = chosen(row_ + i / 4 * kSlabRows + i % 4, col_ + j * kGridN);
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          if (!(bits >> e & 1)) sums_[i][j + e] = __uint_as_float(kLeftOut);
        }
      }
    }
    for_each_slab(
        [&](int first_row) { store_slab<Functor, float, /*kLeavesOut=*/true>(tile, first_row); });
  }

 private:
  static constexpr unsigned kLeftOut = 0x7F800001;  // a signalling NaN, which no FMA gives

  // What this thread needs of one k.
  struct Values {
    float a[kRows], b[kCols];
  };

  __device__ __forceinline__ void read(Values& values, int stage, int k) const {
    read_runs<4 * kGridM>(values.a, &shared_.stages[stage][k * kPitch + row_]);
    read_runs<4 * kGridN>(values.b, &shared_.stages[stage][k * kPitch + kM + col_]);
  }

  // The sums leave through shared memory, a slab of rows at a time, so that a warp's entries are
  // neighbours in D whatever its layout.
  //
  // Each pair of columns is swapped on the way. A 16-byte access takes four consecutive registers,
  // which alternate between two banks, so the swap puts every sum in the other bank than its value
  // of B. An FMA can then read both in one cycle.
  template <class Use>
  __device__ __forceinline__ void for_each_slab(Use use) {
#pragma unroll
    for (int slab = 0; slab < kRows / 4; ++slab) {
      Team::sync();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int j = 0; j < kCols; j += 4) {
          const float* run = &sums_[4 * slab + i][j];
          four_at(shared_.slab[row_ + i][col_ + j * kGridN]) =
              make_float4(run[1], run[0], run[3], run[2]);
        }
      }
      Team::sync();
      use(slab * kSlabRows);
    }
    Team::sync();
  }

  // This thread's way through a slab, in runs of kRun columns: `count` of them are inside the tile.
  struct Walk {
    int row, col, row_step, col_step, count;
  };

  template <int kRun>
  static __device__ __forceinline__ Walk walk_of(const Problem& tile, int first_row) {
    constexpr int kRowStep = kRun * kThreads / kN, kColStep = kThreads / kSlabRows;
    const int rows = at_most(tile.m - first_row, kSlabRows), cols = tile.n;
    if (kRun > 1 || tile.d.is_row_major()) {
      const int row = kRun * Team::thread() / kN, col = kRun * Team::thread() % kN;
      return {row, col, kRowStep, 0, col < cols ? ceil_div(rows - row, kRowStep) : 0};
    }
    const int row = Team::thread() % kSlabRows, col = Team::thread() / kSlabRows;
    return {row, col, 0, kColStep, row < rows ? ceil_div(cols - col, kColStep) : 0};
  }

  // Run is float or float4.
  template <class Functor, class Run, bool kLeavesOut = false>
  __device__ __forceinline__ void store_slab(const Problem& tile, int first_row) {
    constexpr int kRun = sizeof(Run) / sizeof(float);
    // C may be D, so the compiler would not start its reads early by itself.
    constexpr int kAtOnce = kLeavesOut ? 8 : 4;
    const Walk walk = walk_of<kRun>(tile, first_row);
    const auto step_in = [&](auto view) {
      return walk.row_step * view.row_stride + walk.col_step * view.col_stride;
    };
    const View<float> slab{shared_.slab[0], kN + 4, 1, 0};
    const int slab_step = step_in(slab);
    const int64_t c_step = step_in(tile.c), d_step = step_in(tile.d);
    int place = walk.row * (kN + 4) + (kRun == 1 ? walk.col ^ 1 : walk.col);
    const float* c = tile.c.from(0, first_row + walk.row, walk.col).data;
    float* d = tile.d.from(0, first_row + walk.row, walk.col).data;
#pragma unroll 1
    for (int left = walk.count; left > 0; left -= kAtOnce) {
      Run values[kAtOnce] = {};
      bool left_out[kAtOnce];
      if (tile.beta != 0) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i, c += c_step) {
          if (i < left) values[i] = *reinterpret_cast<const Run*>(c);
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, place += slab_step) {
        left_out[i] = kLeavesOut && __float_as_uint(slab.data[place]) == kLeftOut;
        values[i] = finish<Identity>(
            tile, unswapped(reinterpret_cast<const Run&>(slab.data[place])), values[i]);
      }
      apply_to_all<Functor>(tile, values);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, d += d_step) {
        if (i < left && !left_out[i]) *reinterpret_cast<Run*>(d) = values[i];
      }
    }
  }

  static __device__ __forceinline__ float unswapped(float sum) { return sum; }  // by its place
  static __device__ __forceinline__ float4 unswapped(float4 run) {
    return make_float4(run.y, run.x, run.w, run.z);
  }

  Shared& shared_;
  const int row_, col_;  // of this thread's first square
  float sums_[kRows][kCols];
};

}  // namespace sgemm
