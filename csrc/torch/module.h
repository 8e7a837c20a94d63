// The parts of torch_sgemm._C.
#pragma once

#include <pybind11/pybind11.h>

#include "plan/planner.h"

namespace sgemm {

void bind_plan(pybind11::module_& module);
void bind_costs(pybind11::module_& module);  // bind_plan() calls it
void bind_testing(pybind11::module_& module);
void bind_pause(pybind11::module_& module);

// Raises ValueError, with the names that there are.
Choice to_choice(const std::string& name);

}  // namespace sgemm
