// The part of torch_sgemm._C with which a profile holds the main thread still.
#pragma once

#include <pybind11/pybind11.h>

namespace sgemm {

void bind_pause(pybind11::module_& module);

}  // namespace sgemm
