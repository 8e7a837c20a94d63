// What only Python knows of tensors that are traced, or are of a subclass. Both take the GIL.
#pragma once

#include <ATen/core/Tensor.h>

namespace sgemm {

int64_t hint_of(const c10::SymInt& symbol);

// For a dynamic size, the one that it was traced with. It adds no guard.
inline int64_t likely_value(const c10::SymInt& size) {
  return size.is_heap_allocated() ? hint_of(size) : size.as_int_unchecked();
}

struct TracedCall {
  bool may_be_taken;  // torch.compile traces it, and will keep the graph apart from torch's own
  bool is_counted;    // it is a real call, or the first of the passes that trace it
};

TracedCall judge_traced_call(c10::ArrayRef<at::Tensor> tensors);

}  // namespace sgemm
