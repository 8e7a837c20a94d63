// The product's own Grid, with the emulator's launch() and dynamic_shared().
#pragma once

#include <cuda_runtime.h>

#include "core/kernel.h"
#include "memory.h"

#pragma push_macro("__shared__")
#undef __shared__
#define __shared__
#define launch launch_on_gpu
#define dynamic_shared dynamic_shared_on_gpu
#include_next "runtime/launch.cuh"
#undef launch
#undef dynamic_shared
#pragma pop_macro("__shared__")

namespace sgemm {

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const Grid& grid, const Context& context,
            typename Exactly<Parameters>::Type... arguments) {
  if (grid.blocks < 1 || grid.blocks > INT32_MAX) emulator::fault("a grid's size is out of range");
  if (grid.shared_bytes > context.device.shared_per_block)
    emulator::fault("a launch asks for more shared memory than this GPU has");
  if (grid.cluster_blocks != 1) emulator::fault("clusters need compute capability 9.0");
  if (grid.is_cooperative && grid.blocks > context.device.sm_count)
    emulator::fault("a cooperative grid has more blocks than there are SMs");
  emulator::run_grid(grid.blocks, grid.threads, grid.shared_bytes, grid.is_cooperative,
                     [&] { kernel(arguments...); });
}

template <class Storage>
Storage& dynamic_shared() {
  return *static_cast<Storage*>(emulator::dynamic_shared_memory());
}

}  // namespace sgemm
