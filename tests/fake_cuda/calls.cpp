// Lets ctypes call the runtime. Each function returns the message that it raised, or null.
#include "runtime/launch.cuh"
#include "runtime/probe.h"
#include "runtime/runtime.h"

namespace {

const char* message_of(const std::function<void()>& work) {
  static std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::runtime_error& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace

sgemm::TensorReading sgemm::probe_tensor_cores(const Device&) {
  ++script.probes;
  return {{script.fraction_bits, script.step, script.truncates != 0}, 1.f * script.mma_clocks};
}

extern "C" {

Script script{};

const char* read_facts(int* code_capability, int* cluster_blocks) {
  return message_of([&] {
    const sgemm::Device& device = sgemm::device_facts(0, nullptr);
    *code_capability = device.code_capability, *cluster_blocks = device.cluster_blocks;
  });
}

const char* read_tensor_cores(double* ratio, double* float64_ratio, int* sums, int* has_mma) {
  return message_of([&] {
    const sgemm::Device& device = sgemm::device_facts(0, nullptr);
    *ratio = device.tensor_ratio, *float64_ratio = device.float64_ratio;
    *sums = static_cast<int>(device.tensor_sums), *has_mma = device.has(sgemm::kFloat16Mma);
  });
}

double flops_for_each_byte() {
  const sgemm::Device& device = sgemm::device_facts(0, nullptr);
  return device.fma_flops / device.bytes_per_second;
}

const char* launch_with(int shared_bytes) {
  return message_of([&] {
    sgemm::Device device;
    device.shared_per_block = 99 << 10;
    sgemm::launch(+[] {}, {1, 32, static_cast<size_t>(shared_bytes)}, {device, nullptr});
  });
}
}
