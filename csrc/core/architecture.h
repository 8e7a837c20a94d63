// What a generation of GPUs can do, and what a kernel needs of one.
#pragma once

#include <cstddef>
#include <vector>

namespace sgemm {

// In the order in which GPUs gained them.
enum Feature : unsigned {
  kFloat16Mma = 1 << 0,  // mma.sync and ldmatrix
  kTf32Mma = 1 << 1,
  kAsyncCopy = 1 << 2,  // cp.async
  kClusters = 1 << 3,
  kDependentLaunch = 1 << 4,  // see Grid::starts_early
  kTma = 1 << 5,
  kWgmma = 1 << 6,
};
using Features = unsigned;

// All that decides where a piece of code runs.
struct Needs {
  Features features = 0;
  size_t shared_bytes = 0;  // of a block; it may be left out if every GPU with the features has it
};

struct Architecture {
  const char* name;  // its cost weights stand under this name in plan/costs/weights.inc
  int capability;    // 90 for compute capability 9.0. It serves all up to the next one's
  Features features;
  Features specific_features;  // only in code for this very capability, such as sm_90a
  int fma_lanes;               // of an SM
  double sgemm_share;          // of their peak, that cuBLAS reaches on the best such card
  double tensor_ratio;         // a usual card's; the probe finds each card's multiple of it
  double mma_sync_share;       // of the tensor cores' peak, that mma.sync can reach
  const char* as_needed;       // completes "it needs", if it is the first with some feature
  bool cublas_emulates;        // float32 in bfloat16, if torch's fp32_precision is "bfx9"
};

// The oldest first.
const std::vector<Architecture>& architectures();

const Architecture& architecture_of(int capability);

}  // namespace sgemm
