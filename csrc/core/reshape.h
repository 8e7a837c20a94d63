// Rewrites of a problem that leave its result alone. The planner costs them; execute() runs them.
#pragma once

#include "core/problem.h"

namespace sgemm {

// Folds a batch that shares one B into M, and settles the strides that a size of 1 leaves free.
Problem simplified(Problem problem);

// The problem whose D is `partials`: one unscaled m x n matrix for each slice of K. It may have
// fewer slices than asked for, since each is a whole number of 64s.
Problem sliced(const Problem& problem, int k_slices, float* partials);

// Threads that share the sum of one entry's slices.
inline int threads_for_each_sum(int k_slices) { return k_slices > 64 ? 16 : k_slices > 16 ? 4 : 1; }

// The room that `partials` needs, as a multiple of 256 bytes; 0 for a problem that is not sliced.
uint64_t partials_bytes(const Problem& sliced_problem);

}  // namespace sgemm
