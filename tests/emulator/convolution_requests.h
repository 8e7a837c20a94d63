// Serves the requests of convolution.py.
#pragma once

#include <string>

#include "core/device.h"

namespace emulator {

// Does nothing for another request. `device_with` makes a device of that many SMs.
void serve_convolutions(const std::string& request, sgemm::Device (*device_with)(int));

}  // namespace emulator
