// What the planner and the launchers know about a GPU. Plain data, so tests can invent one.
#pragma once

#include <string>

#include "core/architecture.h"

namespace sgemm {

// How an instruction of the tensor cores adds its products; docs/accuracy.md has both models.
enum class TensorSums {
  kUnknown,
  kAmpere,  // also Turing's and Ada's: 8 float16 products in a step, with 24 fraction bits
  kHopper,  // also Blackwell's: 16 of them, with 25
};

struct Device {
  std::string name;
  int index = 0;
  int capability = 0;  // 90 for compute capability 9.0
  // What the code that this GPU loads was compiled for; 0 if there is none.
  int code_capability = 0;
  bool code_is_specific = false;  // as sm_90a is
  int sm_count = 0;
  size_t shared_per_block = 0;  // bytes, with the opt-in
  size_t shared_per_sm = 0;
  size_t l2_bytes = 0;
  double fma_flops = 0;      // float32 peak on CUDA cores, FLOP/s
  double tensor_ratio = 0;   // TF32 peak, or half the float16 peak, over fma_flops
  double float64_ratio = 0;  // the float64 peak on CUDA cores, over fma_flops
  TensorSums tensor_sums = TensorSums::kUnknown;
  double bytes_per_second = 0;
  int cluster_blocks = 1;  // the largest cluster that can launch
  int withheld_sms = 0;    // of sm_count, those that the stream's context may not use

  const Architecture& architecture() const { return architecture_of(capability); }

  // These ask about the code that it loads, which may use less than the GPU could. Tensor cores
  // count only if it is known how they add.
  bool has(Features wanted) const;
  bool meets(const Needs& needs) const {
    return has(needs.features) && needs.shared_bytes <= shared_per_block;
  }
  // With what to do about it; empty if it has them.
  std::string why_lacks(Features wanted) const;
};

}  // namespace sgemm
