// The solvers' part of torch_sgemm._C.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>

#include "torch/solver_hooks.h"

namespace sgemm {

// Hands each step to the method of that name, with a View as its address and strides.
inline linalg::Steps steps_of(pybind11::handle stand_in) {
  const auto view = [](const auto& x) {
    return std::tuple(reinterpret_cast<uintptr_t>(x.data), x.batch_stride, x.row_stride,
                      x.col_stride);
  };
  const auto call = [=](const char* method, const auto&... arguments) {
    const pybind11::gil_scoped_acquire gil;
    stand_in.attr(method)(arguments...);
  };
  return {[=](Problem p, linalg::Sums) { call("multiply", p, p.needed != Triangle::kBoth); },
          [=](linalg::System s) {
            call("substitute", s.batch, s.order, s.columns, view(s.triangle), view(s.x), s.is_upper,
                 s.has_unit_diagonal);
          },
          [=](linalg::Factoring f) {
            call("factor", f.batch, f.order, view(f.matrix), reinterpret_cast<uintptr_t>(f.info),
                 f.first_row);
          },
          [=](linalg::Copy c) {
            call("copy", c.batch, c.rows, c.cols, view(c.from), view(c.to), int(c.part),
                 reinterpret_cast<uintptr_t>(c.info));
          }};
}

inline void bind_solvers(pybind11::module_& module) {
  module.attr("LEAF_ORDER") = linalg::kLeafOrder;
  module.def("solve_by_name", &solve_by_name);
  module.def("force_solvers", &force_solvers);
  module.def("may_take_solver", &may_take_solver);
  module.def("intercept_solvers", [](pybind11::handle stand_in, const std::function<void()>& work) {
    intercept_solvers(steps_of(stand_in), work);
  });
}

}  // namespace sgemm
