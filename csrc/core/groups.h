// Products whose sizes only the GPU knows: one axis is cut into groups, each with a product of its
// own.
#pragma once

#include "core/problem.h"

namespace sgemm {

enum class GroupedAxis {
  kRows,   // of A and D. B has a matrix for each group. Rows past the last group become zeros
  kDepth,  // K. D has a matrix for each group, which is zeros if the group is empty
};

// Each size is at least 1 and fits an int. The batch stride of an operand that is one matrix is 0.
// Nothing past the last group is read, and D overlaps nothing.
struct GroupedProblem {
  GroupedAxis axis;
  int64_t groups, m, n, k;
  // On the GPU, and contiguous: where each group ends. One that falls counts as the largest before
  // it, or 0, and one past the end of the axis as that end.
  const int32_t* ends;
  Input a;   // m x k
  Input b;   // k x n
  Output d;  // m x n
};

}  // namespace sgemm
