// Reads fp16x3's workspace the way that the tensor cores do.
#pragma once

#include <cuda_fp16.h>

#include "gemm/fp16x3/fp16x3.h"

namespace emulator {

struct SplitEntry {
  float high, low;
};

// `slabs` are a tile's, one for each step.
inline SplitEntry entry_at(const sgemm::fp16x3::Slab* slabs, int row, int k) {
  using namespace sgemm::fp16x3;
  const auto read = [&](const Slab::Plane& plane) {
    const uint32_t pair = plane.core_matrices[row / 8][k % kStepK / 8][row % 8].pairs[k % 8 / 2];
    return __half2float({static_cast<uint16_t>(pair >> k % 2 * 16)});
  };
  return {read(slabs[k / kStepK].high), read(slabs[k / kStepK].low)};
}

}  // namespace emulator
