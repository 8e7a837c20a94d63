// The one list of kernels. Ops, Python, tests and the command line all read it.
#pragma once

#include <string_view>
#include <vector>

#include "core/kernel.h"

namespace sgemm {

const std::vector<Kernel>& kernel_table();

// Null if there is none of that name.
const Kernel* find_kernel(std::string_view name);

const char* arithmetic_name(Arithmetic arithmetic);

// Whether this GPU, with the code built for it, meets the needs of a variant of the kernel.
bool is_usable(const Kernel& kernel, const Device& device);

// The same, for any kernel of that arithmetic.
bool is_usable(Arithmetic arithmetic, const Device& device);

// The reason if it cannot, and otherwise empty.
std::string why_unusable(const Kernel& kernel, const Device& device);

}  // namespace sgemm
