// Rung 3: stage tiles of A and B in shared memory.
//
// In `coalesced`, every FMA waits for two loads from global memory. Here a block loads each value
// once and 32 threads use it, which cuts the global loads 32-fold.
#include "ladder/tile_loader.cuh"
#include "runtime/launch.cuh"
#include "tile/epilogue.cuh"
#include "tile/tiling.cuh"

namespace sgemm {
namespace {

constexpr int kTile = 32, kThreads = kTile * kTile;
constexpr int kBand = 16;  // tile rows that run together; alone, each would fetch all B from DRAM

using Loader = TileLoader<kTile, kTile, kThreads>;

__global__ void __launch_bounds__(kThreads, 2) smem(Problem problem) {
  __shared__ __align__(16) float a[kTile][kTile], b[kTile][kTile];
  const Problem p = tile_of<kTile, kTile, kBand>(problem, blockIdx.x);
  Loader a_loader = Loader::of_a(p, a), b_loader = Loader::of_b(p, b);
  const int row = threadIdx.x / kTile, col = threadIdx.x % kTile;

  float sum = 0;
  for (int64_t k = 0; k < p.k; k += kTile) {
    a_loader.read_next();
    b_loader.read_next();
    __syncthreads();  // everyone is done with the old tiles
    a_loader.write();
    b_loader.write();
    __syncthreads();  // the tiles are complete
    for (int i = 0; i < kTile; ++i) sum = fmaf(a[row][i], b[i][col], sum);
  }
  store_result(p, row, col, sum);
}

}  // namespace

void launch_smem(const Problem& p, const Context& context) {
  launch(smem, {tile_count(p, kTile, kTile), kThreads}, context, p);
}

}  // namespace sgemm
