#include "gemm/real_forms.h"
#include "runtime/launch.cuh"

namespace sgemm {
namespace {

constexpr int kThreads = 256, kInFlight = 4;  // loads of each thread

__device__ __forceinline__ float2& pair_at(float& first) {
  return reinterpret_cast<float2&>(first);
}

// threadIdx.y picks a row, which counts through the whole batch.
template <bool kMakesBlocks>
__global__ void __launch_bounds__(kThreads) complex_blocks(ComplexBlocks p, unsigned across) {
  const int64_t row = int64_t{blockIdx.x / across} * blockDim.y + threadIdx.y;
  if (row >= p.batch * p.rows) return;
  const Output entries = p.entries.from(row / p.rows, row % p.rows, 0);
  float *const upper = p.blocks + 4 * row * p.cols, *const lower = upper + 2 * p.cols;
  const auto for_each_col = [&](auto visit) {
    int64_t col = int64_t{blockIdx.x % across} * kInFlight * blockDim.x + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, col += blockDim.x) {
      if (col < p.cols) visit(i, pair_at(entries(0, col)), 2 * col);
    }
  };
  float2 x[kInFlight], y[kInFlight];
  if constexpr (kMakesBlocks) {
    for_each_col([&](int i, float2& entry, int64_t) { x[i] = entry; });
    for_each_col([&](int i, float2&, int64_t at) {
      pair_at(upper[at]) = {x[i].x, p.c * x[i].y};
      pair_at(lower[at]) = {-p.t * p.c * x[i].y, p.t * x[i].x};
    });
  } else {
    for_each_col(
        [&](int i, float2&, int64_t at) { x[i] = pair_at(upper[at]), y[i] = pair_at(lower[at]); });
    for_each_col([&](int i, float2& entry, int64_t) {
      entry = {x[i].x + p.t * y[i].y, p.c * (x[i].y - p.t * y[i].x)};
    });
  }
}

// threadIdx.y picks a point. Its norm is rounded only once.
__global__ void __launch_bounds__(kThreads) lift(Lift p) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, width = Lift::width(p.cols);
  const bool exists = row < p.batch * p.rows;
  const Input point = p.points.from(row / p.rows, row % p.rows, 0);
  float* const lifted = p.lifted + row * width;
  double norm = 0;
  for (int64_t col = threadIdx.x; exists && col < p.cols; col += kInFlight * blockDim.x) {
    float x[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      x[i] = col + i * blockDim.x < p.cols ? point(0, col + i * blockDim.x) : 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      norm += double{x[i]} * x[i];
      if (col + i * blockDim.x < p.cols)
        lifted[col + i * blockDim.x] = p.is_left ? -2 * x[i] : x[i];
    }
  }
  for (int lanes = blockDim.x / 2; lanes > 0; lanes /= 2) norm += __shfl_xor_sync(~0u, norm, lanes);
  for (int64_t extra = threadIdx.x; exists && p.cols + extra < width; extra += blockDim.x)
    lifted[p.cols + extra] = extra > 1 ? 0 : extra == p.is_left ? 1 : static_cast<float>(norm);
}

// As few threads along a row as cover it at once. Eight of them fill a sector.
dim3 threads_for(int64_t cols, int most_along) {
  int along = 1;
  while (along < most_along && along * (along < 8 ? 1 : kInFlight) < cols) along *= 2;
  return dim3(along, kThreads / along);
}

}  // namespace

void launch_complex_blocks(const ComplexBlocks& p, const Context& context) {
  const dim3 threads = threads_for(p.cols, kThreads);
  const int64_t across = ceil_div(p.cols, kInFlight * threads.x);
  launch(p.makes_blocks ? complex_blocks<true> : complex_blocks<false>,
         {across * ceil_div(p.batch * p.rows, threads.y), threads}, context, p, across);
}

void launch_lift(const Lift& p, const Context& context) {
  const dim3 threads = threads_for(p.cols, 32);
  launch(lift, {ceil_div(p.batch * p.rows, threads.y), threads}, context, p);
}

}  // namespace sgemm
