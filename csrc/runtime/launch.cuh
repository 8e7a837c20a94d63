// Launching, in place of <<< >>>: it checks for errors, and the emulator can stand in for it.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "core/kernel.h"

namespace sgemm {

struct Grid {
  int64_t blocks;  // one-dimensional: y and z stop at 65,535
  dim3 threads;
  size_t shared_bytes = 0;  // dynamic; see dynamic_shared()
  int cluster_blocks = 1;
  // The kernel may start while the one before it still runs, and so must call
  // wait_for_previous_kernel() before it touches memory that an unfinished kernel may write.
  bool starts_early = false;
  // All blocks run at once, so they may wait for each other. Each must have an SM of its own.
  bool is_cooperative = false;
};

inline Grid starting_early(Grid grid) {
  grid.starts_early = true;
  return grid;
}

void launch_untyped(const void* kernel, const Grid& grid, const Context& context, void** arguments);

template <class T>
struct Exactly {
  using Type = T;
};

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const Grid& grid, const Context& context,
            typename Exactly<Parameters>::Type... arguments) {
  void* pointers[] = {&arguments...};
  launch_untyped(reinterpret_cast<const void*>(kernel), grid, context, pointers);
}

// The block's Grid::shared_bytes, aligned to 1,024.
template <class Storage>
__device__ __forceinline__ Storage& dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_bytes[];
  return *reinterpret_cast<Storage*>(dynamic_shared_bytes);
}

}  // namespace sgemm
