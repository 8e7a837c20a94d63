#include "torch/common/sample.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/thread_pool.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <chrono>
#include <future>
#include <map>

#include "torch/common/backend.h"
#include "torch/common/timeline.h"
#include "torch/common/torch_private.h"

namespace sgemm {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr double kPauseWhenFull = 1;

std::atomic<bool> is_sampling{false}, is_any_thread_checking{false};
thread_local bool is_this_thread_checking = false;

std::mutex due_mutex;
auto& due = *new std::map<const char*, std::chrono::time_point<Clock, Seconds>>;

bool is_due(const char* line) {
  const std::lock_guard<std::mutex> lock(due_mutex);
  return due[line] <= Clock::now();
}

void put_off(const char* line, double seconds) {
  const std::lock_guard<std::mutex> lock(due_mutex);
  due[line] = Clock::now() + Seconds(seconds);
}

}  // namespace

void set_sampling(bool is_on) {
  const std::lock_guard<std::mutex> lock(due_mutex);
  due.clear();
  is_sampling = is_on;
}

bool is_checking() { return is_any_thread_checking && is_this_thread_checking; }

// Every op that enable() takes begins with a tensor.
c10::Device Sample::device() const { return arguments_[0].toTensor().device(); }

bool Sample::prepare(const char* line, bool is_in_place) {
  if (!is_sampling || !is_due(line)) return false;
  arguments_ = box_();
  if (is_being_captured(device())) return false;
  try {
    for (c10::IValue& x : arguments_) {
      if (is_in_place && x.isTensor()) x = x.toTensor().clone();
    }
  } catch (const c10::OutOfMemoryError&) {
    arguments_.clear();
    put_off(line, kPauseWhenFull);
    return false;
  }
  return true;
}

void Sample::check_lines(const c10::Stack& results) {
  if (is_any_thread_checking.exchange(true)) return;  // a check may set torch's global flags
  const auto done = c10::make_scope_exit([] { is_any_thread_checking = false; });
  const c10::FunctionSchema& schema = op_.schema();
  TakenCall call{nullptr,       schema.name(), {}, results, torch_private::running_node(),
                 pthread_self()};
  for (size_t i = 0; i < arguments_.size(); ++i) {
    call.arguments.emplace_back(schema.arguments()[i].name(), arguments_[i]);
  }
  const c10::Stream stream = torch_private::current_stream(device());
  const auto check = std::make_shared<std::packaged_task<void()>>([&] {
    is_this_thread_checking = true;
    const c10::StreamGuard guard(stream);
    const torch_private::NoTf32InCublas no_tf32;  // as in the call, whatever the flags say
    LabelScope label;
    label.set({"verify"});
    for (const char* line : lines_) {
      call.line = line;
      put_off(line, check_in_python(call));
    }
  });
  std::future<void> checked = check->get_future();
  // Always the same thread, since torch keeps cuDNN's plans for each.
  static auto& checking_thread = *new c10::ThreadPool(1);
  checking_thread.run([check] { (*check)(); });
  without_gil([&] { checked.get(); });
}

}  // namespace sgemm
