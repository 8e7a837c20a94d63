#include "torch/attention_tracing.h"

#include <torch/csrc/utils/pybind.h>

namespace sgemm {
namespace {

template <class Result, class Argument>
Result ask_python(const char* function, const Argument& argument) {
  const pybind11::gil_scoped_acquire gil;
  return pybind11::cast<Result>(
      pybind11::module_::import("torch_sgemm._tracing").attr(function)(argument));
}

}  // namespace

int64_t hint_of(const c10::SymInt& symbol) {
  if (const std::optional<int64_t> value = symbol.maybe_as_int()) return *value;
  return ask_python<int64_t>("hint_of", symbol);
}

TracedCall judge_traced_call(c10::ArrayRef<at::Tensor> tensors) {
  const auto [may_be_taken, is_counted] = ask_python<std::pair<bool, bool>>("judge", tensors.vec());
  return {may_be_taken, is_counted};
}

}  // namespace sgemm
