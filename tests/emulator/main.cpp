// Emulates the GPU that its argument names, and serves requests until its input ends.
#include <unistd.h>

#include <cstdio>
#include <map>

#include "requests.h"
#include "tensor_core.h"

namespace emulator {

using namespace sgemm;

namespace {

constexpr unsigned kMostSecondsPerRequest = 300;

struct Gpu {
  const char* name;
  int capability;
  size_t shared_kib;
  double float64_ratio;
  int code_capability = std::min(capability, 80);  // so no clusters
};
constexpr Gpu kGpus[] = {{"hopper", 90, 227, 0.5},
                         {"blackwell", 100, 227, 0.5},
                         {"blackwell from 7.5", 100, 64, 0.5, 75},
                         {"ampere", 80, 163, 0.5},
                         {"ada", 89, 99, 1 / 64.},
                         {"turing", 75, 64, 1 / 32.}};
Gpu gpu;

std::map<std::string, void (*)()>& servers() {
  static std::map<std::string, void (*)()> by_request;
  return by_request;
}

}  // namespace

Requests::Requests(std::initializer_list<std::pair<const std::string, void (*)()>> more) {
  servers().insert(more);
}

Device emulated_device(int sm_count) {
  Device device;
  device.name = "emulator";
  device.capability = gpu.capability;
  device.code_capability = gpu.code_capability;
  device.code_is_specific = gpu.capability == 90;
  device.sm_count = sm_count;
  device.shared_per_block = gpu.shared_kib * 1024;
  device.shared_per_sm = device.shared_per_block + (gpu.capability < 80 ? 0 : 1024);
  device.l2_bytes = 1 << 20;
  device.fma_flops = 5e11 * sm_count;
  device.tensor_ratio = 8;
  device.float64_ratio = gpu.float64_ratio;
  device.tensor_sums = adds_as_ampere ? TensorSums::kAmpere : TensorSums::kHopper;
  device.bytes_per_second = 2.3e10 * sm_count;
  return device;
}

std::string read_line() {
  std::string line;
  for (int c; (c = std::getchar()) != EOF && c != '\n';) line += static_cast<char>(c);
  return line;
}

}  // namespace emulator

int main(int count, char** arguments) {
  using namespace emulator;
  for (const Gpu& known : kGpus) {
    if (count > 1 && arguments[1] == std::string(known.name)) gpu = known;
  }
  if (!gpu.name) fault("unknown GPU");
  adds_as_ampere = gpu.capability < 90, has_half_instructions = gpu.code_capability < 80;
  for (std::string request; !(request = read_line()).empty(); alarm(0)) {
    alarm(kMostSecondsPerRequest);
    if (!servers().count(request)) fault("unknown request");
    servers()[request]();
    std::printf("done\n");
    std::fflush(stdout);
  }
}
