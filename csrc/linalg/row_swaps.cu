// Swaps must be made in order, but many of them together only move some rows. Both kernels first
// find where each row's entries come from, and then move them in all their columns.
#include "linalg/panels.h"
#include "ptx/async_copy.cuh"
#include "ptx/grid_dependency.cuh"
#include "runtime/launch.cuh"

namespace sgemm::linalg {
namespace {

constexpr int kMostSwaps = 256, kColumnsAtOnce = 8;

struct Storage {
  int partner[kMostSwaps];
};

// The columns of one block.
struct Strip {
  Output x;
  const int* pivots;
  int cols;
  int64_t rows;

  __device__ __forceinline__ Strip(const RowSwaps& s, int block_columns) : rows(s.rows) {
    const unsigned strips = ceil_div(s.columns, block_columns), matrix = blockIdx.x / strips;
    const int64_t first_col = int64_t{blockIdx.x % strips} * block_columns;
    x = s.x.from(matrix, 0, first_col);
    pivots = s.pivots.data + matrix * s.pivots.batch_stride;
    cols = at_most(s.columns - first_col, block_columns);
  }

  __device__ __forceinline__ int partner_of(int row) const {
    const unsigned other = pivots[row] - 1u;
    return other < rows ? other : row;
  }
};

// Each thread takes one of the rows that a run of swaps touches, and follows them backward.
__global__ void __launch_bounds__(2 * kMostSwaps) swap_rows(RowSwaps s, int block_columns) {
  int* const partner = dynamic_shared<Storage>().partner;
  const Strip strip(s, block_columns);
  const Output x = strip.x;
  const int cols = strip.cols, thread = threadIdx.x;
  const int direction = s.is_backward ? -1 : 1, swaps = s.end - s.first;

  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int done = 0; done < swaps; done += kMostSwaps) {
    const int count = min(swaps - done, kMostSwaps);
    const int first = (s.is_backward ? s.end - 1 : s.first) + direction * done;
    const int own = first + direction * (thread < count ? thread : thread - count);
    if (thread < count) partner[thread] = strip.partner_of(own);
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

using RowIndex = uint16_t;  // no longer column fits
constexpr int kColumnThreads = 512;

// Many swaps would fetch each sector of a column from memory many times. Here the whole column
// passes through shared memory once.
__global__ void __launch_bounds__(kColumnThreads) permute_columns(RowSwaps s, int block_columns) {
  const int rows = s.rows, swaps = s.end - s.first;
  float* const column = &dynamic_shared<float>();
  RowIndex* const source = reinterpret_cast<RowIndex*>(column + rows);
  const Strip strip(s, block_columns);
  const auto for_each = [](int count, auto visit) {
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += kColumnThreads) visit(i);
  };
  const auto step_at = [&](int i) -> int { return s.is_backward ? s.end - 1 - i : s.first + i; };

  wait_for_previous_kernel();
  let_next_kernel_start();
  int* const partner = reinterpret_cast<int*>(column);
  for_each(rows, [&](int row) { source[row] = row; });
  for_each(swaps, [&](int i) { partner[i] = strip.partner_of(step_at(i)); });
  __syncthreads();
  if (threadIdx.x == 0) {
#pragma unroll 8
    for (int i = 0, other = partner[0]; i < swaps; ++i) {
      const int next = partner[i + 1 < swaps ? i + 1 : i];
      const RowIndex first = source[step_at(i)], second = source[other];
      source[step_at(i)] = second, source[other] = first, other = next;
    }
  }
  for (int col = 0; col < strip.cols; ++col) {
    float* const x = &strip.x(0, col);
    __syncthreads();
    for_each(rows, [&](int row) {
      if (source[row] != row) copy_async<1>(column + row, x + row, 1);
    });
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    for_each(rows, [&](int row) {
      if (source[row] != row) x[row] = column[source[row]];
    });
  }
}

}  // namespace

void launch_row_swaps(const RowSwaps& s, const Context& context) {
  const Device& device = context.device;
  const int64_t swaps = s.end - s.first;
  const size_t column_bytes = s.rows * (sizeof(float) + sizeof(RowIndex));
  const bool by_columns = s.x.row_stride == 1 && swaps > kMostSwaps && 16 * swaps >= s.rows &&
                          s.batch * s.rows * s.columns * sizeof(float) > device.l2_bytes / 2 &&
                          column_bytes <= device.shared_per_block;
  // Every block follows the swaps for itself, so there are no more blocks than fill the GPU.
  const int resident =
      by_columns ? std::clamp<int>(device.shared_per_block / column_bytes, 1, 4) : 2;
  const int64_t strips = ceil_div(resident * device.sm_count, s.batch);
  const int block_columns = round_up(ceil_div(s.columns, strips), by_columns ? 1 : kColumnsAtOnce);
  const int64_t blocks = s.batch * ceil_div(s.columns, block_columns);
  const unsigned threads = round_up(2 * at_most(swaps, kMostSwaps), 32);
  const Grid grid = by_columns ? Grid{blocks, kColumnThreads, column_bytes}
                               : Grid{blocks, threads, sizeof(Storage)};
  launch(by_columns ? permute_columns : swap_rows, starting_early(grid), context, s, block_columns);
}

}  // namespace sgemm::linalg
