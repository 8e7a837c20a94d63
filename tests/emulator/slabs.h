// Reads fp16x3's workspace the way that the tensor cores do.
#pragma once

#include <cuda_fp16.h>

#include "kernels/tensor_core/fp16x3.h"

namespace emulator {

struct SplitEntry {
  float high, low;
};

// `slabs` are those of one tile.
inline SplitEntry entry_at(sgemm::fp16x3::Slab* slabs, int row, int k) {
  using sgemm::fp16x3::kStepK;
  const auto read = [&](sgemm::fp16x3::Halves& halves) {
    const uint32_t pair = halves.at(row, k % kStepK / 8).pairs[k % 8 / 2];
    return __half2float({static_cast<uint16_t>(pair >> k % 2 * 16)});
  };
  return {read(slabs[k / kStepK].high), read(slabs[k / kStepK].low)};
}

}  // namespace emulator
