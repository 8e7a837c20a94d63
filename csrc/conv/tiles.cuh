// What the two products of products.cuh share.
#pragma once

#include <type_traits>

#include "conv/geometry.cuh"
#include "conv/tally.cuh"
#include "kit/schedule/tile_scheduler.cuh"

namespace sgemm::conv {

struct Line {
  Scale scale;
  Place place;
  float bias;  // of a correlation's row
  union {
    float factor;  // of a correlation's column
    float crowd;   // of the weight's sums: a row's times a column's is a term's neighbours
  };
};

inline unsigned tallest_tile(unsigned rows, const Device& device) {
  return rows > kTile / 2 && device.meets(fp16x3::needs_of(kTile)) ? kTile : kTile / 2;
}

struct Tiles : TileScheduler<16> {
  unsigned* failures;  // for each tile, nonzero if one of its results was not certified

  Tiles(int64_t groups, int64_t rows, int64_t cols, int64_t steps, int tile_rows, Slices slices,
        const Device& device, Arena& arena)
      : TileScheduler({groups, rows, cols, steps},
                      {device, nullptr, {tile_rows, kTile, 1}, slices}),
        failures(arena.take<unsigned>(tiles())) {}
};

// It stands in the place of such a result until the repair. No arithmetic gives a signalling NaN.
constexpr unsigned kFailed = 0x7F800001;

}  // namespace sgemm::conv
