#include "torch/scratch.h"

#include <ATen/Context.h>

#include <atomic>
#include <limits>

#include "torch/gpu.h"
#include "torch/hooks.h"

namespace sgemm {
namespace {

thread_local size_t held_bytes = 0;

// For each GPU, the bytes that a request must leave unused to be worth making; 0 while memory is
// plentiful. Fragments count as unused, so each failure raises it past what that request had.
std::atomic<int64_t> needed_spare[std::numeric_limits<c10::DeviceIndex>::max() + 1];

int64_t spare_after(int64_t bytes, const GpuMemory& memory) {
  return memory.capacity - memory.allocated - bytes;
}

// Between a program's peaks a request may succeed, by making torch empty its cache. That is slow,
// and the program's tensors would then divide our block, and no longer fit at the next peak.
bool would_crowd_the_program(int64_t bytes, const GpuMemory& memory) {
  return std::min(memory.reserved, memory.most_allocated) + bytes > memory.capacity;
}

bool must_be_deterministic() { return at::globalContext().deterministicAlgorithms(); }

}  // namespace

size_t scratch_left() {
  const Interception* interception = current_interception();
  const size_t cap = interception ? interception->scratch_cap : kWorkspaceCap;
  return cap - std::min(held_bytes, cap);
}

HeldCopies::HeldCopies(size_t bytes) : bytes_(bytes) { held_bytes += bytes_; }

HeldCopies::~HeldCopies() { held_bytes -= bytes_; }

bool may_have_room(size_t bytes, c10::Device device) {
  if (!device.is_cuda() || must_be_deterministic()) return true;
  const int64_t needed = needed_spare[device.index()];
  std::optional<GpuMemory> memory = gpu_memory(device, /*ask_driver=*/false);
  if (!memory || (needed == 0 && !would_crowd_the_program(bytes, *memory))) return true;
  memory = gpu_memory(device, /*ask_driver=*/true);
  if (would_crowd_the_program(bytes, *memory)) return false;
  const int64_t spare = spare_after(bytes, *memory);
  const bool shortage_is_over = spare > needed + static_cast<int64_t>(kWorkspaceCap);
  if (shortage_is_over) needed_spare[device.index()] = 0;
  return spare >= needed;
}

bool try_allocating(size_t bytes, c10::Device device, c10::function_ref<void()> allocate) {
  if (!may_have_room(bytes, device)) return false;
  try {
    allocate();
    return true;
  } catch (const c10::OutOfMemoryError&) {
    if (must_be_deterministic() || !device.is_cuda()) throw;
    constexpr int64_t kSegmentBytes = 20 << 20;  // torch rounds a request up by as much as this
    if (const auto memory = gpu_memory(device, /*ask_driver=*/true)) {
      needed_spare[device.index()] =
          std::max<int64_t>(spare_after(bytes, *memory), 0) + kSegmentBytes;
    }
    return false;
  }
}

}  // namespace sgemm
