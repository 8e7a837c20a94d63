#include "probe_request.h"

#include <cstdio>

#include "runtime/launch.cuh"
#include "runtime/probe_sums.cuh"

namespace emulator {

void serve_probe(const sgemm::Device& device) {
  using namespace sgemm;
  SumsReading reading;
  launch(+[](SumsReading* to) { *to = read_sums(); }, {1, 32}, {device, nullptr}, &reading);
  std::printf("(%d, %d, %d, %d)\n", reading.fraction_bits, reading.step, reading.truncates,
              tensor_sums_of(reading, device) == device.tensor_sums);
}

}  // namespace emulator
