// CPU products pass through here too, so nothing on a call's way has a lock, which a forked child
// could find taken for good.
#include "torch/common/route.h"

#include <atomic>
#include <mutex>

#include "torch/common/enable.h"
#include "torch/common/scoped.h"

namespace sgemm {
namespace {

// A Choice in one word. It is the whole process's, since backward passes run on other threads.
struct alignas(4) Setting {
  bool is_on;
  uint8_t policy;
  uint16_t kernel;
};

std::atomic<Setting> setting{Setting{}};
thread_local bool is_solving_by_name = false;
thread_local int depth_in_our_ops = 0;

// A list that only grows. It may have several entries for the same words.
struct Count {
  const Line& line;
  Reason reason;
  std::atomic<int64_t> calls;
  Count* next;
};

std::atomic<Count*> counts{nullptr};

void count(const Line& line, Reason reason) {
  for (Count* entry = counts; entry; entry = entry->next) {
    if (&entry->line == &line && entry->reason == reason) return void(++entry->calls);
  }
  auto* entry = new Count{line, reason, {1}, counts};
  while (!counts.compare_exchange_weak(entry->next, entry)) continue;
}

std::vector<std::string> missing;  // under the GIL

void override_solvers_once() {
  static std::once_flag registered;
  std::call_once(registered, override_solvers);
}

}  // namespace

std::optional<Attempt> Attempt::of(const Line& line, c10::DispatchKeySet keys) {
  const Setting now = setting;
  const bool is_by_name = line.is_solver && is_solving_by_name;
  if ((!now.is_on && !is_by_name) || is_checking()) return {};
  const bool is_on_cpu = backend().device_type == c10::kCPU;
  if (keys.highestPriorityTypeId() !=
      (is_on_cpu ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA)) {
    return {};
  }
  if (is_by_name) return Attempt{Choice{}, true};
  const auto policy = static_cast<Policy>(now.policy);
  return Attempt{{policy, policy == Policy::kNamed ? &kernel_table()[now.kernel] : nullptr}};
}

bool Attempt::takes(const Line& line, c10::function_ref<Reason()> judge,
                    c10::function_ref<Reason()> run, bool is_in_place) const {
  const bool is_counted = depth_in_our_ops == 0;
  Reason reason = choice.policy == Policy::kAuto ? kTaken : line.unless_auto;
  try {
    if (reason == kTaken) reason = judge();
  } catch (const c10::Error&) {
    reason = kUnusual;
  }
  const int64_t launches = Stream::launches_so_far();
  try {
    if (reason == kTaken) {
      const bool is_sampled = is_counted && sample && sample->prepare(line.name, is_in_place);
      const InsideOurOp inside;
      LabelScope ours;
      if (is_counted) ours.set({line.name, ""});
      reason = run();
      if (is_sampled && reason == kTaken) sample->add(line.name);
    }
  } catch (const c10::OutOfMemoryError&) {
    if (!torch_may_stand_in() || (is_in_place && Stream::launches_so_far() != launches)) throw;
    reason = line.when_full;
  } catch (const c10::LinAlgError&) {  // which is the call's result
    if (is_counted) count(line, kTaken);
    throw;
  }
  if (is_counted) count(line, reason);
  if (is_counted && label && reason != kTaken) label->set({line.name, reason});
  return reason == kTaken;
}

InsideOurOp::InsideOurOp() { ++depth_in_our_ops; }
InsideOurOp::~InsideOurOp() { --depth_in_our_ops; }

bool Attempt::torch_may_stand_in() const {
  return (choice.policy == Policy::kAuto || choice.policy == Policy::kIeee) &&
         !must_be_deterministic();
}

void register_for_good(const std::string& op, c10::DispatchKey key,
                       c10::function_ref<torch::CppFunction(const c10::OperatorHandle&)> make) {
  const std::string name = "aten::" + op;
  try {
    const auto handle = c10::Dispatcher::singleton().findSchema(torch::jit::parseName(name));
    TORCH_CHECK(handle);
    auto* library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    library->impl(name.c_str(), make(*handle));
  } catch (const c10::Error&) {
    missing.push_back(name);
  }
}

void override_aten(std::optional<Choice> choice) {
  if (!choice) return setting.store(Setting{});
  static std::once_flag registered;
  std::call_once(registered, [] {
    override_products();
    override_grouped();
    override_attention();
    override_convolutions();
    override_solvers_once();
    override_lu();
    override_qr();
    override_svd();
  });
  const auto kernel = choice->kernel ? choice->kernel - kernel_table().data() : 0;
  setting = Setting{true, static_cast<uint8_t>(choice->policy), static_cast<uint16_t>(kernel)};
}

std::map<std::pair<std::string, std::string>, int64_t> override_counts() {
  std::map<std::pair<std::string, std::string>, int64_t> calls;
  for (const Count* entry = counts; entry; entry = entry->next) {
    calls[{entry->line.name, entry->reason ? entry->reason : ""}] += entry->calls;
  }
  return calls;
}

std::vector<std::string> missing_ops() { return missing; }

void solve_by_name(const std::function<void()>& work) {
  override_solvers_once();
  const auto restore = set_for_scope(is_solving_by_name, true);
  const InsideOurOp inside;
  work();
}

}  // namespace sgemm
