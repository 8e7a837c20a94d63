// Runs a plan: handles empty sizes, panels and split-K, so that kernels need not.
#pragma once

#include "plan/planner.h"

namespace sgemm {

// `workspace` holds plan.workspace_bytes. Any size may be 0. When alpha is 0, A and B are not read.
void execute(const Problem& problem, const Plan& plan, const Device& device, void* stream,
             void* workspace);

}  // namespace sgemm
