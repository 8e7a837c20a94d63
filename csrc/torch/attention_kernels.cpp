#include "torch/attention_kernels.h"

#include "torch/gpu.h"
#include "torch/hooks.h"

namespace sgemm {
namespace {

#ifdef SGEMM_WITHOUT_CUDA

const AttentionKernels* gpu_kernels() { return nullptr; }

#else

class GpuKernels final : public AttentionKernels {
  bool beats_torch(const attention::Problem& p, bool needs_gradients,
                   c10::Device device) const override {
    return attention::beats_torch(p, needs_gradients, gpu_facts(device));
  }

  // It may depend on the share of the GPU that the stream has, so it takes the launch's facts.
  size_t workspace_bytes(const attention::Problem& p, bool is_backward,
                         c10::Device device) const override {
    if (is_backward) return attention::backward_workspace_bytes(p);
    size_t bytes = 0;
    with_gpu_context(device, [&](const Context& context) {
      bytes = attention::forward_workspace_bytes(p, context.device);
    });
    return bytes;
  }

  void launch(const AttentionLaunch& launch, c10::Device device) const override {
    with_gpu_context(device, [&](Context context) {
      context.workspace = launch.workspace;
      const attention::Problem& p = launch.problem;
      switch (launch.step) {
        case AttentionLaunch::Step::kForward:
          return attention::launch_forward(p, context);
        case AttentionLaunch::Step::kKeyGradients:
          return attention::launch_key_gradients(p, launch.gradients, context);
        case AttentionLaunch::Step::kQueryGradients:
          return attention::launch_query_gradients(p, launch.gradients, launch.window,
                                                   static_cast<float*>(launch.dense), context);
        case AttentionLaunch::Step::kDropoutMask:
          return attention::launch_dropout_mask(p, static_cast<uint8_t*>(launch.dense), context);
      }
    });
  }
};

const AttentionKernels* gpu_kernels() {
  static const auto* kernels = new GpuKernels;  // other threads may still use it at exit
  return kernels;
}

#endif

}  // namespace

const AttentionKernels* attention_kernels_for(c10::Device device) {
  if (device.is_cuda()) return gpu_facts(device).has_wgmma ? gpu_kernels() : nullptr;
  const Interception* interception = device.is_cpu() ? current_interception() : nullptr;
  if (!interception || (interception->device && !interception->device->has_wgmma)) return nullptr;
  return interception->attention;
}

}  // namespace sgemm
