// Prints what the probe reads of the sums, and whether it takes them for the device's.
#include <cstdio>

#include "requests.h"
#include "runtime/launch.cuh"
#include "runtime/probe_sums.cuh"

namespace emulator {
namespace {

void probe() {
  using namespace sgemm;
  const Device device = emulated_device();
  SumsReading reading;
  launch(+[](SumsReading* to) { *to = read_sums(); }, {1, 32}, {device, nullptr}, &reading);
  std::printf("(%d, %d, %d, %d)\n", reading.fraction_bits, reading.step, reading.truncates,
              tensor_sums_of(reading, device) == device.tensor_sums);
}

const Requests kRequests{{"probe", probe}};

}  // namespace
}  // namespace emulator
