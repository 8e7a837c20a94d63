#pragma once

#include "core/device.h"

namespace emulator {

// Prints what the probe reads of the sums, and whether it takes them for the device's.
void serve_probe(const sgemm::Device& device);

}  // namespace emulator
