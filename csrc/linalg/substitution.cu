// Solves a leaf by substitution: inverting its diagonal blocks would lose accuracy.
//
// A thread block takes 32 right-hand sides, and each of its warps 32 rows. In step j, warp j solves
// its rows, and the later warps then sum up what those contribute to theirs.
#include "linalg/block.cuh"
#include "linalg/linalg.h"
#include "ptx/grid_dependency.cuh"
#include "runtime/launch.cuh"

namespace sgemm::linalg {
namespace {

constexpr int kMostWarps = kLeafOrder / kSide;

struct WarpStorage {
  Block x;
  Block columns[2];  // of the warp's rows of the triangle: this step's, and the next one's
};
static_assert(kMostWarps * sizeof(WarpStorage) <= kMostSharedBytes);
static_assert(kMostWarps / 2 * sizeof(WarpStorage) <= kSharedBytesOfHalfLeaf);

__global__ void __launch_bounds__(kLeafOrder, 2) solve_lower(System s) {
  WarpStorage* const storage = &dynamic_shared<WarpStorage>();
  const int warp = warp_index(), steps = blockDim.x / kSide;
  WarpStorage& own = storage[warp];
  const unsigned strips = ceil_div(s.columns, kSide), matrix = blockIdx.x / strips;
  const int64_t first_col = int64_t{blockIdx.x % strips} * kSide;
  const int rows = at_most(s.order - warp * kSide, kSide);
  const int cols = at_most(s.columns - first_col, kSide);
  const Output x = s.x.from(matrix, warp * kSide, first_col);
  const auto fetch_columns = [&](int step) {
    const Input from = s.triangle.from(matrix, warp * kSide, step * kSide).transposed();
    load_async(own.columns[step % 2], from, step == warp ? rows : kSide, rows);
    commit_copies();
  };

  wait_for_previous_kernel();
  let_next_kernel_start();
  load_async(own.x, x, rows, cols);
  fetch_columns(0);
  BlockSum earlier_rows;
  for (int step = 0; step < steps; ++step) {
    if (warp == step) {
      wait_for_copies<0>();
      __syncwarp();
      earlier_rows.subtract_from(own.x);
      __syncwarp();
      substitute(own.x, own.columns[step % 2], s.has_unit_diagonal);
    } else if (warp > step) {
      fetch_columns(step + 1);
      wait_for_copies<1>();
    }
    __syncthreads();
    if (warp == step) {
      store(own.x, x, rows, cols);
    } else if (warp > step) {
      earlier_rows.add_product(own.columns[step % 2], storage[step].x);
      __syncwarp();
    }
  }
}

// An upper system is a lower one with its rows and columns in reverse order.
System reversed(System s) {
  s.triangle = s.triangle.from(0, s.order - 1, s.order - 1);
  s.x = s.x.from(0, s.order - 1, 0);
  s.triangle.row_stride *= -1, s.triangle.col_stride *= -1, s.x.row_stride *= -1;
  s.is_upper = !s.is_upper;
  return s;
}

}  // namespace

void launch_substitution(const System& s, const Context& context) {
  const unsigned warps = ceil_div(s.order, kSide);
  const Grid grid{s.batch * ceil_div(s.columns, kSide), warps * kSide, warps * sizeof(WarpStorage)};
  launch(solve_lower, starting_early(grid), context, s.is_upper ? reversed(s) : s);
}

}  // namespace sgemm::linalg
