// enable(), as torch_sgemm._C sees it.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "plan/planner.h"

namespace sgemm {

// Routes aten's ops to `choice`, or with none gives them back.
void override_aten(std::optional<Choice> choice);

// The calls since the library was loaded, by their line in report() and by why they were left to
// torch. The reason is empty for those that were taken.
std::map<std::pair<std::string, std::string>, int64_t> override_counts();

// The ops that this torch lacks, or has with other arguments, so that no override could be put in
// front of them.
std::vector<std::string> missing_ops();

// Runs `work`. Whatever enable() says, this thread's calls of torch's solvers go to ours where
// those win, and are not counted.
void solve_by_name(const std::function<void()>& work);

// False if no batch of such matrices would be ours.
bool may_take_solver(int64_t order, int64_t columns);

// Through Python's `warnings`, which TORCH_WARN does not reach from torch.ops. It takes the GIL, so
// hold no lock.
void warn_in_python(const std::string& message);

}  // namespace sgemm
