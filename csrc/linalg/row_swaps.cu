// Swaps must be made in order, but many of them together only move some rows. So each thread takes
// one of the rows that they touch, follows the swaps backward to find what ends up there, and then
// moves that entry in each of the block's columns.
#include "linalg/panels.h"
#include "ptx/grid_dependency.cuh"
#include "runtime/launch.cuh"

namespace sgemm::linalg {
namespace {

constexpr int kMostSwaps = 256, kColumnsAtOnce = 8;

struct Storage {
  int partner[kMostSwaps];
};

__global__ void __launch_bounds__(2 * kMostSwaps) swap_rows(RowSwaps s, int block_columns) {
  int* const partner = dynamic_shared<Storage>().partner;
  const unsigned strips = ceil_div(s.columns, block_columns), matrix = blockIdx.x / strips;
  const int64_t first_col = int64_t{blockIdx.x % strips} * block_columns;
  const int cols = at_most(s.columns - first_col, block_columns), thread = threadIdx.x;
  const Output x = s.x.from(matrix, 0, first_col);
  const int* const pivots = s.pivots.data + matrix * s.pivots.batch_stride;
  const int direction = s.is_backward ? -1 : 1, swaps = s.end - s.first;

  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int done = 0; done < swaps; done += kMostSwaps) {
    const int count = min(swaps - done, kMostSwaps);
    const int first = (s.is_backward ? s.end - 1 : s.first) + direction * done;
    const int own = first + direction * (thread < count ? thread : thread - count);
    if (thread < count) {
      const unsigned other = pivots[own] - 1u;
      partner[thread] = other < s.rows ? other : own;
    }
    __syncthreads();
    const int to = thread < count ? own : thread < 2 * count ? partner[thread - count] : -1;
    int from = to;
#pragma unroll 8
    for (int i = count - 1; i >= 0; --i) {
      const int row = first + direction * i, other = partner[i];
      from = from == row ? other : from == other ? row : from;
    }
    // Threads that have the same row write the same values.
    for (int col = 0; col < cols; col += kColumnsAtOnce) {
      const int moved = from == to ? 0 : cols - col;
      float values[kColumnsAtOnce];
#pragma unroll
      for (int j = 0; j < kColumnsAtOnce; ++j) values[j] = j < moved ? x(from, col + j) : 0;
      __syncthreads();
#pragma unroll
      for (int j = 0; j < kColumnsAtOnce; ++j) {
        if (j < moved) x(to, col + j) = values[j];
      }
    }
  }
}

}  // namespace

void launch_row_swaps(const RowSwaps& s, const Context& context) {
  // Every block follows the swaps for itself, so there are no more blocks than fill the GPU.
  const int64_t strips = ceil_div(2 * context.device.sm_count, s.batch);
  const int block_columns = round_up(ceil_div(s.columns, strips), kColumnsAtOnce);
  const unsigned threads = round_up(2 * at_most(s.end - s.first, kMostSwaps), 32);
  const Grid grid{s.batch * ceil_div(s.columns, block_columns), threads, sizeof(Storage)};
  launch(swap_rows, starting_early(grid), context, s, block_columns);
}

}  // namespace sgemm::linalg
