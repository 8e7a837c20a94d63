// Which tile of the result a block owns.
#pragma once

#include <cuda_runtime.h>

#include "core/problem.h"

namespace sgemm {

inline int64_t tile_count(const Problem& p, int tile_m, int tile_n) {
  return p.batch * ceil_div(p.m, tile_m) * ceil_div(p.n, tile_n);
}

// Tile `index` as a problem of its own: the views start at its corner, and m and n are its sizes,
// which are smaller at a ragged edge.
//
// Tiles are numbered down bands of kBand tile rows, so that blocks which run together share their
// rows of A and columns of B in L2. A band of 1 is plain row-major order.
template <int kTileM, int kTileN, unsigned kBand = 1>
__device__ __forceinline__ Problem tile_of(const Problem& p, unsigned index) {
  const unsigned rows = ceil_div(unsigned(p.m), kTileM), cols = ceil_div(unsigned(p.n), kTileN);
  const unsigned matrix = index / (rows * cols), in_matrix = index % (rows * cols);
  const unsigned band = at_most(rows, kBand), in_band = in_matrix % (band * cols);
  const unsigned first_row = in_matrix / (band * cols) * band;
  const unsigned height = at_most(rows - first_row, band);

  Problem tile = p.from(matrix, (first_row + in_band % height) * kTileM, in_band / height * kTileN);
  tile.m = at_most(tile.m, kTileM);
  tile.n = at_most(tile.n, kTileN);
  return tile;
}

}  // namespace sgemm
