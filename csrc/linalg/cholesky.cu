// Factors a leaf in the shared memory of one thread block, 32 columns at a time.
//
// In each step, warp 0 updates and factors the diagonal block while the others update the rest.
// Then a warp for each block below the diagonal solves it.
#include "linalg/block.cuh"
#include "linalg/linalg.h"
#include "ptx/grid_dependency.cuh"
#include "runtime/launch.cuh"

namespace sgemm::linalg {
namespace {

constexpr int kMostSteps = kLeafOrder / kSide, kWarps = 2 * kMostSteps;

SGEMM_HOST_DEVICE constexpr int blocks_in_triangle(int side) { return side * (side + 1) / 2; }
static_assert(blocks_in_triangle(kMostSteps) * sizeof(Block) <= kMostSharedBytes);

struct Place {
  int row, col;  // in blocks
};

// The inverse of blocks_in_triangle(row) + col.
__device__ __forceinline__ Place place_of(int index) {
  int row = 0;
  while (index > row) index -= ++row;
  return {row, index};
}

// `columns` holds the block transposed, and each lane one of its rows. Returns the first column
// whose pivot is not positive, or kSide.
__device__ __forceinline__ int factor_block(Block& columns) {
  const int lane = lane_index();
  float row[kSide];
#pragma unroll
  for (int k = 0; k < kSide; ++k) row[k] = k <= lane ? columns.at[k][lane] : 0;
  int first_bad = kSide;
  float pivot = __shfl_sync(kAllLanes, row[0], 0);
#pragma unroll
  for (int k = 0; k < kSide; ++k) {
    if (!(pivot > 0)) first_bad = min(first_bad, k);
    const float root = sqrtf(pivot), entry = row[k] * (1 / root);
    columns.at[k][lane] = lane == k ? root : entry;
    // The next pivot need not wait for shared memory.
    if (k + 1 < kSide) pivot = __shfl_sync(kAllLanes, fmaf(-entry, entry, row[k + 1]), k + 1);
    __syncwarp();
    eliminate(row, entry, columns, k);
  }
  return first_bad;
}

__global__ void __launch_bounds__(kWarps* kSide) factor_leaf(Factoring f) {
  Block* const blocks = &dynamic_shared<Block>();
  const int warp = warp_index(), order = f.order, steps = ceil_div(order, kSide);
  const auto block = [&](int row, int col) -> Block& {
    return blocks[blocks_in_triangle(row) + col];
  };
  const auto in_memory = [&](int row, int col) {
    return f.matrix.from(blockIdx.x, row * kSide, col * kSide).transposed();
  };
  const auto save = [&](int row, int col) {
    store(block(row, col), in_memory(row, col), order - col * kSide, order - row * kSide);
  };

  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int index = warp; index < blocks_in_triangle(steps); index += kWarps) {
    const auto [row, col] = place_of(index);
    load_async(blocks[index], in_memory(row, col), order - col * kSide, order - row * kSide);
  }
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();

  int first_bad = order;
  for (int step = 0; step < steps; ++step) {
    const int updates = step == 0 ? 0 : warp == 0 ? 1 : blocks_in_triangle(steps - step);
    for (int index = warp; index < updates; index += kWarps - 1) {
      const Place place = place_of(index);
      const int row = step + place.row, col = step + place.col;
      subtract_product(block(row, col), block(col, step - 1), block(row, step - 1));
    }
    if (warp == 0) {
      __syncwarp();
      const int bad = factor_block(block(step, step));
      if (bad < kSide) first_bad = min(first_bad, step * kSide + bad);
    }
    __syncthreads();
    if (warp < kMostSteps) {
      const int row = step + 1 + warp;
      if (row < steps) substitute(block(row, step), block(step, step), false);
    } else if (step > 0) {  // the idle warps store the columns of the step before
      const int row = step - 1 + warp - kMostSteps;
      if (row < steps) save(row, step - 1);
    }
    __syncthreads();
  }
  if (warp == 0) save(steps - 1, steps - 1);
  if (threadIdx.x == 0 && first_bad < order && f.info[blockIdx.x] == 0) {
    f.info[blockIdx.x] = f.first_row + first_bad + 1;
  }
}

}  // namespace

void launch_cholesky(const Factoring& f, const Context& context) {
  Grid grid{f.batch, kWarps * kSide, blocks_in_triangle(ceil_div(f.order, kSide)) * sizeof(Block)};
  grid.starts_early = true;
  launch(factor_leaf, grid, context, f);
}

}  // namespace sgemm::linalg
