// fp16x3's A-stationary variant, for a short K. Only B goes through the split pass. A block splits
// whole rows of A once, and keeps them in shared memory while B passes by.
#pragma once

#include "gemm/fp16x3/fp16x3.h"

namespace sgemm::fp16x3::stationary {

constexpr int kSide = 64;      // of a tile
constexpr int kThreads = 128;  // one warpgroup
constexpr int kMostSteps = 3;  // with more, too few blocks fit an SM to beat tf32x3
constexpr int kResident = 4;   // blocks on an SM, with up to two steps

inline bool takes(const Problem& p) { return p.k <= kMostSteps * kStepK && takes_vector_stores(p); }

Pass launch_multiply;

}  // namespace sgemm::fp16x3::stationary
