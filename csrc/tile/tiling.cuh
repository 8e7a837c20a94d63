// Which tile of the result a block owns.
#pragma once

#include <cuda_runtime.h>

#include "core/problem.h"

namespace sgemm {

SGEMM_HOST_DEVICE int64_t tile_count(const Problem& p, int tile_m, int tile_n) {
  return p.parts() * ceil_div(p.m, tile_m) * ceil_div(p.n, tile_n);
}

struct TilePosition {
  unsigned part, row, col;  // row and col count tiles
};

// Tiles are numbered down bands of `band` tile rows, so that blocks which run together share
// their rows of A and columns of B in L2. A band of 1 is plain row-major order.
SGEMM_HOST_DEVICE TilePosition tile_position(unsigned index, unsigned rows, unsigned cols,
                                             unsigned band) {
  const unsigned inside = index % (rows * cols);
  band = band < rows ? band : rows;
  const unsigned first_row = inside / (band * cols) * band, in_band = inside % (band * cols);
  const unsigned height = rows - first_row < band ? rows - first_row : band;
  return {index / (rows * cols), first_row + in_band % height, in_band / height};
}

// Tile `index` as a problem of its own: the views start at its corner, and m and n are its sizes,
// which are smaller at a ragged edge.
template <int kTileM, int kTileN, int kBand = 1>
SGEMM_HOST_DEVICE Problem tile_of(const Problem& p, unsigned index) {
  const TilePosition at = tile_position(index, ceil_div(static_cast<unsigned>(p.m), kTileM),
                                        ceil_div(static_cast<unsigned>(p.n), kTileN), kBand);
  Problem tile = p.part(at.part, at.row * kTileM, at.col * kTileN);
  tile.m = at_most(tile.m, kTileM);
  tile.n = at_most(tile.n, kTileN);
  return tile;
}

}  // namespace sgemm
