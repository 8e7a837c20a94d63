#include "torch/gpu.h"

#ifdef SGEMM_WITHOUT_CUDA

namespace sgemm {

void with_gpu_context(c10::Device, c10::function_ref<void(const Context&)>) {
  TORCH_CHECK(false,
              "torch_sgemm was built without kernels (torch had no CUDA, or there was no nvcc); "
              "install what was missing and rebuild");
}

void run_on_gpu(Problem, Choice, c10::Device device) {
  with_gpu_context(device, [](const Context&) {});
}

const Device& gpu_facts(c10::Device) {
  static const Device without_code;
  return without_code;
}

std::optional<GpuMemory> gpu_memory(c10::Device, bool) { return {}; }

}  // namespace sgemm

#else

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "plan/execute.h"
#include "runtime/runtime.h"
#include "torch/frozen.h"
#include "torch/scratch.h"

namespace sgemm {

void with_gpu_context(c10::Device device, c10::function_ref<void(const Context&)> work) {
  const c10::cuda::CUDAGuard guard(device);
  void* stream = c10::cuda::getCurrentCUDAStream(device.index()).stream();
  work({device_facts(device.index(), stream), stream});
}

const Device& gpu_facts(c10::Device device) {
  thread_local const Device* facts = nullptr;
  if (!facts || facts->index != device.index()) {
    static const Device absent;  // a fake tensor's GPU need not exist
    if (std::max<int>(device.index(), 0) >= c10::cuda::device_count()) return absent;
    with_gpu_context(device, [&](const Context& context) { facts = &context.device; });
  }
  return *facts;
}

std::optional<GpuMemory> gpu_memory(c10::Device device, bool ask_driver) {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  if (allocator::name() != "native") return std::nullopt;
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

void run_on_gpu(Problem problem, Choice choice, c10::Device device) {
  with_gpu_context(device, [&](Context context) {
    const std::shared_ptr<const void> frozen = find_frozen(problem, device.index());
    Request request{problem, choice, kWorkspaceCap, frozen != nullptr};
    Plan chosen = remembered_plan(request, context.device);
    // Freed on return, which is safe: the allocator reuses a block only in its stream's order.
    c10::DataPtr workspace;
    if (chosen.workspace_bytes > 0) {
      if (chosen.workspace_bytes > scratch_left()) {
        request.workspace_cap = scratch_left();
        chosen = remembered_plan(request, context.device);
      }
      const auto allocate = [&] {
        workspace = c10::GetAllocator(c10::kCUDA)->allocate(chosen.workspace_bytes);
      };
      if (!try_allocating(chosen.workspace_bytes, device, allocate)) {
        request.workspace_cap = 0;
        const std::vector<Plan> frugal = candidates(request, context.device);
        if (frugal.empty()) {
          allocate();  // if there is no room, this raises torch's error
        } else {
          chosen = frugal.front();
        }
      }
    }
    context.workspace = workspace.get();
    context.prepared_b = frozen.get();
    execute(problem, chosen, context);
  });
}

}  // namespace sgemm

#endif
