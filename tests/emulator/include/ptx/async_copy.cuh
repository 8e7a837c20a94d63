#pragma once

#include <cuda_runtime.h>

#include "memory.h"

namespace sgemm {

template <int kFloats>
void copy_async(float* to, const float* from, int valid_floats) {
  static_assert(kFloats == 1 || kFloats == 4);
  emulator::start_copy(to, from, 4 * kFloats, 4 * valid_floats);
}

inline void copy_16_bytes_async(void* to, const void* from) {
  emulator::start_copy(to, from, 16, 16);
}

using emulator::commit_copies;

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

}  // namespace sgemm
