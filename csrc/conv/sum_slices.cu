// The totals of the weight's slices of K: first their guard and, after the repair, their sums in a
// fixed order, each put where the weight keeps it.
#include "conv/products.cuh"

namespace sgemm::conv {
namespace {

constexpr int kThreads = 256, kRowsInBlock = kThreads / kTile;

// A total that tiny entries may have spoilt goes to the repair in every slice.
__global__ void __launch_bounds__(kThreads)
    guard_totals(const __grid_constant__ WeightSums product) {
  let_next_kernel_start();
  const unsigned slices = product.tiles.slices(), blocks = product.tile_rows / kRowsInBlock;
  const unsigned in_slice = product.tiles.tiles() / (product.groups * slices);
  const unsigned index = blockIdx.x / blocks;
  const unsigned first_tile = index / in_slice * slices * in_slice + index % in_slice;
  const TileCorner at = product.tiles.corner(first_tile);
  wait_for_previous_kernel();
  const Line row = product.total_row(at, blockIdx.x % blocks * kRowsInBlock + threadIdx.x / kTile),
             col = product.total_col(at, threadIdx.x % kTile);
  const float floor = row.scale.floor + col.scale.floor;
  const bool is_safe = floor <= 0 || !product.bounds().hold(row.place, col.place);
  bool fails = false;
  if (!is_safe) {
    float* partials = product.results(at) + (row.place.offset + col.place.offset);
    const int64_t area = int64_t{product.rows()} * product.cols;
    float total = 0;
#pragma unroll 8
    for (unsigned slice = 0; slice < slices; ++slice) total += partials[slice * area];
    fails = !(fabsf(total) >= fp16x3::unscaled(floor, row.scale, col.scale));
    for (unsigned slice = 0; fails && slice < slices; ++slice) {
      partials[slice * area] = __uint_as_float(kFailed);
    }
  }
  if (!__syncthreads_or(fails)) return;
  for (unsigned slice = threadIdx.x; slice < slices; slice += kThreads) {
    product.tiles.failures[first_tile + slice * in_slice] = 1;
  }
}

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

void launch_guard_totals(const WeightSums& product, const Context& context) {
  const int64_t tiles = product.tiles.tiles() / product.tiles.slices();
  launch(guard_totals, starting_early({tiles * product.tile_rows / kRowsInBlock, kThreads}),
         context, product);
}

void launch_sum_slices(const WeightSums& product, bool adds, const Context& context) {
  const int64_t entries = int64_t{product.groups} * product.rows() * product.cols;
  launch(sum_slices, starting_early({ceil_div(entries, kThreads), kThreads}), context, product,
         adds);
}

}  // namespace sgemm::conv
