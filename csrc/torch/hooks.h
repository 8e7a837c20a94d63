// What the pybind11 module needs from the torch side, without torch's headers.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "core/groups.h"
#include "plan/planner.h"

namespace sgemm {

class AttentionKernels;
struct ConvolutionKernels;

// Takes the place of the GPU. explain() only looks at the Problems; tests compute them.
struct Interception {
  std::function<void(Problem)> handler;

  // With these, tests reach on small tensors what takes a GPU or large ones.
  const Device* device = nullptr;      // the GPU that enable() believes it has
  size_t scratch_cap = kWorkspaceCap;  // see scratch.h
  bool always_copy = false;            // make each copy that can pay, whether it does or not

  const AttentionKernels* attention = nullptr;       // without it, the CPU's attention is torch's
  std::function<void(GroupedProblem)> groups = {};   // without it, they go unseen
  const ConvolutionKernels* convolutions = nullptr;  // without it, the CPU's are torch's
};

// Runs `work`. The Problems of this thread's products, those of CPU tensors too, are intercepted.
void intercept_problems(const Interception& interception, const std::function<void()>& work);

// This thread's, or null.
const Interception* current_interception();

// For a handler: the first address and the bytes of the storage behind A, B, C and D, or behind
// another op's tensors. Some may be copies that the caller never sees.
std::vector<std::pair<uintptr_t, size_t>> intercepted_storages();

// Routes aten's ops to `choice`, or with none gives them back. `on_cpu` takes the CPU's calls in
// place of CUDA's, for tests that intercept the Problems.
void override_aten(std::optional<Choice> choice, bool on_cpu);

// For tests: our kernels take convolutions however small or depthwise, on every thread.
void force_convolutions(bool on);

// The calls since the library was loaded, by op and by why they were left to torch. The reason is
// empty for those that were taken.
std::map<std::pair<std::string, std::string>, int64_t> override_counts();

// Through Python's `warnings`, which TORCH_WARN does not reach from torch.ops. It takes the GIL, so
// hold no lock.
void warn_in_python(const std::string& message);

}  // namespace sgemm
