// What conv/convolution.h offers, for one device. Tests put a stand-in in its place.
#pragma once

#include <functional>

#include "conv/convolution.h"

namespace sgemm {

struct ConvolutionKernels {
  std::function<bool(const conv::Problem&)> beats_torch;
  std::function<std::optional<size_t>(const conv::Problem&, size_t cap)> workspace_bytes;
  std::function<void(const conv::Problem&, size_t cap, void* workspace)> launch;
};

}  // namespace sgemm
