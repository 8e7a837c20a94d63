// The first launch of a grouped product's panel.
#pragma once

#include "core/kernel.h"

namespace sgemm {

// Fills panel.list. If it `clears`, it also writes the zeros of the whole result.
void launch_list_pieces(const GroupedProblem& whole, const GroupPanel& panel, bool clears,
                        const Context& context);

}  // namespace sgemm
