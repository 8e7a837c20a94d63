// What the pybind11 module needs from the solvers, without torch's headers.
#pragma once

#include "plan/solvers.h"

namespace sgemm {

// Runs `work`. Whatever enable() says, this thread's calls of torch's solvers go to ours where
// those win, and are not counted.
void solve_by_name(const std::function<void()>& work);

// False if no batch of such matrices would be ours.
bool may_take_solver(int64_t order, int64_t columns);

// For tests, on every thread: takes calls of any size, with leaves of this order. 0 ends that.
void force_solvers(int64_t leaf_order);

// For tests: runs `work`, in which `steps` solve for this thread's CPU tensors.
void intercept_solvers(const linalg::Steps& steps, const std::function<void()>& work);

}  // namespace sgemm
