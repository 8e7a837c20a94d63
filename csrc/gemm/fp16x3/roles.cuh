// The block around fp16x3's mainloop, in products and in convolutions. Each SM keeps one, whose
// warps have three roles:
//   eight multipliers  run wgmma, 16 rows each, and stage the finished tile in shared memory;
//   three certifiers   check and store that tile while the multipliers start on the next;
//   one loader         streams operands into rings of stages by TMA.
#pragma once

#include "gemm/fp16x3/fp16x3.h"
#include "runtime/launch.cuh"

namespace sgemm::fp16x3 {

constexpr int kCertifiers = 3, kMultipliers = 8, kThreads = 32 * (1 + kCertifiers + kMultipliers);
static_assert(kTile == 16 * kMultipliers);

// For each thread. The multipliers take what the other warps give up.
constexpr int kEvenRegisters = 168, kMultiplierRegisters = 216;
constexpr int kOtherRegisters = 3 * kEvenRegisters - 2 * kMultiplierRegisters;

inline Grid resident_grid(int64_t tiles, size_t shared_bytes, const Context& context) {
  return starting_early({at_most(tiles, context.device.sm_count), dim3(kThreads), shared_bytes});
}

// No products hide the storing of a block's last tile, so the multipliers take part in it.
template <class Schedule>
__device__ __forceinline__ bool is_last_tile(const Schedule& schedule, unsigned tile) {
  return tile + gridDim.x >= schedule.tiles();
}

}  // namespace sgemm::fp16x3
