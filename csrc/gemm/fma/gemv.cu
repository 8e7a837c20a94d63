// A few rows times a matrix. Each value of B is needed by one thread only, so it goes straight to
// registers, and speed is a matter of keeping enough loads in flight. Runs are 4 floats wide if
// they are aligned, and otherwise 1.
#include "gemm/fma/gemv.h"

#include "gemm/fma/staged_product.cuh"
#include "kit/warp_sum.cuh"

namespace sgemm {
namespace {

constexpr int kWarp = 32, kThreads = 256, kSeveralRowsThreads = 128;

using Scheduler = TileScheduler<1>;

// Neighbouring threads run down a column of B.
template <int kCols, int kDepth, int kWidth>
__global__ void __launch_bounds__(kThreads, 4)
    gemv_down_columns(Problem whole, Scheduler scheduler, bool streams) {
  constexpr int kLanes = kThreads / kCols, kStep = kLanes * kWidth,
                kLoads = at_most(kDepth / kStep, 8);
  const Problem p = scheduler.corner(blockIdx.x).of(whole);
  const CachePolicy policy(streams);
  const int lane = threadIdx.x % kLanes, col = threadIdx.x / kLanes;
  const int64_t a_stride = kWidth > 1 ? 1 : p.a.col_stride;
  const int64_t b_stride = kWidth > 1 ? 1 : p.b.row_stride;

  float sum = 0;
  for (int64_t k = lane * kWidth; k < p.k && col < p.n; k += kLoads * kStep) {
    const int left = at_most(p.k - k, kLoads * kStep);
    const float *from_a = &p.a(0, k), *from_b = &p.b(k, col);
    Run<kWidth> a[kLoads] = {}, b[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (i * kStep < left) policy.read(b[i].at, from_b), a[i] = run_at<kWidth>(from_a);
      from_a += kStep * a_stride;
      from_b += kStep * b_stride;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      for (int j = 0; j < kWidth; ++j) sum = fmaf(a[i].at[j], b[i].at[j], sum);
    }
  }

  sum = sum_over_warp<at_most(kLanes, kWarp)>(sum);
  if constexpr (kLanes > kWarp) {
    __shared__ float warp_sums[kCols][kLanes / kWarp];
    if (lane % kWarp == 0) warp_sums[col][lane / kWarp] = sum;
    __syncthreads();
    for (int warp = 1; warp < kLanes / kWarp; ++warp) sum += warp_sums[col][warp];
  }
  if (lane == 0) store_result<Activate>(p, 0, col, sum);
}

// Returns to lane i the warp's total of values[i]. At each step a lane hands half of its values to
// a partner, so 32 totals take 31 shuffles.
__device__ __forceinline__ float total_for_each_lane(float (&values)[kWarp]) {
#pragma unroll
  for (int half = kWarp / 2; half > 0; half /= 2) {
    const bool upper = threadIdx.x & half;
#pragma unroll
    for (int i = 0; i < kWarp / 2; ++i) {
      if (i >= half) continue;
      const float kept = upper ? values[half + i] : values[i];
      values[i] = kept + __shfl_xor_sync(~0u, upper ? values[i] : values[half + i], half);
    }
  }
  return values[0];
}

// The whole block runs down the same few columns, so memory is read in long runs; A comes from L1.
// Past the edge, the last row or column is read again, and its sums are dropped.
template <int kRows, int kCols, int kDepth>
__global__ void __launch_bounds__(kSeveralRowsThreads, 4)
    gemv_several_rows(Problem whole, Scheduler scheduler, bool streams) {
  constexpr int kStep = kSeveralRowsThreads * 4, kLoads = kDepth / kStep;
  static_assert(kRows * kCols == kWarp);
  const Problem p = scheduler.corner(blockIdx.x).of(whole);
  const CachePolicy policy(streams);
  const int last_row = at_most(p.m, kRows) - 1, last_col = at_most(p.n, kCols) - 1;

  float sums[kRows * kCols] = {};
  for (int64_t k = threadIdx.x * 4; k < p.k; k += kDepth) {
    const int left = at_most(p.k - k, kDepth);
    Run<4> b[kLoads][kCols] = {};
    const float* from_b = p.b.data + k;
#pragma unroll
    for (int col = 0; col < kCols; ++col) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (i * kStep < left) policy.read(b[i][col].at, from_b + i * kStep);
      }
      if (col < last_col) from_b += p.b.col_stride;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (i * kStep >= left) break;
      const float* from_a = p.a.data + k + i * kStep;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const Run<4> a = run_at<4>(from_a);
        if (row < last_row) from_a += p.a.row_stride;
        for (int col = 0; col < kCols; ++col) {
          float& sum = sums[row * kCols + col];
          for (int j = 0; j < 4; ++j) sum = fmaf(a.at[j], b[i][col].at[j], sum);
        }
      }
    }
  }

  __shared__ float warp_sums[kSeveralRowsThreads];
  warp_sums[threadIdx.x] = total_for_each_lane(sums);
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  float sum = 0;
  for (int first = 0; first < kSeveralRowsThreads; first += kWarp)
    sum += warp_sums[first + threadIdx.x];
  store_result<Activate>(p, threadIdx.x / kCols, threadIdx.x % kCols, sum);
}

// Neighbouring threads run along a row of B, and groups of them take turns with the rows.
template <int kCols, int kDepth, int kWidth>
__global__ void __launch_bounds__(kThreads, along_rows_resident(kCols))
    gemv_along_rows(Problem whole, Scheduler scheduler, bool streams) {
  constexpr int kLanes = kCols / kWidth, kGroups = kThreads / kLanes;
  constexpr int kLoads = at_most(kDepth / kGroups, 16);
  const Problem p = scheduler.corner(blockIdx.x).of(whole);
  const CachePolicy policy(streams);
  const int col = threadIdx.x % kLanes * kWidth, group = threadIdx.x / kLanes;

  Run<kWidth> sums = {};
  for (int64_t k = group; k < p.k && col < p.n; k += kLoads * kGroups) {
    const int left = at_most(p.k - k, kLoads * kGroups);
    const float *from_a = &p.a(0, k), *from_b = &p.b(k, col);
    float a[kLoads] = {};
    Run<kWidth> b[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (i * kGroups < left) policy.read(b[i].at, from_b), a[i] = *from_a;
      from_a += kGroups * p.a.col_stride;
      from_b += kGroups * p.b.row_stride;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      for (int j = 0; j < kWidth; ++j) sums.at[j] = fmaf(a[i], b[i].at[j], sums.at[j]);
    }
  }

  __shared__ Run<kWidth> group_sums[kGroups][kLanes];
  group_sums[group][col / kWidth] = sums;
  __syncthreads();
  if (threadIdx.x >= kCols) return;
  float sum = 0;
  for (const auto& row : group_sums) sum += row[threadIdx.x / kWidth].at[threadIdx.x % kWidth];
  store_result<Activate>(p, 0, threadIdx.x, sum);
}

using Gemv = void (*)(Problem, Scheduler, bool);

template <const Tile& kTile>
Gemv down_columns(const Problem& p) {
  return is_aligned_along_k(p) ? gemv_down_columns<kTile.n, kTile.k, 4>
                               : gemv_down_columns<kTile.n, kTile.k, 1>;
}

template <const Tile& kTile>
Gemv along_rows(const Problem& p) {
  return is_aligned_across_k(p) ? gemv_along_rows<kTile.n, kTile.k, 4>
                                : gemv_along_rows<kTile.n, kTile.k, 1>;
}

}  // namespace

void launch_gemv(const Problem& p, const Context& context) {
  const Tile& tile = context.tile;
  const auto run = [&](Gemv kernel, int threads = kThreads) {
    const Scheduler scheduler(p, context);
    // Pushing other data out of L2 would cost so short a kernel a tenth of its time.
    const bool streams = streams_b(p, context, /*share_of_l2=*/1 / 3.0);
    launch(kernel, {scheduler.tiles(), dim3(threads)}, context, p, scheduler, streams);
  };
  if (tile == kDownTwoColumns) return run(down_columns<kDownTwoColumns>(p));
  if (tile == kDownManyColumns) return run(down_columns<kDownManyColumns>(p));
  if (tile == kAlongShortRows) return run(along_rows<kAlongShortRows>(p));
  if (tile == kAlongRows) return run(along_rows<kAlongRows>(p));
  if (tile == kAlongLongRows) return run(along_rows<kAlongLongRows>(p));
  if (tile == kSeveralRows) {
    return run(gemv_several_rows<kSeveralRows.m, kSeveralRows.n, kSeveralRows.k>,
               kSeveralRowsThreads);
  }
  launch_staged<kStagedRowShapes>(p, context);
}

}  // namespace sgemm
