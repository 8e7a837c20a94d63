// Everything that a Backend can be asked to launch. Each needs a case in backend.cpp, for the GPU,
// and one in testing/launch_records.h, for the stand-in.
#pragma once

#include <variant>

#include "attention/attention.h"
#include "conv/convolution.h"
#include "gemm/real_forms.h"
#include "plan/grouped.h"
#include "plan/solvers.h"

namespace sgemm {

struct ProductLaunch {
  const Problem& problem;
  const Plan& plan;
  const void* prepared_b;
};

struct GroupedLaunch {
  const GroupedProblem& problem;
  const GroupedPlan& plan;
};

// One call of a launcher in attention/attention.h.
struct AttentionLaunch {
  enum class Step { kForward, kBackwardSplit, kQueryGradients, kKeyGradients, kDropoutMask } step;
  const attention::Problem& problem;
  attention::Gradients gradients{};
  attention::Window window{};
  uint8_t* kept = nullptr;  // the mask of dropout
};

struct ConvolutionLaunch {
  const conv::Problem& problem;
  size_t workspace_cap;
};

// These two are as in ladder/memory_bound.h.
struct TransposeLaunch {
  Input from;
  float* to;
  int64_t batch, rows, cols;
};

struct AddLaunch {
  const float *a, *b;
  float* sum;
  int64_t count;
};

using Launch =
    std::variant<ProductLaunch, GroupedLaunch, AttentionLaunch, ConvolutionLaunch, TransposeLaunch,
                 AddLaunch, ComplexBlocks, Lift, linalg::System, linalg::Factoring, linalg::Copy,
                 linalg::LuPanel, linalg::RowSwaps, linalg::QrPanel>;

}  // namespace sgemm
