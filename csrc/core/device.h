// What the planner and the launchers know about a GPU. Plain data, so tests can invent one.
#pragma once

#include <cstddef>
#include <string>

namespace sgemm {

struct Device {
  std::string name;
  int index = 0;
  int capability = 0;  // 90 for compute capability 9.0
  // What the code that this GPU loads was compiled for; 0 if there is none.
  int code_capability = 0;
  bool has_wgmma = false;  // that code is sm_90a
  int sm_count = 0;
  size_t shared_per_block = 0;  // bytes, with the opt-in
  size_t shared_per_sm = 0;
  size_t l2_bytes = 0;
  double fma_flops = 0;     // float32 peak on CUDA cores, FLOP/s
  double tensor_ratio = 0;  // TF32 peak on tensor cores over fma_flops
  double bytes_per_second = 0;
  int cluster_blocks = 1;  // the largest cluster that can launch
};

}  // namespace sgemm
