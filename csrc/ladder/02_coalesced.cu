// Rung 2: put neighbouring threads on neighbouring columns.
//
// In `naive`, one load by a warp touches 32 cache lines. Here the warp reads one value of A, and
// 32 consecutive values of a row-major B, which the hardware coalesces into a single access.
#include "ladder/dot_product.cuh"
#include "ladder/tiling.cuh"
#include "runtime/launch.cuh"

namespace sgemm {
namespace {

constexpr int kTile = 32;

__global__ void __launch_bounds__(kTile* kTile, 2) coalesced(Problem problem) {
  const Problem p = tile_of<kTile, kTile>(problem, blockIdx.x);
  const int row = threadIdx.x / kTile, col = threadIdx.x % kTile;  // a warp is a row
  compute_entry(p, row, col);
}

}  // namespace

void launch_coalesced(const Problem& p, const Context& context) {
  launch(coalesced, {tile_count(p, kTile, kTile), kTile * kTile}, context, p);
}

}  // namespace sgemm
