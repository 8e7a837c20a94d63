#include "torch/common/timeline.h"

#include <ATen/record_function.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <mutex>
#include <utility>

namespace sgemm {
namespace {

constexpr size_t kMostMarks = 1 << 20;

std::atomic<bool> is_recording{false};
std::mutex marks_mutex;
std::vector<Mark>& marks = *new std::vector<Mark>;  // other threads may still run at exit
at::CallbackHandle op_observer;
thread_local Label current_label;

void mark(Label label) {
  current_label = label;
  if (!is_recording) return;
  thread_local const uint32_t thread = syscall(SYS_gettid);
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  const std::lock_guard<std::mutex> lock(marks_mutex);
  if (marks.size() == kMostMarks) return;
  marks.emplace_back(now.count(), thread, pthread_self(), label.op ? label.op : "", label.reason);
}

// The others are scopes around many ops, such as a compiled graph or a node of autograd's.
bool is_name_of_op(const char* name) { return std::strstr(name, "::") && !std::strchr(name, ' '); }

std::unique_ptr<at::ObserverContext> enter_op(const at::RecordFunction& op) {
  struct Outermost final : at::ObserverContext {
    LabelScope scope;
  };
  if (current_label.op || op.isAsync() || !is_name_of_op(op.name())) return nullptr;
  auto outermost = std::make_unique<Outermost>();
  outermost->scope.set({op.name()});
  return outermost;
}

}  // namespace

void LabelScope::set(Label label) {
  if (!is_recording) return;
  if (!outer_) outer_ = current_label;
  mark(label);
}

LabelScope::~LabelScope() {
  if (outer_) mark(*outer_);
}

void start_timeline() {
  [[maybe_unused]] static const int not_in_a_child =
      pthread_atfork(nullptr, nullptr, [] { is_recording = false; });
  is_recording = true;
  op_observer = at::addGlobalCallback(
      at::RecordFunctionCallback(enter_op).scopes({at::RecordScope::FUNCTION}));
}

size_t timeline_size() {
  const std::lock_guard<std::mutex> lock(marks_mutex);
  return marks.size();
}

std::vector<Mark> stop_timeline() {
  is_recording = false;
  at::removeCallback(op_observer);
  const std::lock_guard<std::mutex> lock(marks_mutex);
  return std::exchange(marks, {});
}

}  // namespace sgemm
