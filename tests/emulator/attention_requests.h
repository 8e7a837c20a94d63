// Serves the requests of attention.py.
#pragma once

#include "core/device.h"

namespace emulator {

void attend(const sgemm::Device& device);

}  // namespace emulator
