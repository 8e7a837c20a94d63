// wgmma on float16. Each warp computes its 16 rows at once, so a missing wait does not show.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "tensor_core.h"

namespace sgemm {

template <int kEightRowsBytes>
class CoreMatrices {
 public:
  explicit CoreMatrices(const void* first_row) : start_(static_cast<const char*>(first_row)) {}
  CoreMatrices after(unsigned bytes) const { return CoreMatrices(start_ + bytes); }
  emulator::Descriptor pair(int index, int gap = 1) const {
    return {start_ + 128 * index, 128 * gap, kEightRowsBytes};
  }

 private:
  const char* start_;
};

inline void wgmma_fence() {}
inline void wgmma_commit() {}

template <int kPending>
void wgmma_wait() {}

template <int kGroups>
void pin_registers(float (&)[kGroups][4]) {}

template <int kGroups>
void forget_registers(float (&values)[kGroups][4]) {
  std::memset(values, emulator::kPoison, sizeof values);
}

template <int kGroups>
void wgmma_fp16(float (&d)[kGroups][4], emulator::Descriptor a, emulator::Descriptor b,
                bool accumulate) {
  emulator::WgmmaOperands mine{d, kGroups, nullptr, a, b, accumulate};
  emulator::meet_warp(~0u, &mine, emulator::resolve_wgmma);
}

template <int kGroups>
void wgmma_fp16_transposed(float (&d)[kGroups][4], const uint32_t (&a)[4], emulator::Descriptor b,
                           bool accumulate) {
  emulator::WgmmaOperands mine{d, kGroups, a, {}, b, accumulate, true};
  emulator::meet_warp(~0u, &mine, emulator::resolve_wgmma);
}

}  // namespace sgemm
