#include "torch/common/backend.h"

#include <atomic>

#include "plan/costs/choices.h"

#ifndef SGEMM_WITHOUT_CUDA
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "ladder/memory_bound.h"
#include "plan/execute.h"
#include "runtime/runtime.h"
#endif

namespace sgemm {
namespace {

// Never destroyed: other threads may still multiply at exit.
const Backend* const the_gpu = new Backend;
const Device& without_code = *new Device;

std::atomic<const Backend*> current_backend{the_gpu};

}  // namespace

const Backend& backend() { return *current_backend; }

void replace_backend(const Backend* other) { current_backend = other ? other : the_gpu; }

c10::DataPtr Backend::allocate(size_t bytes) const {
  return c10::GetAllocator(device_type)->allocate(bytes);
}

#ifdef SGEMM_WITHOUT_CUDA

const Device& Backend::facts(c10::Device) const { return without_code; }

Context Backend::context(c10::Device) const {
  TORCH_CHECK(false,
              "torch_sgemm was built without kernels (torch had no CUDA, or there was no nvcc); "
              "install what was missing and rebuild");
}

// Nothing gets past those two.
void Backend::with_random_numbers(int64_t, c10::Device, UseGenerator) const {}
std::optional<size_t> Backend::workspace_bytes(const Launch&, const Device&) const { return {}; }
void Backend::launch(const Launch&, const Context&, Operands) const {}
bool is_being_captured(c10::Device) { return false; }
std::optional<GpuMemory> gpu_memory(c10::Device, bool) { return {}; }

// These ask the kernels.
Needs attention::needs_of(const attention::Problem&, const Device&) { return kNeedsOfTiled; }
bool attention::beats_torch(const attention::Problem&, bool, const Device&) { return false; }
bool attention::is_faster_unfused(const attention::Problem&, const Device&) { return false; }
bool conv::beats_torch(const conv::Problem&, bool, const Device&) { return false; }

#else

namespace {

// Has a case for each Launch.
struct RunOnGpu {
  Context context;

  void operator()(const ProductLaunch& x) {
    context.prepared_b = x.prepared_b;
    execute(x.problem, x.plan, context);
  }
  void operator()(const GroupedLaunch& x) { execute_groups(x.problem, x.plan, context); }
  void operator()(const AttentionLaunch& x) {
    switch (x.step) {
      case AttentionLaunch::Step::kForward:
        return attention::launch_forward(x.problem, context);
      case AttentionLaunch::Step::kBackwardSplit:
        return attention::launch_backward_split(x.problem, x.gradients, context);
      case AttentionLaunch::Step::kQueryGradients:
        return attention::launch_query_gradients(x.problem, x.gradients, x.window, context);
      case AttentionLaunch::Step::kKeyGradients:
        return attention::launch_key_gradients(x.problem, x.gradients, context);
      case AttentionLaunch::Step::kDropoutMask:
        return attention::launch_dropout_mask(x.problem, x.kept, context);
    }
  }
  void operator()(const ConvolutionLaunch& x) {
    conv::launch_convolution(x.problem, x.workspace_cap, context);
  }
  void operator()(const TransposeLaunch& x) {
    launch_transpose(x.from, x.to, x.batch, x.rows, x.cols, context);
  }
  void operator()(const AddLaunch& x) { launch_add(x.a, x.b, x.sum, x.count, context); }
  void operator()(const ComplexBlocks& x) { launch_complex_blocks(x, context); }
  void operator()(const Lift& x) { launch_lift(x, context); }
  void operator()(const linalg::System& x) { linalg::launch_substitution(x, context); }
  void operator()(const linalg::Factoring& x) { linalg::launch_cholesky(x, context); }
  void operator()(const linalg::Copy& x) { linalg::launch_copy(x, context); }
  void operator()(const linalg::LuPanel& x) { linalg::launch_lu_panel(x, context); }
  void operator()(const linalg::RowSwaps& x) { linalg::launch_row_swaps(x, context); }
  void operator()(const linalg::QrPanel& x) { linalg::launch_qr_panel(x, context); }
};

}  // namespace

void Backend::launch(const Launch& launch, const Context& context, Operands) const {
  std::visit(RunOnGpu{context}, launch);
}

// Only for the launches that have no plan to tell it.
std::optional<size_t> Backend::workspace_bytes(const Launch& launch, const Device& facts) const {
  if (const auto* x = std::get_if<ConvolutionLaunch>(&launch)) {
    return conv::workspace_bytes(x->problem, x->workspace_cap, facts);
  }
  if (const auto* x = std::get_if<linalg::LuPanel>(&launch)) {
    return linalg::workspace_bytes(*x, facts);
  }
  if (const auto* x = std::get_if<linalg::QrPanel>(&launch)) {
    return linalg::workspace_bytes(*x, facts);
  }
  const auto& x = std::get<AttentionLaunch>(launch);
  using attention::Direction;
  const bool is_forward = x.step == AttentionLaunch::Step::kForward;
  return attention::workspace_bytes(x.problem,
                                    is_forward ? Direction::kForward : Direction::kBackward, facts);
}

Context Backend::context(c10::Device device) const {
  void* stream = c10::cuda::getCurrentCUDAStream(device.index()).stream();
  return {device_facts(device.index(), stream), stream};
}

const Device& Backend::facts(c10::Device device) const {
  thread_local const Device* last = nullptr;
  if (!last || last->index != device.index()) {
    // A fake tensor's GPU need not exist.
    if (std::max<int>(device.index(), 0) >= c10::cuda::device_count()) return without_code;
    const c10::cuda::CUDAGuard guard(device);
    last = &Backend::context(device).device;
  }
  return *last;
}

void Backend::with_random_numbers(int64_t count, c10::Device device, UseGenerator use) const {
  at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator(device.index());
  const at::PhiloxCudaState state = [&] {
    const c10::cuda::CUDAGuard guard(device);  // it asks whether that GPU's stream is captured
    const std::lock_guard<std::mutex> lock(generator.mutex());
    return generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(count);
  }();
  if (state.captured_) {
    return use({0, state.seed_.ptr}, {state.offset_intragraph_, state.offset_.ptr});
  }
  try {
    use({state.seed_.val}, {state.offset_.val});
  } catch (const c10::OutOfMemoryError&) {
    const std::lock_guard<std::mutex> lock(generator.mutex());
    if (generator.get_offset() == state.offset_.val + round_up(count, 4)) {
      generator.set_offset(state.offset_.val);
    }
    throw;
  }
}

bool is_being_captured(c10::Device device) {
  if (!device.is_cuda()) return false;
  const c10::cuda::CUDAGuard guard(device);
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

std::optional<GpuMemory> gpu_memory(c10::Device device, bool ask_driver) {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  if (!device.is_cuda() || allocator::name() != "native") return std::nullopt;
  constexpr size_t kAllPools = 0;
  const auto stats = allocator::getDeviceStats(device.index());
  const int64_t reserved = stats.reserved_bytes[kAllPools].current;
  // The driver is slow to answer, so it is asked again only once torch has taken or returned
  // memory.
  thread_local struct {
    int index = -1;
    int64_t reserved;
    size_t free, total;
  } last;
  if (ask_driver || last.index != device.index() || last.reserved != reserved) {
    const c10::cuda::CUDAGuard guard(device);
    const c10::cuda::CUDAStreamCaptureModeGuard may_be_capturing(cudaStreamCaptureModeRelaxed);
    C10_CUDA_CHECK(cudaMemGetInfo(&last.free, &last.total));
    last.index = device.index(), last.reserved = reserved;
  }
  const int64_t limit = allocator::getMemoryFraction(device.index()) * last.total;
  const auto& allocated = stats.allocated_bytes[kAllPools];
  return GpuMemory{std::min<int64_t>(last.free + reserved, limit), reserved, allocated.current,
                   allocated.peak};
}

#endif

}  // namespace sgemm
