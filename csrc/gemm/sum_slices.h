// The second launch of split-K.
#pragma once

#include "core/kernel.h"

namespace sgemm {

// Finishes the problem with the sum of the slices as its product, which is 0 if there are none.
// `partials` is contiguous: batch x k_slices x m x n.
void launch_sum_slices(const Problem& problem, const float* partials, int k_slices,
                       const Context& context);

}  // namespace sgemm
