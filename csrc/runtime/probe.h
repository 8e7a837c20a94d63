// Asks a GPU's tensor cores how fast they are and how they add. Cards of one compute capability
// differ in rate by a factor of two or more, and NVIDIA documents no card's sums.
#pragma once

#include <cmath>

#include "core/device.h"

namespace sgemm {

// Of mma_fp16().
struct SumsReading {
  int fraction_bits;  // that a term keeps, beside the largest
  int step;           // the products that are added at once
  bool truncates;     // terms and sums alike, towards zero; and it keeps subnormal factors
};

struct TensorReading {
  SumsReading sums;
  float clocks;  // from one of a warp's instructions to its next, at best
};

// Waits for one small kernel, in a stream of its own, and so outside any graph that is being
// captured. The device must be the current one, and its code must have mma.sync.
TensorReading probe_tensor_cores(const Device& device);

inline TensorSums tensor_sums_of(const SumsReading& x, const Device& device) {
  const int longest_step = device.code_capability < 80 ? 8 : 16;  // as long as an instruction
  if (x.truncates && x.fraction_bits == 24 && x.step == 8) return TensorSums::kAmpere;
  if (x.truncates && x.fraction_bits == 25 && x.step >= longest_step) return TensorSums::kHopper;
  return TensorSums::kUnknown;
}

// Cards differ from their architecture's usual rate by powers of two. Rounding to one makes the
// answer, and so the plans and the results' bits, the same on every run. Where the rate is cut,
// the cut may be all that limits mma.sync, so no more is credited than was measured.
inline double tensor_ratio_of(double clocks, const Architecture& usual) {
  constexpr double kFlopsOfInstruction = 2 * 16 * 8 * 16, kTensorCoresOfSm = 4;
  const double float16_ratio =
      kTensorCoresOfSm * kFlopsOfInstruction / clocks / 2 / usual.fma_lanes;
  const auto multiple = [&](double share) {
    return std::exp2(std::round(std::log2(float16_ratio / 2 / (usual.tensor_ratio * share))));
  };
  return usual.tensor_ratio *
         multiple(multiple(usual.mma_sync_share) < 1 ? 1 : usual.mma_sync_share);
}

}  // namespace sgemm
