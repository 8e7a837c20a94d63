// Reads fp16x3's workspace the way that the tensor cores do.
#pragma once

#include <cuda_fp16.h>

#include "gemm/fp16x3/fp16x3.h"

namespace emulator {

struct SplitEntry {
  float high, low;
};

inline SplitEntry entry_at(const sgemm::fp16x3::SplitOperand& operand, int steps, unsigned part,
                           int row, int k) {
  using namespace sgemm::fp16x3;
  Slab& slab = operand.slabs[operand.tile_index(part, row / kTile) * steps + k / kStepK];
  const auto read = [&](int first_piece) {
    const uint32_t pair = slab.at(row % kTile, first_piece + k % kStepK / 8).pairs[k % 8 / 2];
    return __half2float({static_cast<uint16_t>(pair >> k % 2 * 16)});
  };
  return {read(operand.first_high), read(operand.first_high ^ Slab::kPieces)};
}

}  // namespace emulator
