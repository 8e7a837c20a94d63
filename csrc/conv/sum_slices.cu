// Adds up the weight's slices of K in a fixed order, and puts each sum where the weight keeps it.
#include "conv/products.cuh"

namespace sgemm::conv {
namespace {

// A thread takes one column of a few rows, so that it has several reads in flight.
constexpr int kThreads = 128, kRows = 4;

__global__ void __launch_bounds__(kThreads)
    sum_slices(const __grid_constant__ WeightSums product, bool adds) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const unsigned index = blockIdx.x * kThreads + threadIdx.x, col = index % product.cols;
  const unsigned bands = ceil_div(product.rows(), kRows), band = index / product.cols;
  const unsigned group = band / bands, first = band % bands * kRows;
  const auto [shift, channel] = product.column_at(col);
  if (group >= product.groups || !product.weight.entry(0, shift, channel)) return;

  const unsigned slices = product.tiles.slices(), area = product.rows() * product.cols;
  const float* partials = product.partials + int64_t{group} * slices * area + col;
  float sums[kRows] = {};
#pragma unroll 8
  for (unsigned slice = 0; slice < slices; ++slice, partials += area) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      sums[i] += partials[min(first + i, product.rows() - 1) * product.cols];
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    float* result =
        product.weight.entry(group, (first + i) * product.shifts.count + shift, channel);
    if (result) *result = adds ? *result + sums[i] : sums[i];
  }
}

}  // namespace

void launch_sum_slices(const WeightSums& product, bool adds, const Context& context) {
  const int64_t threads = int64_t{product.groups} * ceil_div(product.rows(), kRows) * product.cols;
  launch(sum_slices, early_grid(ceil_div(threads, kThreads), kThreads), context, product, adds);
}

}  // namespace sgemm::conv
