// Hands grouped products to a Python function in place of the GPU, so that tests can compute them.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>

#include "plan/grouped.h"
#include "plan/planner.h"

namespace sgemm {

// The function gets the GroupedProblem as keywords, and the arithmetic that `device` would use. A
// View becomes a tuple of the address and the strides.
inline std::function<void(GroupedProblem)> grouped_stand_in(pybind11::handle function,
                                                            const Device* device) {
  if (function.is_none()) return {};
  if (!device) throw pybind11::value_error("got groups=, but takes it only with device=");
  return [=](const GroupedProblem& p) {
    using namespace pybind11::literals;
    const pybind11::gil_scoped_acquire gil;
    const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
    const auto view = [&](const auto& x) {
      return pybind11::make_tuple(address(x.data), x.row_stride, x.col_stride, x.batch_stride);
    };
    function("cuts_k"_a = p.axis == GroupedAxis::kDepth, "groups"_a = p.groups, "m"_a = p.m,
             "n"_a = p.n, "k"_a = p.k, "ends"_a = address(p.ends), "a"_a = view(p.a),
             "b"_a = view(p.b), "d"_a = view(p.d),
             "arithmetic"_a =
                 arithmetic_name(plan_groups(p, *device, kWorkspaceCap).kernel->arithmetic));
  };
}

}  // namespace sgemm
