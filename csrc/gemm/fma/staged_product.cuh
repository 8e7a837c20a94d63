// One kernel for products whose time goes into moving data or waiting for it, not into arithmetic.
//
// A, B and the results all pass through shared memory, so global accesses are coalesced however
// odd the sizes are, and each thread's 4x4 sums can be placed freely: along a strip (`thin`),
// across many matrices (`tiny`), or on different steps of K (`small`, and `gemv` with a few rows).
#pragma once

#include <iterator>

#include "gemm/fma/run.cuh"
#include "gemm/fma/staged_shape.h"
#include "gemm/fma/tile_walk.cuh"
#include "kit/copy/copy_ring.cuh"
#include "kit/copy/streaming.h"
#include "kit/epilogue.cuh"
#include "kit/schedule/tile_scheduler.cuh"
#include "ptx/cache_policy.cuh"
#include "runtime/launch.cuh"

namespace sgemm {

// Calls use(true_type) or use(false_type), so that each case is compiled on its own.
template <class Use>
__device__ __forceinline__ void with_constant(bool value, Use use) {
  if (value) return use(std::true_type{});
  use(std::false_type{});
}

// Calls visit(i, offset in shared memory) for the four lines of the 4x4 block at `corner`.
template <int kRows, int kCols, bool kRowMajor, class Visit>
__device__ __forceinline__ void for_each_line(StackIndex corner, Visit visit) {
  constexpr int kLines = kRowMajor ? kRows : kCols, kLength = kRowMajor ? kCols : kRows;
  const int line = corner.matrix * kLines + (kRowMajor ? corner.row : corner.col);
  const int first = line * (kLength + 1) + (kRowMajor ? corner.col : corner.row);
#pragma unroll
  for (int i = 0; i < 4; ++i) visit(i, first + i * kLength);
}

template <int kRows, int kCols, bool kRowMajor>
__device__ __forceinline__ void read_block(const float* tile, StackIndex corner,
                                           float (&block)[4][4]) {
  for_each_line<kRows, kCols, kRowMajor>(corner, [&](int i, int offset) {
    const Run<4> run = run_at<4>(tile + offset);
    for (int j = 0; j < 4; ++j) (kRowMajor ? block[i][j] : block[j][i]) = run.at[j];
  });
}

template <int kRows, int kCols, bool kRowMajor>
__device__ __forceinline__ void write_block(float* tile, StackIndex corner,
                                            const float (&block)[4][4]) {
  for_each_line<kRows, kCols, kRowMajor>(corner, [&](int i, int offset) {
    Run<4> run;
    for (int j = 0; j < 4; ++j) run.at[j] = kRowMajor ? block[i][j] : block[j][i];
    run_at<4>(tile + offset) = run;
  });
}

__device__ __forceinline__ void add_product(float (&sums)[4][4], const float (&x)[4][4],
                                            const float (&y)[4][4]) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    for (int i = 0; i < 4; ++i) {
      for (int j = 0; j < 4; ++j) sums[i][j] = fmaf(x[i][k], y[k][j], sums[i][j]);
    }
  }
}

// All that the host can work out for the kernel.
template <int kM, int kN, int kK, int kMatrices, int kThreads>
struct StagedRoutes {
  StagedRoutes(const Problem& p, const Context& context)
      : scheduler(p, context),
        a(p.a, p.m, p.k),
        b(p.b, p.k, p.n),
        d(p.d, p.m, p.n),
        a_streams(streams_a(p, context)),
        b_streams(streams_b(p, context)) {
    Output slice = p.d;
    slice.batch_stride *= context.slices.count;
    a_pass = a.pass_stride(p.a), b_pass = b.pass_stride(p.b);
    c_pass = d.pass_stride(p.c), d_pass = d.pass_stride(slice);
  }

  TileScheduler<1, kMatrices> scheduler;
  TileWalk<kMatrices, kM, kK, kThreads> a;
  TileWalk<kMatrices, kK, kN, kThreads> b;
  TileWalk<kMatrices, kM, kN, kThreads> d;
  bool a_streams, b_streams;
  int64_t a_pass, b_pass, c_pass, d_pass;
};

// Starts copying a thread's share of a tile. What lies outside `size` becomes zero.
template <bool kMayStream, class Walk>
__device__ __forceinline__ void load_tile(float* tile, const Walk& walk, StackIndex size,
                                          const float* from, int64_t pass_stride, bool streams) {
  const CachePolicy policy(streams);
  walk.for_each_pass(size, [&](auto width, int offset, bool inside) {
    constexpr int kWidth = decltype(width)::value;
    if constexpr (kMayStream) {
      policy.copy<kWidth>(tile + offset, from, inside ? kWidth : 0);
    } else {
      copy_async<kWidth>(tile + offset, from, inside ? kWidth : 0);
    }
    from += pass_stride;
  });
}

// Adds up kShares tiles that lie kFloats apart, in order, and writes the results.
template <class Functor, int kShares, int kFloats, class Routes>
__device__ __forceinline__ void store_tile(const float* tiles, const Problem& p,
                                           const Routes& routes, const TileCorner& corner,
                                           StackIndex size) {
  const StackIndex at = routes.d.place(routes.d.first_entry());
  const unsigned part = corner.part + at.matrix * routes.scheduler.slices();
  const unsigned row = corner.row + at.row, col = corner.col + at.col;
  with_constant(p.beta != 0, [&](auto has_addend) {
    float* to = p.d.from(part, row, col).data;
    const float* addend = p.c.from(part, row, col).data;
    const int64_t neighbour = routes.d.row_major ? p.c.col_stride : p.c.row_stride;
    routes.d.for_each_pass(size, [&](auto width, int offset, bool inside) {
      constexpr int kWidth = decltype(width)::value;
      Run<kWidth> sum = run_at<kWidth>(tiles + offset);
#pragma unroll
      for (int share = 1; share < kShares; ++share) {
        const Run<kWidth> more = run_at<kWidth>(tiles + offset + share * kFloats);
        for (int i = 0; i < kWidth; ++i) sum.at[i] += more.at[i];
      }
      for (int i = 0; i < kWidth; ++i) {
        sum.at[i] = finish<Identity>(
            p, sum.at[i], decltype(has_addend)::value && inside ? addend[i * neighbour] : 0.f);
      }
      apply_to_all<Functor>(p, sum);
      if (inside) run_at<kWidth>(to) = sum;
      to += routes.d_pass;
      addend += routes.c_pass;
    });
  });
}

template <int kM, int kN, int kK, int kMatrices, int kThreads, int kStages, int kResident,
          bool kMayStream, class Functor>
__global__ void __launch_bounds__(kThreads, kResident)
    staged_product(Problem p, StagedRoutes<kM, kN, kK, kMatrices, kThreads> routes) {
  // A thread sums kRepeats 4x4 blocks, kSpacing rows apart; or kShares threads sum the same one.
  constexpr int kBlocks = kMatrices * kM * kN / 16, kOwners = at_most(kBlocks, kThreads);
  constexpr int kShares = kThreads / kOwners, kRepeats = kBlocks / kOwners,
                kSpacing = kM / kRepeats;
  static_assert(kRepeats == 1 || (kMatrices == 1 && kSpacing >= 4));
  static_assert(kThreads % kOwners == 0 && kK % (4 * kShares) == 0 && kStages >= 2);
  constexpr int kFloatsOfA = kMatrices * padded_floats(kM, kK);
  constexpr int kFloatsOfStage = kFloatsOfA + kMatrices * padded_floats(kK, kN);
  constexpr int kFloatsOfSums = kMatrices * padded_floats(kM, kN);
  float* const shared = &dynamic_shared<float>();

  const TileCorner corner = routes.scheduler.corner(blockIdx.x);
  const StackIndex size{min(static_cast<int>(p.batch - corner.matrix), kMatrices),
                        min(static_cast<int>(p.m - corner.row), kM),
                        min(static_cast<int>(p.n - corner.col), kN)};
  const StackIndex in_a = routes.a.place(routes.a.first_entry());
  const StackIndex in_b = routes.b.place(routes.b.first_entry());
  const float* a =
      p.a.from(corner.matrix + in_a.matrix, corner.row + in_a.row, corner.first_k + in_a.col).data;
  const float* b =
      p.b.from(corner.matrix + in_b.matrix, corner.first_k + in_b.row, corner.col + in_b.col).data;

  const int owner = threadIdx.x % kOwners, share = threadIdx.x % kThreads / kOwners;
  const StackIndex mine{owner / (kM * kN / 16), owner / (kN / 4) % (kM / 4) * 4,
                        owner % (kN / 4) * 4};
  float sums[kRepeats][4][4] = {};
  const auto multiply = [&](const float* stage, int depth, auto a_row_major, auto b_row_major) {
#pragma unroll 2
    for (int first = 0; first < kK; first += 4 * kShares) {
      if (first > 0 && first >= depth) break;
      const int k = first + 4 * share;
      float x[4][4], y[4][4];
      read_block<kK, kN, decltype(b_row_major)::value>(stage + kFloatsOfA,
                                                       {mine.matrix, k, mine.col}, y);
#pragma unroll
      for (int r = 0; r < kRepeats; ++r) {
        read_block<kM, kK, decltype(a_row_major)::value>(
            stage, {mine.matrix, mine.row + r * kSpacing, k}, x);
        add_product(sums[r], x, y);
      }
    }
  };

  // Copies run kStages - 1 steps ahead of the arithmetic. Past the end of K both operands are zero.
  CopyRing<kStages> ring;
#pragma unroll 1
  for (int64_t left = corner.k_count; left > -(kStages - 1) * kK; left -= kK) {
    const bool is_filling = ring.is_filling();
    int oldest = 0;
    if (!is_filling) {
      oldest = ring.wait_for_oldest();
      __syncthreads();  // that stage is complete, and everyone is done with the one before
    }
    if (left > 0) {
      float* stage = shared + ring.free_stage() * kFloatsOfStage;
      const int depth = at_most(left, kK);
      load_tile<kMayStream>(stage, routes.a, {size.matrix, size.row, depth}, a, routes.a_pass,
                            routes.a_streams);
      load_tile<kMayStream>(stage + kFloatsOfA, routes.b, {size.matrix, depth, size.col}, b,
                            routes.b_pass, routes.b_streams);
      a += kK * p.a.col_stride;
      b += kK * p.b.row_stride;
    }
    ring.commit();
    if (is_filling) continue;
    with_constant(routes.a.row_major, [&](auto a_row_major) {
      with_constant(routes.b.row_major, [&](auto b_row_major) {
        multiply(shared + oldest * kFloatsOfStage, at_most(left + (kStages - 1) * kK, kK),
                 a_row_major, b_row_major);
      });
    });
  }

  __syncthreads();  // the sums take the place of the operands
  with_constant(routes.d.row_major, [&](auto row_major) {
#pragma unroll
    for (int r = 0; r < kRepeats; ++r) {
      write_block<kM, kN, decltype(row_major)::value>(
          shared + share * kFloatsOfSums, {mine.matrix, mine.row + r * kSpacing, mine.col},
          sums[r]);
    }
  });
  __syncthreads();
  store_tile<Functor, kShares, kFloatsOfSums>(shared, p, routes, corner, size);
}

// Launches the one of kShapes that has the context's tile.
template <const auto& kShapes, size_t kIndex = 0>
void launch_staged(const Problem& p, const Context& context) {
  static constexpr StagedShape kShape = kShapes[kIndex];
  static constexpr Tile kTile = kShape.tile;
  if constexpr (kIndex + 1 < std::size(kShapes)) {
    if (!(context.tile == kTile)) return launch_staged<kShapes, kIndex + 1>(p, context);
  }
  const StagedRoutes<kTile.m, kTile.n, kTile.k, kTile.matrices, kShape.threads> routes(p, context);
  with_functor(p, [&](auto functor) {
    launch(staged_product<kTile.m, kTile.n, kTile.k, kTile.matrices, kShape.threads, kShape.stages,
                          kShape.resident_blocks, kShape.may_stream, decltype(functor)>,
           {routes.scheduler.tiles(), kShape.threads, kShape.shared_bytes(p.k)}, context, p,
           routes);
  });
}

}  // namespace sgemm
