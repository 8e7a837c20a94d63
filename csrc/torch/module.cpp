// torch_sgemm._C, which is private. Tensors never pass through here, but through torch.ops.sgemm.
#include "torch/module.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include <cstdio>
#include <cstdlib>

#include "torch/common/backend.h"
#include "torch/common/enable.h"
#include "torch/common/reasons.h"
#include "torch/common/sample.h"
#include "torch/common/timeline.h"
#include "torch/common/torch_private.h"
#include "torch/products/frozen.h"
#include "torch/products/launch.h"

namespace sgemm {

namespace py = pybind11;

void warn_in_python(const std::string& message) {
  const py::gil_scoped_acquire gil;
  if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) < 0) throw py::error_already_set();
}

double check_in_python(const TakenCall& call) {
  const py::gil_scoped_acquire gil;
  py::dict arguments;
  for (const auto& [name, x] : call.arguments)
    arguments[name.c_str()] = torch_private::toPyObject(x);
  py::list results;
  for (const c10::IValue& x : call.results) results.append(torch_private::toPyObject(x));
  const py::object check = py::module_::import("torch_sgemm._switch").attr("check");
  return check(call.line, call.op, arguments, results, call.node, call.thread).cast<double>();
}

void without_gil(c10::function_ref<void()> wait) {
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check()) released.emplace();
  wait();
}

PYBIND11_MODULE(_C, module) {
#ifdef SGEMM_WITHOUT_CUDA
  module.attr("HAS_CUDA") = false;
#else
  module.attr("HAS_CUDA") = true;
#endif
  bind_plan(module);
  bind_testing(module);
  bind_pause(module);

  module.def("check_kernel", [](const std::string& kernel) { to_choice(kernel); });
  module.def("check_kernel", [](const py::object& other) {
    throw py::type_error("got kernel=" + std::string(py::repr(other)) +
                         ", but takes a string, one of: " + choice_names());
  });

  module.def("override_aten", [](const std::optional<std::string>& kernel) {
    override_aten(kernel ? std::optional(to_choice(*kernel)) : std::nullopt);
  });
  module.def("override_counts", &override_counts);
  module.def("missing_ops", &missing_ops);

  module.def("set_sampling", &set_sampling);
  module.def("start_timeline", &start_timeline);
  module.def("timeline_size", &timeline_size);
  module.def("stop_timeline", &stop_timeline);
  // Turns an exit status of 0 into 1. Python's own exit handlers can neither see nor set it.
  module.def("fail_at_exit", [] {
    on_exit(
        [](int status, void*) {
          if (status == 0) std::fflush(nullptr), std::_Exit(1);
        },
        nullptr);
  });

  module.def("list_problems", &list_problems);
  module.def("b_is_frozen", [](const Problem& problem, int device_index) {
    return find_frozen(problem, device_index) != nullptr;
  });

  module.def("solve_by_name", &solve_by_name);
  module.def("can_run_solvers", [](const std::string& device) {
    return can_run(linalg::kNeeds, c10::Device(device));
  });
  module.def("may_take_solver", &may_take_solver);

  // That GPU must be the current one.
  module.def(
      "device_facts",
      [](c10::DeviceIndex index) { return &backend().context({c10::kCUDA, index}).device; },
      py::return_value_policy::reference);
  module.def("obstacles", &obstacles);
}

}  // namespace sgemm
