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
static_assert(blocks_in_triangle(kMostSteps / 2) * sizeof(Block) <= kSharedBytesOfHalfLeaf);

struct BlockIndex {
  int row, col;  // in blocks
};

// The inverse of blocks_in_triangle(row) + col.
__device__ __forceinline__ BlockIndex block_at(int index) {
  int row = 0;
  while (index > row) index -= ++row;
  return {row, index};
}

// `columns` holds the block transposed, and each lane one of its rows. Returns how many columns
// come before the first pivot that is not positive.
//
// From there on, pivots count as infinite. That gives columns of zeros, where NaN would send all
// the later products to their slow repair. The factorisation's last step writes the NaN.
__device__ __forceinline__ int factor_block(Block& columns, bool has_failed) {
  const int lane = lane_index();
  float row[kSide];
#pragma unroll
  for (int k = 0; k < kSide; ++k) row[k] = k <= lane ? columns.at[k][lane] : 0;
  int good_columns = 0;
  float pivot = __shfl_sync(kAllLanes, row[0], 0);
#pragma unroll
  for (int k = 0; k < kSide; ++k) {
    has_failed |= !(pivot > 0);
    good_columns += !has_failed;
    const Root root = root_of(has_failed ? INFINITY : pivot);
    const float entry = row[k] * root.reciprocal;
    // The next pivot need not wait for shared memory.
    if (k + 1 < kSide) pivot = __shfl_sync(kAllLanes, fmaf(-entry, entry, row[k + 1]), k + 1);
    columns.at[k][lane] = lane == k ? root.value : entry;
    __syncwarp();
    eliminate(row, entry, columns, k);
  }
  return good_columns;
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
    const auto [row, col] = block_at(index);
    load_async(blocks[index], in_memory(row, col), order - col * kSide, order - row * kSide);
  }
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();

  const bool failed_earlier = warp == 0 && f.info[blockIdx.x] != 0;
  int good_columns = 0;
  for (int step = 0; step < steps; ++step) {
    const int updates = step == 0 ? 0 : warp == 0 ? 1 : blocks_in_triangle(steps - step);
    for (int index = warp; index < updates; index += kWarps - 1) {
      const BlockIndex place = block_at(index);
      const int row = step + place.row, col = step + place.col;
      BlockSum sum;
      sum.add_product(block(col, step - 1), block(row, step - 1));
      sum.subtract_from(block(row, col));
    }
    if (warp == 0) {
      __syncwarp();
      good_columns +=
          factor_block(block(step, step), failed_earlier || good_columns < step * kSide);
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
  if (threadIdx.x == 0 && good_columns < order && !failed_earlier) {
    f.info[blockIdx.x] = f.first_row + good_columns + 1;
  }
}

}  // namespace

void launch_cholesky(const Factoring& f, const Context& context) {
  const Grid grid{f.batch, kWarps * kSide,
                  blocks_in_triangle(ceil_div(f.order, kSide)) * sizeof(Block)};
  launch(factor_leaf, starting_early(grid), context, f);
}

}  // namespace sgemm::linalg
