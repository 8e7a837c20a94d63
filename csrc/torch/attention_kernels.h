// What attention's lowering needs of the kernels. Tests put a stand-in behind it.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include "attention/attention.h"

namespace sgemm {

// One call of a launcher in attention/attention.h.
struct AttentionLaunch {
  enum class Step { kForward, kBackwardSplit, kQueryGradients, kKeyGradients, kDropoutMask } step;
  attention::Problem problem;
  attention::Gradients gradients{};
  attention::Window window{};
  uint8_t* kept = nullptr;  // the mask of dropout
  void* workspace = nullptr;
};

class AttentionKernels {
 public:
  using UseGenerator = c10::function_ref<void(attention::Counter seed, attention::Counter offset)>;

  virtual ~AttentionKernels() = default;
  virtual bool beats_torch(const attention::Problem& p, bool torch_fuses,
                           c10::Device device) const = 0;
  virtual bool is_faster_unfused(const attention::Problem& p, c10::Device device) const = 0;
  virtual size_t workspace_bytes(const attention::Problem& p, bool is_backward,
                                 c10::Device device) const = 0;
  virtual void launch(const AttentionLaunch& launch, c10::Device device) const = 0;

  // Takes `count` numbers from the device's generator, and gives them back if `use` finds no room.
  virtual void with_random_numbers(int64_t count, c10::Device device, UseGenerator use) const = 0;
};

// Null if that device cannot run them.
const AttentionKernels* attention_kernels_for(c10::Device device);

}  // namespace sgemm
