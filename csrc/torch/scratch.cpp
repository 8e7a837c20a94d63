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

int64_t spare_after(size_t bytes, c10::Device device) {
  return unused_gpu_bytes(device) - static_cast<int64_t>(bytes);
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
  const int64_t needed = device.is_cuda() ? needed_spare[device.index()].load() : 0;
  if (needed == 0 || must_be_deterministic()) return true;
  const int64_t spare = spare_after(bytes, device);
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
    needed_spare[device.index()] = std::max<int64_t>(spare_after(bytes, device), 0) + kSegmentBytes;
    return false;
  }
}

}  // namespace sgemm
