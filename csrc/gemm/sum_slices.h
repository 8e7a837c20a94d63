#pragma once

#include "core/kernel.h"

namespace sgemm {

// D = alpha (the sum of the slices) + beta C. `partials` is contiguous: batch x k_slices x m x n.
// With no slices, D = beta C.
void launch_sum_slices(const Problem& problem, const float* partials, int k_slices,
                       const Context& context);

}  // namespace sgemm
