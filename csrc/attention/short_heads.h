// Short heads, a way for both directions that needs no workspace. Plain C++, for the cost model
// too.
#pragma once

#include "attention/attention.h"

namespace sgemm::attention {

bool has_short_heads(const Problem&, const Device&);
size_t short_heads_shared_bytes(const Problem&);
void launch_short_forward(const Problem&, const Context&);
void launch_short_backward(const Problem&, const Gradients&, const Window&, const Context&);

}  // namespace sgemm::attention
