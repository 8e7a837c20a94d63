// Rung 4: a column of entries for each thread.
//
// In `smem`, every FMA needs two values from shared memory, which cannot deliver them that fast.
// Here a value of B stays in a register while the thread uses it for a whole column of entries.
#include "ladder/tile_loader.cuh"
#include "runtime/launch.cuh"
#include "tile/epilogue.cuh"
#include "tile/tiling.cuh"

namespace sgemm {
namespace {

constexpr int kTile = 64, kDepth = 8;
constexpr int kRows = 16;  // entries for each thread
constexpr int kThreads = kTile * kTile / kRows;

using Loader = TileLoader<kDepth, kTile, kThreads>;

__global__ void __launch_bounds__(kThreads) tile1d(Problem problem) {
  __shared__ __align__(16) float a[kTile][kDepth], b[kDepth][kTile];
  const Problem p = tile_of<kTile, kTile>(problem, blockIdx.x);
  Loader a_loader = Loader::of_a(p, a), b_loader = Loader::of_b(p, b);
  const int row = threadIdx.x / kTile * kRows, col = threadIdx.x % kTile;

  float sums[kRows] = {};
  for (int64_t first_k = 0; first_k < p.k; first_k += kDepth) {
    load_next_tiles(a_loader, b_loader);
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      const float b_value = b[k][col];
#pragma unroll
      for (int i = 0; i < kRows; ++i) sums[i] = fmaf(a[row + i][k], b_value, sums[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) store_result(p, row + i, col, sums[i]);
}

}  // namespace

void launch_tile1d(const Problem& p, const Context& context) {
  launch(tile1d, {tile_count(p, kTile, kTile), kThreads}, context, p);
}

}  // namespace sgemm
