// How fp16x3 keeps an operand that it has split into float16 halves, in products and convolutions.
#pragma once

#include "core/architecture.h"
#include "core/problem.h"
#include "kit/halves/shrinkage.h"

namespace sgemm::fp16x3 {

constexpr int kTile = 128;   // rows and columns of D for a block
constexpr int kStepK = 32;   // k in one Slab
constexpr int kChunkK = 64;  // k that the tensor cores sum before a rounded addition

// Of a tile of kTile rows, or of half as many. Hopper's mainloop takes more, where there is more.
constexpr Needs needs_of(int tile_rows) {
  return tile_rows < kTile ? Needs{kFloat16Mma, 64 * 1024}
                           : Needs{kFloat16Mma | kAsyncCopy, 96 * 1024};
}

struct alignas(16) EightHalves {
  uint32_t pairs[4];
};

// One step of one tile, exactly as the tensor cores read it: core matrices of 8 rows by a piece of
// 8 k. A's and B's are alike, so A times its own transpose needs only one set.
struct Slab {
  static constexpr int kPieces = kStepK / 8;
  struct Plane {
    EightHalves core_matrices[kTile / 8][kPieces][8];

    SGEMM_HOST_DEVICE EightHalves& at(int row, int piece) {
      return core_matrices[row / 8][piece][row % 8];
    }
  } high, low;
};

// Where some rows of an operand lie, for one step.
struct StepRows {
  const void *high, *low;
};

// For one row of A or column of B.
struct alignas(16) Scale {
  // Powers of two: an entry is (high + low / kLowScale) * first * second. For very large or small
  // rows, their product is no float32.
  float first, second;
  // A scaled result is certified if it is at least its row's floor plus its column's.
  float floor;
  Shrinkage shrinkage;  // times kLowScale, since it joins the cross products; see exactness.cuh too
};

}  // namespace sgemm::fp16x3
