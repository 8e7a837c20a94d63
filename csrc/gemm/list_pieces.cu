// Every warp walks the groups, 32 at a time. The first writes the list, and all share the zeros.
#include "gemm/list_pieces.h"

#include "runtime/launch.cuh"

namespace sgemm {
namespace {

constexpr int kThreads = 256;

// Over this lane and those before it, and `carried` from the groups before those.
template <class Combine>
__device__ __forceinline__ int running(int value, int& carried, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(value, earlier);
  }
  value = combine(value, carried);
  carried = __shfl_sync(~0u, value, 31);
  return value;
}

// The whole grid calls it.
__device__ __forceinline__ void clear(Output d, int64_t rows, int64_t cols) {
  if (!d.is_row_major()) {
    const int64_t were_rows = rows;
    d = d.transposed(), rows = cols, cols = were_rows;
  }
  const int64_t warp = (blockIdx.x * kThreads + threadIdx.x) / 32;
  for (int64_t row = warp; row < rows; row += gridDim.x * kThreads / 32) {
    for (int64_t col = threadIdx.x % 32; col < cols; col += 32) d(row, col) = 0;
  }
}

__global__ void __launch_bounds__(kThreads)
    list_pieces(const __grid_constant__ GroupedProblem whole,
                const __grid_constant__ GroupPanel panel, bool clears) {
  const bool by_rows = whole.axis == GroupedAxis::kRows;
  const int lane = threadIdx.x % 32, axis = by_rows ? whole.m : whole.k;
  const int low = by_rows ? panel.first_row : 0, high = by_rows ? low + panel.problem.m : axis;
  const auto larger = [](int x, int y) { return max(x, y); };
  const auto sum = [](int x, int y) { return x + y; };
  int last_end = 0, pieces = 0, chunks = 0;
  for (int64_t first_group = 0; first_group < whole.groups; first_group += 32) {
    const bool exists = first_group + lane < whole.groups;
    const int before = last_end;
    const int end =
        running(exists ? min(whole.ends[first_group + lane], axis) : 0, last_end, larger);
    const int neighbour = __shfl_up_sync(~0u, end, 1), start = lane ? neighbour : before;
    if (clears && !by_rows) {
      for (unsigned empty = __ballot_sync(~0u, exists && end == start); empty; empty &= empty - 1) {
        clear(whole.d.from(first_group + __ffs(empty) - 1, 0, 0), whole.m, whole.n);
      }
    }
    if (blockIdx.x > 0 || threadIdx.x >= 32) continue;

    const int group = first_group + lane - panel.first_group;
    const bool is_inside = group >= 0 && group < panel.problem.batch;
    const int first = max(start, low), length = is_inside ? max(min(end, high) - first, 0) : 0;
    const int own_pieces = ceil_div(int64_t{length}, panel.piece_length);
    const int own_chunks = ceil_div(int64_t{length}, kGroupChunk);
    Piece* to = panel.list.pieces + running(own_pieces, pieces, sum) - own_pieces;
    const int earlier_chunks = running(own_chunks, chunks, sum) - own_chunks;
    for (int i = 0; i < own_pieces; ++i) {
      const int done = i * panel.piece_length;
      to[i] = {group, first - low + done, min(length - done, panel.piece_length), earlier_chunks};
    }
    if (is_inside) panel.list.has_pieces[group] = length > 0;
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) *panel.list.count = pieces;
  if (clears && by_rows) clear(whole.d.from(0, last_end, 0), whole.m - last_end, whole.n);
}

}  // namespace

void launch_list_pieces(const GroupedProblem& whole, const GroupPanel& panel, bool clears,
                        const Context& context) {
  launch(list_pieces, {clears ? 2 * context.device.sm_count : 1, dim3(kThreads)}, context, whole,
         panel, clears);
}

}  // namespace sgemm
