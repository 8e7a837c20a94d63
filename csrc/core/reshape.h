// Rewrites of a problem that leave its result alone. The planner costs them; execute() runs them.
#pragma once

#include <utility>

#include "core/kernel.h"

namespace sgemm {

// Folds a batch that shares one B into M, and settles the strides that a size of 1 leaves free.
Problem simplified(Problem problem);

// Before a row of the result, or before a column.
struct Cut {
  bool is_of_rows;
  int64_t at;
};

// What lies before the cut, and what lies after it.
std::pair<Problem, Problem> parts_of(const Problem& problem, Cut cut);

// Perhaps fewer slices than wanted, since each is a whole number of 64s.
Slices slices_of(int64_t k, int wanted);

// What the kernel computes. Under split-K, its D is `partials`: an unscaled matrix for each slice.
Problem into_partials(Problem problem, Slices slices, float* partials);

// Threads that share the sum of one entry's slices.
inline int threads_for_each_sum(int k_slices) { return k_slices > 64 ? 16 : k_slices > 16 ? 4 : 1; }

// The room that `partials` needs, as a multiple of 256 bytes; 0 for a problem that is not sliced.
uint64_t partials_bytes(const Problem& problem, Slices slices);

}  // namespace sgemm
