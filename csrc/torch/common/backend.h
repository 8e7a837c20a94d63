// All that the binding asks of a GPU. Tests and tools replace it as a whole; see torch/testing.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/FunctionRef.h>

#include "torch/common/launches.h"

namespace sgemm {

// The tensors whose memory a launch may touch, beside its workspace. Any but the first, which tells
// the device, may be undefined.
using Operands = c10::ArrayRef<const at::TensorBase*>;

// What is decided by an estimate of time.
enum class Decision {
  kTake,           // our kernels, not torch's
  kTakeProduct,    // the same, for a real product on a GPU that does not take them all
  kTakeDepthwise,  // the same, for a depthwise convolution
  kSpanImages,     // the convolution kernels, not a product for each small image
  kUnfuse,         // attention as products
  kCopy,           // a product's operands are packed first
};

// This class itself is the GPU, as torch expects it to be used: in its current stream, with its
// allocator and its generator.
class Backend {
 public:
  using UseGenerator = c10::function_ref<void(attention::Counter seed, attention::Counter offset)>;

  explicit Backend(c10::DeviceType type = c10::kCUDA) : device_type(type) {}
  virtual ~Backend() = default;

  const c10::DeviceType device_type;  // of the tensors that it serves

  virtual bool decide(Decision, bool estimate) const { return estimate; }
  virtual bool follows_estimates() const { return true; }  // in every decision
  virtual size_t scratch_cap() const { return kWorkspaceCap; }
  virtual int64_t leaf_order() const { return linalg::kLeafOrder; }

  // What holds in every stream of that GPU. In a build without kernels, and where there is no such
  // GPU, those of one with no code.
  virtual const Device& facts(c10::Device device) const;

  // Takes `count` numbers from the device's generator, and gives them back if `use` finds no room.
  virtual void with_random_numbers(int64_t count, c10::Device device, UseGenerator use) const;

  // These need that device to be the current one. Ops reach them through a Stream.
  virtual Context context(c10::Device device) const;
  virtual std::optional<size_t> workspace_bytes(const Launch& launch, const Device& facts) const;
  virtual c10::DataPtr allocate(size_t bytes) const;
  virtual void launch(const Launch& launch, const Context& context, Operands operands) const;
};

const Backend& backend();

// For every thread. Null brings the GPU back.
void replace_backend(const Backend* other);

// False for tensors that ATen computes.
inline bool is_served(c10::Device device) { return device.type() == backend().device_type; }

inline bool can_run(const Needs& needs, c10::Device device) {
  return is_served(device) && backend().facts(device).meets(needs);
}

// Whether a CUDA graph is capturing the device's current stream.
bool is_being_captured(c10::Device device);

// In bytes, as torch's allocator sees it.
struct GpuMemory {
  int64_t capacity;  // the most that it could reserve
  int64_t reserved, allocated, most_allocated;
};

// Without `ask_driver`, the capacity may miss what other programs have lately taken or freed.
// None for other devices, and for allocators other than torch's own, which keep no such figures.
std::optional<GpuMemory> gpu_memory(c10::Device device, bool ask_driver);

}  // namespace sgemm
