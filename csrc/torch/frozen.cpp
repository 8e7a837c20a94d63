// Entries are found by address alone. That is safe, since the GPU checks their content on each use.
#include "torch/frozen.h"

#ifndef SGEMM_WITHOUT_CUDA

#include <ATen/core/Tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_map>

#include "gemm/fp16x3/fp16x3.h"
#include "torch/gpu.h"
#include "torch/hooks.h"

namespace sgemm {
namespace {

struct Frozen {
  Problem shape;  // only its b, n and k
  c10::DataPtr kept;
  const volatile int* changed;
};

// Never destroyed: at exit, the allocator may be gone first.
struct Registry {
  std::mutex mutex;
  std::unordered_map<const void*, std::shared_ptr<Frozen>> by_address;
  int *next_flag = nullptr, *end_of_flags = nullptr;

  // Host memory that a kernel can write. None is reused, as a kernel may outlive its entry.
  int* new_flag() {
    constexpr int kPage = 1024;
    if (next_flag == end_of_flags) {
      const auto options = at::TensorOptions(at::kInt).pinned_memory(true);
      next_flag = (new at::Tensor(at::zeros({kPage}, options)))->mutable_data_ptr<int>();
      end_of_flags = next_flag + kPage;
    }
    return next_flag++;
  }
}& registry = *new Registry;

// `b` is K x N. Returns whether it could be kept.
bool freeze(const at::Tensor& b) {
  TORCH_CHECK(b.dim() == 2 && b.scalar_type() == at::kFloat,
              "sgemm._freeze takes a float32 matrix");
  Problem shape{1, 0, b.size(1), b.size(0)};
  shape.b = {b.const_data_ptr<float>(), b.stride(0), b.stride(1), 0};
  const size_t bytes = fp16x3_kept_bytes(shape);
  bool kept = false;
  with_gpu_context(b.device(), [&](const Context& context) {
    if (bytes == 0 || !why_unusable(*find_kernel("fp16x3"), context.device).empty()) return;
    c10::DataPtr memory = c10::GetAllocator(c10::kCUDA)->allocate(bytes);
    const std::lock_guard<std::mutex> lock(registry.mutex);
    int* changed = registry.new_flag();
    launch_fp16x3_keep(shape, memory.get(), changed, context);
    c10::cuda::getCurrentCUDAStream().synchronize();  // so that any stream may use it
    registry.by_address[shape.b.data].reset(new Frozen{shape, std::move(memory), changed});
    kept = true;
  });
  return kept;
}

void unfreeze(int64_t address) {
  const std::lock_guard<std::mutex> lock(registry.mutex);
  registry.by_address.erase(reinterpret_cast<const void*>(address));
}

}  // namespace

std::shared_ptr<const void> find_frozen(const Problem& p, c10::Device device) {
  std::unique_lock<std::mutex> lock(registry.mutex);
  const auto found = registry.by_address.find(p.b.data);
  if (found == registry.by_address.end()) return nullptr;
  const std::shared_ptr<Frozen> frozen = found->second;
  const Problem& shape = frozen->shape;
  const bool same_view = p.n == shape.n && p.k == shape.k && p.b.row_stride == shape.b.row_stride &&
                         p.b.col_stride == shape.b.col_stride;
  // A graph could outlive the entry.
  if (!same_view ||
      c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None) {
    return nullptr;
  }
  if (*frozen->changed) {
    registry.by_address.erase(found);
    lock.unlock();
    warn_in_python(
        "torch_sgemm: a frozen weight was written to, and is frozen no longer. All results used "
        "its new values; call freeze() again to regain the speed");
    return nullptr;
  }
  c10::cuda::CUDACachingAllocator::recordStream(frozen->kept,
                                                c10::cuda::getCurrentCUDAStream(device.index()));
  return {frozen, frozen->kept.get()};
}

TORCH_LIBRARY_FRAGMENT(sgemm, library) {
  library.def("_freeze(Tensor b) -> bool");
  library.impl("_freeze", c10::DispatchKey::CUDA, TORCH_FN(freeze));
  library.def("_unfreeze(int address) -> ()", unfreeze);
}

}  // namespace sgemm

#endif
