// enable(verify=True): hands some of the calls that our kernels took to Python, to be checked.
//
// A check runs in a thread of its own while the caller waits. So it meets none of the caller's
// modes, hooks, transforms or compiler, and leaves no trace in them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace sgemm {

struct TakenCall {
  const char* line;  // of report()
  std::string op;    // aten's
  std::vector<std::pair<std::string, c10::IValue>> arguments;
  c10::Stack results;
  std::string node;  // autograd's, in a backward pass
  uint64_t thread;   // the caller, as Python's `threading` knows it
};

// While it is on, the next call on each line is due, and then as check_in_python() says.
void set_sampling(bool is_on);

// Gives the seconds until that line is due again.
double check_in_python(const TakenCall& call);

// Lets other threads run Python during `wait`.
void without_gil(c10::function_ref<void()> wait);

// A check needs torch's own kernels.
bool is_checking();

// One call of an op, which may count on several lines.
class Sample {
 public:
  Sample(const c10::OperatorHandle& op, c10::function_ref<c10::Stack()> arguments)
      : op_(op), box_(arguments) {}

  // Before our kernels run: whether the line is due. If so, it keeps the arguments, or copies of
  // them if the call may overwrite one.
  bool prepare(const char* line, bool is_in_place);

  // After they have run.
  void add(const char* line) { lines_.push_back(line); }

  template <class... Results>
  void check(const std::tuple<Results...>& results) {
    std::apply([&](const auto&... each) { check_all(each...); }, results);
  }
  void check(const at::Tensor& result) { check_all(result); }

 private:
  template <class... Results>
  void check_all(const Results&... results) {
    if (!lines_.empty()) check_lines({results...});
  }
  void check_lines(const c10::Stack& results);
  c10::Device device() const;

  const c10::OperatorHandle& op_;
  c10::function_ref<c10::Stack()> box_;
  c10::Stack arguments_;
  std::vector<const char*> lines_;
};

}  // namespace sgemm
