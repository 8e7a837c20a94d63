// Rung 1: a thread for each entry of the result.
//
// This removes the loop over entries, and nothing else. The 32 threads of a warp sit on 32
// different rows, so each of their loads from a row-major A touches 32 separate cache lines.
#include "ladder/dot_product.cuh"
#include "ladder/tiling.cuh"
#include "runtime/launch.cuh"

namespace sgemm {
namespace {

constexpr int kTile = 32;

__global__ void __launch_bounds__(kTile* kTile, 2) naive(Problem problem) {
  const Problem p = tile_of<kTile, kTile>(problem, blockIdx.x);
  const int row = threadIdx.x % kTile, col = threadIdx.x / kTile;  // a warp is a column
  compute_entry(p, row, col);
}

}  // namespace

void launch_naive(const Problem& p, const Context& context) {
  launch(naive, {tile_count(p, kTile, kTile), kTile * kTile}, context, p);
}

}  // namespace sgemm
