// The order of tiles for kernels whose blocks stay resident: block i takes tiles i, i + gridDim.x,
// and so on. It is that of tile_position(), without the divisions, which at the start of every
// tile would leave the tensor cores idle.
#pragma once

#include "core/kernel.h"
#include "tile/divisor.cuh"

namespace sgemm {

struct TileCorner {
  unsigned part, row, col;  // in entries of D
};

class TileScheduler {
 public:
  TileScheduler(const Problem& p, const Tile& tile, unsigned band)
      : TileScheduler(p.parts(), ceil_div(p.m, tile.m), ceil_div(p.n, tile.n), tile, band) {}

  SGEMM_HOST_DEVICE unsigned tiles() const { return tiles_; }
  SGEMM_HOST_DEVICE int tile_rows() const { return tile_.m; }

  __device__ __forceinline__ TileCorner corner(unsigned index) const {
    unsigned band = per_part_.divide(index), col = per_band_.divide(band);
    const unsigned row = band < whole_bands_ ? height_.divide(col) : last_height_.divide(col);
    return {index, (band * band_rows_ + row) * tile_.m, col * tile_.n};
  }

  // As tile_of() gives it.
  __device__ __forceinline__ Problem problem(const Problem& whole, unsigned index) const {
    const TileCorner at = corner(index);
    Problem p = whole.part(at.part, at.row, at.col);
    p.m = at_most(p.m, tile_.m);
    p.n = at_most(p.n, tile_.n);
    return p;
  }

 private:
  TileScheduler(unsigned parts, unsigned rows, unsigned cols, const Tile& tile, unsigned band)
      : tile_(tile),
        tiles_(parts * rows * cols),
        band_rows_(at_most(rows, band)),
        whole_bands_(rows / band_rows_),
        per_part_(rows * cols),
        per_band_(band_rows_ * cols),
        height_(band_rows_),
        last_height_((rows - 1) % band_rows_ + 1) {}

  Tile tile_;
  unsigned tiles_, band_rows_, whole_bands_;
  Divisor per_part_, per_band_, height_, last_height_;
};

}  // namespace sgemm
