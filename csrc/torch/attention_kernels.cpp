#include "torch/attention_kernels.h"

#include "torch/gpu.h"
#include "torch/hooks.h"

#ifndef SGEMM_WITHOUT_CUDA
#include <ATen/cuda/CUDAGeneratorImpl.h>
#endif

namespace sgemm {
namespace {

#ifdef SGEMM_WITHOUT_CUDA

const AttentionKernels* gpu_kernels() { return nullptr; }

#else

class GpuKernels final : public AttentionKernels {
  bool beats_torch(const attention::Problem& p, bool torch_fuses,
                   c10::Device device) const override {
    return attention::beats_torch(p, torch_fuses, gpu_facts(device));
  }

  bool is_faster_unfused(const attention::Problem& p, c10::Device device) const override {
    return attention::is_faster_unfused(p, gpu_facts(device));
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
        case AttentionLaunch::Step::kBackwardSplit:
          return attention::launch_backward_split(p, launch.gradients, context);
        case AttentionLaunch::Step::kQueryGradients:
          return attention::launch_query_gradients(p, launch.gradients, launch.window, context);
        case AttentionLaunch::Step::kKeyGradients:
          return attention::launch_key_gradients(p, launch.gradients, context);
        case AttentionLaunch::Step::kDropoutMask:
          return attention::launch_dropout_mask(p, launch.kept, context);
      }
    });
  }

  void with_random_numbers(int64_t count, c10::Device device, UseGenerator use) const override {
    if (count == 0) return use({}, {});
    at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator(device.index());
    at::PhiloxCudaState state;
    with_gpu_context(device, [&](const Context&) {  // it asks whether that GPU's stream is captured
      const std::lock_guard<std::mutex> lock(generator.mutex());
      state = generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(count);
    });
    if (state.captured_)
      return use({0, state.seed_.ptr}, {state.offset_intragraph_, state.offset_.ptr});
    try {
      use({state.seed_.val}, {state.offset_.val});
    } catch (const c10::OutOfMemoryError&) {
      const std::lock_guard<std::mutex> lock(generator.mutex());
      if (generator.get_offset() == state.offset_.val + round_up(count, 4))
        generator.set_offset(state.offset_.val);
      throw;
    }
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
