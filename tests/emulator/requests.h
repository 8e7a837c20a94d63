// A request is a line that names it, then binary numbers and operands; see Emulator.ask().
#pragma once

#include <initializer_list>
#include <string>
#include <utility>

#include "core/device.h"
#include "operand.h"

namespace emulator {

// A file names the functions that serve its requests in a constant of this type.
struct Requests {
  Requests(std::initializer_list<std::pair<const std::string, void (*)()>> servers);
};

std::string read_line();

sgemm::Device emulated_device(int sm_count = 4);

}  // namespace emulator
