// Launching as torch expects: on the tensor's GPU, in its current stream, with its allocator.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include "plan/planner.h"

namespace sgemm {

void run_on_gpu(Problem problem, Choice choice, c10::Device device);

void with_gpu_context(c10::Device device, c10::function_ref<void(const Context&)> work);

// For what holds in every context of that GPU. In a build without kernels, and where there is no
// such GPU, one with no code.
const Device& gpu_facts(c10::Device device);

// In bytes, as torch's allocator sees it.
struct GpuMemory {
  int64_t capacity;  // the most that it could reserve
  int64_t reserved, allocated, most_allocated;
};

// Without `ask_driver`, the capacity may miss what other programs have lately taken or freed.
// None for the allocators other than its own, which keep no such figures.
std::optional<GpuMemory> gpu_memory(c10::Device device, bool ask_driver);

}  // namespace sgemm
