// Rung 6: move 16 bytes with each instruction, and without bank conflicts.
//
// `tile2d` reads global memory a float at a time, and its threads' reads of shared memory collide
// in the banks. Here A lies transposed in shared memory, so that a thread's values of A are
// neighbours like those of B. Its 8 x 8 entries are four 4 x 4 squares, half a tile apart, so that
// neighbouring threads read neighbouring 16 bytes.
#include "ladder/tile_loader.cuh"
#include "ladder/vector_tile.cuh"
#include "runtime/launch.cuh"
#include "tile/outer_product.cuh"
#include "tile/tiling.cuh"

namespace sgemm {
namespace {

constexpr int kTile = 128, kDepth = 8;
constexpr int kSide = 8;  // each thread has kSide x kSide entries
constexpr int kGrid = kTile / kSide, kThreads = kGrid * kGrid;
constexpr int kSpacing = 4 * kGrid;  // between a thread's squares

using Loader = VectorLoader<kDepth, kTile, kThreads>;

__global__ void __launch_bounds__(kThreads, 2) vectorized(Problem problem) {
  __shared__ __align__(16) Loader::Tile a, b;
  const Problem p = tile_of<kTile, kTile>(problem, blockIdx.x);
  Loader a_loader(p.a.transposed(), p.k, p.m, a), b_loader(p.b, p.k, p.n, b);
  const int row = threadIdx.x / kGrid * 4, col = threadIdx.x % kGrid * 4;

  float sums[kSide][kSide] = {};
  for (int64_t first_k = 0; first_k < p.k; first_k += kDepth) {
    load_next_tiles(a_loader, b_loader);
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      float a_values[kSide], b_values[kSide];
      read_runs<kSpacing>(a_values, &a[k][row]);
      read_runs<kSpacing>(b_values, &b[k][col]);
      add_outer_product(sums, a_values, b_values);
    }
  }
  store_squares<kTile, kSpacing, kSpacing>(p, row, col, sums);
}

}  // namespace

void launch_vectorized(const Problem& p, const Context& context) {
  launch(vectorized, {tile_count(p, kTile, kTile), kThreads}, context, p);
}

}  // namespace sgemm
