// Adds up the weight's slices of K in a fixed order, and puts each sum where the weight keeps it.
#include "conv/products.cuh"

namespace sgemm::conv {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    sum_slices(const __grid_constant__ WeightSums product, bool adds) {
  let_next_kernel_start();
  const unsigned area = product.rows() * product.cols, index = blockIdx.x * kThreads + threadIdx.x;
  const unsigned group = index / area, inside = index % area;
  if (group >= product.groups) return;
  const auto [shift, channel] = product.column_at(inside % product.cols);
  const unsigned point = inside / product.cols * product.shifts.count + shift;
  float* result = product.weight.entry(group, point, channel);
  if (!result) return;
  wait_for_previous_kernel();
  const int slices = product.tiles.slices();
  const float* partials = product.partials + int64_t{group} * slices * area + inside;
  float sum = 0;
#pragma unroll 8
  for (int slice = 0; slice < slices; ++slice) sum += partials[int64_t{slice} * area];
  *result = adds ? *result + sum : sum;
}

}  // namespace

void launch_sum_slices(const WeightSums& product, bool adds, const Context& context) {
  const int64_t entries = int64_t{product.groups} * product.rows() * product.cols;
  launch(sum_slices, starting_early({ceil_div(entries, kThreads), kThreads}), context, product,
         adds);
}

}  // namespace sgemm::conv
