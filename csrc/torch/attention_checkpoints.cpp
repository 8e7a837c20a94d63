#include "torch/attention_checkpoints.h"

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/core/Tensor.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <string_view>
#include <typeinfo>

namespace sgemm {
namespace {

using torch::autograd::Node;

// A place in the order in which autograd makes its nodes, which each thread numbers by itself.
struct Moment {
  uint64_t thread, next_node;

  static Moment now() {
    return {at::RecordFunction::currentThreadId(), at::sequence_number::peek()};
  }
  bool follows(const Node& node) const {
    return thread == node.thread_id() && next_node > node.sequence_nr();
  }
};

// A call with dropout, in the first pass of a reentrant checkpoint.
struct FirstCall {
  Moment moment;
  size_t generator_state;
  bool is_on;
};

// What the forward passes found. Process-wide, since backward passes run on other threads.
constexpr int kOn = 1, kOff = 2, kHasRecomputed = 4;
std::atomic<int> found{0};

constexpr size_t kMostFirstCalls = 1 << 16;
std::mutex history_mutex;
std::deque<FirstCall> first_calls;
std::optional<Moment> first_enable;

bool has_hooks() { return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty(); }

// Unlike no_grad, the forward of an autograd.Function also turns forward mode off.
bool is_in_a_functions_forward() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return !state.get_fw_grad_mode() && !state.get_inference_mode();
}

// As a reentrant checkpoint's is. torch does not export the type.
bool is_of_a_python_function(const Node& node) {
  return std::string_view(typeid(node).name()).find("PyNode") != std::string_view::npos;
}

// torch also tells the state while it captures a CUDA graph, since its checkpoint needs that.
size_t hash_of_generator(c10::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard<std::mutex> lock(generator.mutex());
  const at::Tensor state = generator.get_state();
  return std::hash<std::string_view>()(
      {static_cast<const char*>(state.const_data_ptr()), state.nbytes()});
}

// The setting in the first pass, if it is known. A checkpoint restores the generator, so its state
// names the call. If reseeding repeats a state, the earliest call after the node is the node's own.
std::optional<bool> recall(const Node& node, bool has_dropout, c10::Device device) {
  const std::lock_guard<std::mutex> lock(history_mutex);
  if (first_enable && first_enable->follows(node)) return false;
  if (!has_dropout || !is_of_a_python_function(node)) return std::nullopt;
  const size_t generator_state = hash_of_generator(device);
  std::optional<bool> was_on;
  for (auto call = first_calls.rbegin(); call != first_calls.rend(); ++call) {
    if (call->moment.thread != node.thread_id()) continue;
    if (!call->moment.follows(node)) break;
    if (call->generator_state == generator_state) was_on = call->is_on;
  }
  return was_on;
}

void remember(const FirstCall& call) {
  const std::lock_guard<std::mutex> lock(history_mutex);
  if (first_calls.size() == kMostFirstCalls) first_calls.pop_front();
  first_calls.push_back(call);
}

bool as_first_computed(bool is_on, bool has_dropout, c10::Device device) {
  const int positions = found.fetch_or(kHasRecomputed) & (kOn | kOff);
  const auto node = torch::autograd::get_current_node();
  const std::optional<bool> was_on = node ? recall(*node, has_dropout, device) : std::nullopt;
  return was_on.value_or(positions == kOn || (positions != kOff && is_on));
}

}  // namespace

void begin_following_checkpoints() {
  // Inside a checkpoint, its node is older than enable() and its attention is not.
  if (has_hooks() || is_in_a_functions_forward()) return;
  const std::lock_guard<std::mutex> lock(history_mutex);
  first_enable = Moment::now();
}

bool follow_checkpoints(bool is_on, bool has_dropout, c10::Device device) {
  // A reentrant checkpoint has no hooks, and runs first without grad mode. Only dropout matters to
  // it.
  if (!has_hooks() && !has_dropout) return is_on;
  if (torch::autograd::get_current_graph_task_id() != -1) {
    is_on = as_first_computed(is_on, has_dropout, device);
  } else if (has_hooks() || !c10::GradMode::is_enabled()) {
    if (found & kHasRecomputed) found = 0;
    found |= is_on ? kOn : kOff;
  }
  // A recomputation is also the first pass of any checkpoint inside it.
  if (has_dropout && is_in_a_functions_forward()) {
    remember({Moment::now(), hash_of_generator(device), is_on});
  }
  return is_on;
}

}  // namespace sgemm
