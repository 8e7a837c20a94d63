// Runs a plan: handles empty sizes, panels and split-K, so that kernels need not.
#pragma once

#include "plan/planner.h"

namespace sgemm {

// The context brings plan.workspace_bytes of workspace, and the prepared B if the request had one.
// Any size may be 0. When alpha is 0, A and B are not read.
void execute(const Problem& problem, const Plan& plan, Context context);

}  // namespace sgemm
