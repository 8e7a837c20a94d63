#include "torch/common/workspace.h"

#include <ATen/Context.h>

#include <atomic>
#include <limits>

namespace sgemm {
namespace {

thread_local size_t held_bytes = 0;
thread_local int64_t launches = 0;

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

}  // namespace

bool must_be_deterministic() { return at::globalContext().deterministicAlgorithms(); }

size_t scratch_left() {
  const size_t cap = backend().scratch_cap();
  return cap - std::min(held_bytes, cap);
}

bool may_have_room(size_t bytes, c10::Device device) {
  std::optional<GpuMemory> memory = gpu_memory(device, /*ask_driver=*/false);
  if (!memory || must_be_deterministic()) return true;
  const int64_t needed = needed_spare[device.index()];
  if (needed == 0 && !would_crowd_the_program(bytes, *memory)) return true;
  memory = gpu_memory(device, /*ask_driver=*/true);
  if (would_crowd_the_program(bytes, *memory)) return false;
  const int64_t spare = spare_after(bytes, *memory);
  const bool shortage_is_over = spare > needed + static_cast<int64_t>(kWorkspaceCap);
  if (shortage_is_over) needed_spare[device.index()] = 0;
  return spare >= needed;
}

bool find_room(size_t bytes, c10::Device device, Need need, c10::function_ref<void()> allocate) {
  const bool may_fail = need == Need::kIfThereIsRoom && bytes > 0;
  if (may_fail && (bytes > scratch_left() || !may_have_room(bytes, device))) return false;
  try {
    allocate();
    return true;
  } catch (const c10::OutOfMemoryError&) {
    if (!may_fail || must_be_deterministic()) throw;
    constexpr int64_t kSegmentBytes = 20 << 20;  // torch rounds a request up by as much as this
    if (const auto memory = gpu_memory(device, /*ask_driver=*/true)) {
      needed_spare[device.index()] =
          std::max<int64_t>(spare_after(bytes, *memory), 0) + kSegmentBytes;
    }
    return false;
  }
}

HeldCopies::HeldCopies(size_t bytes, c10::Device device, Need need,
                       c10::function_ref<void()> allocate)
    : bytes_(bytes),
      had_room_((need == Need::kAnyway || bytes <= room_for_copies()) &&
                find_room(bytes, device, need, allocate)) {
  if (had_room_) held_bytes += bytes_;
}

HeldCopies::~HeldCopies() {
  if (had_room_) held_bytes -= bytes_;
}

Stream::Stream(Operands operands)
    : operands_(operands.begin(), operands.end()),
      guard_(operands[0]->device()),
      context_(backend().context(operands[0]->device())) {}

std::optional<size_t> Stream::workspace_bytes(const Launch& launch) const {
  return backend().workspace_bytes(launch, context_.device);
}

bool Stream::reserve(size_t bytes, Need need) {
  return bytes == 0 || find_room(bytes, operands_[0]->device(), need, [&] {
           workspace_ = backend().allocate(bytes);
           context_.workspace = workspace_.get();
         });
}

void Stream::launch(const Launch& launch) const {
  backend().launch(launch, context_, operands_);
  const auto* copy = std::get_if<ComplexBlocks>(&launch);
  launches += !(copy && copy->makes_blocks);  // which are scratch
}

int64_t Stream::launches_so_far() { return launches; }

}  // namespace sgemm
