// The second half of split-K. The order of summation is fixed, so the bits repeat.
#include "gemm/sum_slices.h"

#include "core/reshape.h"
#include "kit/copy/vector_access.cuh"
#include "kit/epilogue.cuh"
#include "ptx/grid_dependency.cuh"
#include "runtime/launch.cuh"

namespace sgemm {
namespace {

constexpr int kThreads = 256;

// threadIdx.x picks an entry, and threadIdx.y a share of its slices.
__global__ void __launch_bounds__(kThreads)
    sum_slices(Problem p, const float* partials, int k_slices) {
  __shared__ float shares[kThreads];
  const int64_t area = p.m * p.n, entries = p.batch * area;
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  wait_for_previous_kernel();
  for (int64_t first = int64_t{blockIdx.x} * blockDim.x; first < entries; first += step) {
    const int64_t entry = first + threadIdx.x, matrix = entry / area, inside = entry % area;
    float sum = 0;
    if (entry < entries) {
#pragma unroll 8
      for (int slice = threadIdx.y; slice < k_slices; slice += blockDim.y) {
        sum += partials[(matrix * k_slices + slice) * area + inside];
      }
    }
    if (blockDim.y > 1) {
      __syncthreads();
      shares[threadIdx.y * blockDim.x + threadIdx.x] = sum;
      __syncthreads();
      if (threadIdx.y > 0) continue;
      for (unsigned y = 1; y < blockDim.y; ++y) sum += shares[y * blockDim.x + threadIdx.x];
    }
    if (entry < entries) {
      store_result<Activate>(p.from(matrix, 0, 0), inside / p.n, inside % p.n, sum);
    }
  }
}

// The same sums, four to a thread, for few slices of a result that takes_vector_stores().
__global__ void __launch_bounds__(kThreads)
    sum_slices_by_fours(Problem p, const float* partials, int k_slices) {
  const int64_t area = p.m * p.n, entry = 4 * (int64_t{blockIdx.x} * kThreads + threadIdx.x);
  const int64_t matrix = entry / area, inside = entry % area;
  if (matrix >= p.batch) return;
  const Problem own = p.from(matrix, inside / p.n, inside % p.n);
  wait_for_previous_kernel();
  const float4 addends = p.beta == 0 ? float4{} : four_at(own.c(0, 0));
  float4 sums{};
#pragma unroll 4
  for (int slice = 0; slice < k_slices; ++slice) {
    const float4 x = four_at(partials[(matrix * k_slices + slice) * area + inside]);
    sums.x += x.x, sums.y += x.y, sums.z += x.z, sums.w += x.w;
  }
  four_at(own.d(0, 0)) = finish<Activate>(p, sums, addends);
}

}  // namespace

void launch_sum_slices(const Problem& problem, const float* partials, int k_slices,
                       const Context& context) {
  Problem p = problem;
  if (k_slices == 0) p.alpha = 0;  // an infinite alpha times the empty sum must not make NaN
  const int shares = threads_for_each_sum(k_slices);
  const int width = kThreads / shares;
  const int64_t blocks = ceil_div(p.batch * p.m * p.n, width);
  const bool by_fours =
      shares == 1 && blocks >= 4 * context.device.sm_count && takes_vector_stores(p);
  const Grid grid{by_fours ? ceil_div(blocks, 4) : at_most(blocks, 1 << 20), dim3(width, shares)};
  launch(by_fours ? sum_slices_by_fours : sum_slices, starting_early(grid), context, p, partials,
         k_slices);
}

}  // namespace sgemm
