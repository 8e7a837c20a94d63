// What attention's lowering needs of the kernels. Tests put a stand-in behind it.
#pragma once

#include <c10/core/Device.h>

#include "attention/attention.h"

namespace sgemm {

// One call of a launcher in attention/attention.h.
struct AttentionLaunch {
  enum class Step { kForward, kKeyGradients, kQueryGradients, kDropoutMask } step;
  attention::Problem problem;
  attention::Gradients gradients{};
  attention::Window window{};
  void* dense = nullptr;  // the gradient of the logits, or the mask of dropout
  void* workspace = nullptr;
};

class AttentionKernels {
 public:
  virtual ~AttentionKernels() = default;
  virtual bool beats_torch(const attention::Problem& p, bool needs_gradients,
                           c10::Device device) const = 0;
  virtual size_t workspace_bytes(const attention::Problem& p, bool is_backward,
                                 c10::Device device) const = 0;
  virtual void launch(const AttentionLaunch& launch, c10::Device device) const = 0;
};

// Null if that device cannot run them.
const AttentionKernels* attention_kernels_for(c10::Device device);

}  // namespace sgemm
