// What the CUDA runtime can tell the host. No CUDA header is needed to include this.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/device.h"

namespace sgemm {

// The facts for work in `stream`, whose context may hold only a share of the GPU. They are read on
// first use, and kept. That GPU must be the current one; a thread with no context is given its.
const Device& device_facts(int index, void* stream);

struct LaunchReport {
  std::string function;  // mangled
  int64_t blocks;
  int threads;
  int registers;        // for each thread
  size_t shared_bytes;  // static and dynamic, for each block
  size_t local_bytes;   // spills and stack, for each thread
  int resident_blocks;  // for each SM
};

// Runs `work`, and describes each kernel that it launched from this thread.
std::vector<LaunchReport> report_launches(const std::function<void()>& work);

}  // namespace sgemm
