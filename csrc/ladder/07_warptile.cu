// Rung 7: give each warp a compact tile of its own.
//
// Shared memory serves a warp at a time, and threads that read the same address share one access.
// In `vectorized` a warp is a strip of 2 x 16 threads, which share little of B. Here it is 4 x 8
// threads on a 32 x 64 tile, and gets the same values in two thirds of the time.
#include "ladder/tile_loader.cuh"
#include "ladder/vector_tile.cuh"
#include "runtime/launch.cuh"
#include "tile/outer_product.cuh"
#include "tile/tiling.cuh"

namespace sgemm {
namespace {

constexpr int kTile = 128, kDepth = 8;                 // the block's tile
constexpr int kWarpM = 32, kWarpN = 64;                // a warp's
constexpr int kRows = kWarpM / 4, kCols = kWarpN / 8;  // a thread's, in 4 x 4 squares
constexpr int kRowSpacing = 4 * 4, kColSpacing = 8 * 4;
constexpr int kThreads = 32 * (kTile / kWarpM) * (kTile / kWarpN);

using Loader = VectorLoader<kDepth, kTile, kThreads>;

__global__ void __launch_bounds__(kThreads, 2) warptile(Problem problem) {
  __shared__ __align__(16) Loader::Tile a, b;
  const Problem p = tile_of<kTile, kTile>(problem, blockIdx.x);
  Loader a_loader(p.a.transposed(), p.k, p.m, a), b_loader(p.b, p.k, p.n, b);
  const int warp = threadIdx.x / 32;
  const int row = warp / (kTile / kWarpN) * kWarpM + 4 * row_in_warp();
  const int col = warp % (kTile / kWarpN) * kWarpN + 4 * col_in_warp();

  float sums[kRows][kCols] = {};
  for (int64_t first_k = 0; first_k < p.k; first_k += kDepth) {
    load_next_tiles(a_loader, b_loader);
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      float a_values[kRows], b_values[kCols];
      read_runs<kRowSpacing>(a_values, &a[k][row]);
      read_runs<kColSpacing>(b_values, &b[k][col]);
      add_outer_product(sums, a_values, b_values);
    }
  }
  store_squares<kTile, kRowSpacing, kColSpacing>(p, row, col, sums);
}

}  // namespace

void launch_warptile(const Problem& p, const Context& context) {
  launch(warptile, {tile_count(p, kTile, kTile), kThreads}, context, p);
}

}  // namespace sgemm
