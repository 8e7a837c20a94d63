// Which tile a block owns, as in tile_of(), but for blocks so short-lived that a division would
// show in their time, and for tiles that span several matrices.
#pragma once

#include <cuda_runtime.h>

#include "core/kernel.h"
#include "tile/divisor.cuh"

namespace sgemm {

// Where a block's work starts.
struct Corner {
  unsigned matrix, row, col;
  unsigned part;  // the matrix of D, which has one for each slice of K
  int64_t k, k_count;
};

class BlockMap {
 public:
  BlockMap(const Problem& p, const Tile& tile)
      : rows_(ceil_div(p.m, tile.m)), cols_(ceil_div(p.n, tile.n)), slices_(p.k_slices) {}

  static int64_t blocks(const Problem& p, const Tile& tile) {
    return ceil_div(p.batch, tile.matrices) * p.k_slices * ceil_div(p.m, tile.m) *
           ceil_div(p.n, tile.n);
  }

  template <int kTileM, int kTileN, int kMatrices = 1>
  __device__ Corner corner(const Problem& p) const {
    unsigned index = blockIdx.x;
    const unsigned col = cols_.divide(index) * kTileN, row = rows_.divide(index) * kTileM;
    if (p.k_slices == 1) return {index * kMatrices, row, col, index * kMatrices, 0, p.k};
    const unsigned slice = slices_.divide(index), matrix = index * kMatrices;
    const int64_t k = slice * p.slice_k;
    return {matrix, row, col, matrix * p.k_slices + slice, k, at_most(p.k - k, p.slice_k)};
  }

 private:
  Divisor rows_, cols_, slices_;
};

}  // namespace sgemm
