#include "torch/attention_checkpoints.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>

namespace sgemm {
namespace {

// What the forward passes found. Process-wide, since backward passes run on other threads.
constexpr int kOn = 1, kOff = 2, kHasRecomputed = 4;
std::atomic<int> found{0};

}  // namespace

bool follow_checkpoints(bool is_on, bool has_dropout) {
  // A reentrant checkpoint has no hooks, and runs first without grad mode. Only dropout matters to
  // it.
  const bool has_hooks = !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
  if (!has_hooks && !has_dropout) return is_on;
  if (torch::autograd::get_current_graph_task_id() != -1) {
    const int positions = found.fetch_or(kHasRecomputed) & (kOn | kOff);
    return positions == kOn || (positions != kOff && is_on);
  }
  if (has_hooks || !c10::GradMode::is_enabled()) {
    if (found & kHasRecomputed) found = 0;
    found |= is_on ? kOn : kOff;
  }
  return is_on;
}

}  // namespace sgemm
