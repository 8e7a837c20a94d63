// Lays out a workspace. With null memory, it only counts the bytes.
#pragma once

#include <cstddef>

#include "core/problem.h"

namespace sgemm {

// Hands out consecutive arrays, each 256-byte aligned.
struct Arena {
  const void* memory;
  size_t bytes = 0;

  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(memory) + bytes;
    bytes += round_up(count * sizeof(T), 256);
    return reinterpret_cast<T*>(address);
  }
};

}  // namespace sgemm
