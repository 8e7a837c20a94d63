// Copies a matrix or a triangle between any two layouts. Each warp passes one block through shared
// memory, so that both sides are coalesced.
#include <cmath>

#include "linalg/block.cuh"
#include "linalg/linalg.h"
#include "runtime/launch.cuh"

namespace sgemm::linalg {
namespace {

constexpr int kWarps = 4;

__global__ void __launch_bounds__(kWarps* kSide) copy_part(Copy c) {
  Block& block = (&dynamic_shared<Block>())[warp_index()];
  const unsigned down = ceil_div(c.rows, kWarps * kSide), across = ceil_div(c.cols, kSide);
  const unsigned matrix = blockIdx.x / down / across;
  const int64_t first_row = (int64_t{blockIdx.x % down} * kWarps + warp_index()) * kSide;
  const int64_t first_col = int64_t{blockIdx.x / down % across} * kSide;
  if (first_row >= c.rows) return;
  const int rows = at_most(c.rows - first_row, kSide), cols = at_most(c.cols - first_col, kSide);
  if (const int failed = c.info && first_row >= first_col ? c.info[matrix] : 0) {
    for_each_entry(c.to.from(matrix, first_row, first_col), [&](int row, int col, float* entry) {
      const bool is_lower = row < rows && col < cols && first_row + row >= first_col + col;
      if (is_lower && first_col + col + 1 >= failed) *entry = NAN;
    });
  }
  if ((c.part == Part::kLower && first_row < first_col) ||
      (c.part == Part::kAboveDiagonal && first_row > first_col)) {
    return;
  }
  const bool is_whole = c.part == Part::kAll || first_row != first_col;
  const auto is_wanted = [&](int row, int col) {
    return row < rows && col < cols && (is_whole || (row >= col) == (c.part == Part::kLower));
  };

  if (c.from.data) {
    for_each_entry(c.from.from(matrix, first_row, first_col),
                   [&](int row, int col, const float* entry) {
                     copy_async<1>(&block.at[row][col], entry, is_wanted(row, col));
                   });
    commit_copies();
    wait_for_copies<0>();
    __syncwarp();
  }
  for_each_entry(c.to.from(matrix, first_row, first_col), [&](int row, int col, float* entry) {
    if (is_wanted(row, col)) *entry = c.from.data ? block.at[row][col] : 0;
  });
}

}  // namespace

void launch_copy(const Copy& c, const Context& context) {
  const int64_t blocks = c.batch * ceil_div(c.rows, kWarps * kSide) * ceil_div(c.cols, kSide);
  launch(copy_part, {blocks, kWarps * kSide, kWarps * sizeof(Block)}, context, c);
}

}  // namespace sgemm::linalg
