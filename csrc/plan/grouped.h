// Chooses how to run a grouped product, and runs it.
#pragma once

#include "plan/planner.h"

namespace sgemm {

// Grouped products run only on tensor cores, and only where those beat float32 FMA.
bool runs_groups(const Device& device);

// Where groups of K are long and their tiles few, they are better cut into slices of at most this
// length, which fill the GPU and keep the sums short. Otherwise 0.
int64_t slice_length(const GroupedProblem& problem, const Device& device);

struct GroupedPlan {
  const Kernel* kernel;
  const Variant* variant;
  bool transposed;
  Panel panel;  // its batch counts groups
  size_t workspace_bytes;
  double seconds;  // predicted
};

double predicted_seconds(const GroupedProblem& whole, const GroupedPlan& plan,
                         const CostModel& model);

// The best first.
std::vector<GroupedPlan> group_candidates(const GroupedProblem& problem, const Device& device,
                                          size_t workspace_cap);

// The first of those, remembered like a product's plan. Under a cap of 0, the workspace is a few
// bytes for each group.
GroupedPlan plan_groups(const GroupedProblem& problem, const Device& device, size_t workspace_cap);

// Against torch, which makes a product for each group. `device` must never change or move.
bool is_clear_win(const GroupedProblem& problem, const Device& device);

// The panel that starts at this group, row and column. Its list is not laid out yet.
GroupPanel group_panel(const GroupedProblem& whole, const GroupedPlan& plan, const Panel& first);

// Not in a build without CUDA.
void execute_groups(const GroupedProblem& problem, const GroupedPlan& plan, Context context);

}  // namespace sgemm
