// Chooses how to run a grouped product, and runs it.
#pragma once

#include "core/groups.h"
#include "core/kernel.h"

namespace sgemm {

// Grouped products run only on tensor cores, and only where those beat float32 FMA.
bool runs_groups(const Device& device);

struct GroupedPlan {
  Arithmetic arithmetic;
  Tile tile;
  bool transposed;
  size_t workspace_bytes;
};

// A pure function, like plan(). Under a cap of 0, the workspace is a few bytes for each group.
GroupedPlan plan_groups(const GroupedProblem& problem, const Device& device, size_t workspace_cap);

// Not in a build without CUDA.
void execute_groups(const GroupedProblem& problem, const GroupedPlan& plan, Context context);

}  // namespace sgemm
