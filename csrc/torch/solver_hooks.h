// What the pybind11 module needs from the solvers, without torch's headers.
#pragma once

#include "plan/solvers.h"

namespace sgemm {

// Runs `work`. Whatever enable() says, this thread's calls of torch's solvers go to ours where
// those win, and are not counted.
void solve_by_name(const std::function<void()>& work);

// For tests, on every thread: takes calls of any size, with leaves of this order. 0 ends that.
void force_solvers(int64_t leaf_order);

// Calls on smaller matrices are all torch's.
int64_t smallest_solver_order();

// For tests: runs `work`, in which `steps` solve for this thread's CPU tensors.
void intercept_solvers(const linalg::Steps& steps, const std::function<void()>& work);

}  // namespace sgemm
