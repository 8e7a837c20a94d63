// The kernel table, the planner and device facts, for Python.
// Tensors never pass through here, so it needs no torch header.
#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "core/reshape.h"
#include "gemm/fp16x3/variants.h"
#include "plan/execute.h"
#include "plan/grouped.h"
#include "runtime/probe.h"
#include "runtime/runtime.h"
#include "torch/module.h"

namespace sgemm {
namespace {

namespace py = pybind11;
using namespace py::literals;

// A view as Python sees it: address, row stride, column stride, batch stride.
using ViewTuple = std::tuple<uintptr_t, int64_t, int64_t, int64_t>;

template <class T>
View<T> to_view(const ViewTuple& tuple) {
  const auto [address, row_stride, col_stride, batch_stride] = tuple;
  return {reinterpret_cast<T*>(address), row_stride, col_stride, batch_stride};
}

template <auto member>
ViewTuple view_of(const Problem& problem) {
  const auto& view = problem.*member;
  return {reinterpret_cast<uintptr_t>(view.data), view.row_stride, view.col_stride,
          view.batch_stride};
}

// In the order of TensorSums.
constexpr std::array<std::string_view, 3> kNamesOfSums{"unknown", "Ampere", "Hopper"};

// Without a name for its sums, it adds as GPUs of that capability are known to.
Device invented(std::string name, int index, int capability, int code_capability, bool has_wgmma,
                int sm_count, size_t shared_per_block, size_t shared_per_sm, size_t l2_bytes,
                double fma_flops, double tensor_ratio, double float64_ratio,
                std::optional<std::string> sums, double bytes_per_second, int cluster_blocks) {
  const auto found = std::find(kNamesOfSums.begin(), kNamesOfSums.end(),
                               sums.value_or(capability < 90 ? "Ampere" : "Hopper"));
  if (found == kNamesOfSums.end()) throw py::value_error("no such tensor_sums: " + *sums);
  return {name,
          index,
          capability,
          code_capability,
          has_wgmma,
          sm_count,
          shared_per_block,
          shared_per_sm,
          l2_bytes,
          fma_flops,
          tensor_ratio,
          float64_ratio,
          static_cast<TensorSums>(found - kNamesOfSums.begin()),
          bytes_per_second,
          cluster_blocks};
}

void bind_device(py::module_& module) {
  py::class_<Device>(module, "Device")
      .def(py::init(&invented), py::kw_only(), "name"_a, "index"_a = 0, "capability"_a,
           "code_capability"_a, "has_wgmma"_a, "sm_count"_a, "shared_per_block"_a,
           "shared_per_sm"_a, "l2_bytes"_a, "fma_flops"_a, "tensor_ratio"_a,
           "float64_ratio"_a = 0.5, "tensor_sums"_a = py::none(), "bytes_per_second"_a,
           "cluster_blocks"_a = 1)
      .def_readonly("name", &Device::name)
      .def_readonly("index", &Device::index)
      .def_property_readonly("architecture", [](const Device& x) { return x.architecture().name; })
      .def_readonly("capability", &Device::capability)
      .def_readonly("code_capability", &Device::code_capability)
      .def_property_readonly("has_wgmma", [](const Device& device) { return device.has(kWgmma); })
      .def_readonly("sm_count", &Device::sm_count)
      .def_readonly("shared_per_block", &Device::shared_per_block)
      .def_readonly("shared_per_sm", &Device::shared_per_sm)
      .def_readonly("l2_bytes", &Device::l2_bytes)
      .def_readonly("fma_flops", &Device::fma_flops)
      .def_readonly("tensor_ratio", &Device::tensor_ratio)
      .def_readonly("float64_ratio", &Device::float64_ratio)
      .def_property_readonly(
          "tensor_sums",
          [](const Device& x) { return kNamesOfSums[static_cast<int>(x.tensor_sums)]; })
      .def_readonly("bytes_per_second", &Device::bytes_per_second)
      .def_readonly("cluster_blocks", &Device::cluster_blocks);
}

void bind_kernel_table(py::module_& module) {
  py::class_<Variant>(module, "Variant")
      .def_property_readonly(
          "tile", [](const Variant& v) { return py::make_tuple(v.tile.m, v.tile.n, v.tile.k); })
      .def_property_readonly("matrices", [](const Variant& v) { return v.tile.matrices; })
      .def_property_readonly("holds_a",
                             [](const Variant& v) { return v.path_of_a == PathOfA::kHeld; })
      .def_readonly("shared_bytes", &Variant::shared_bytes)
      .def("runs_on", [](const Variant& v, const Device& x) { return x.meets(v.needs()); });
  py::class_<Kernel>(module, "Kernel")
      .def_readonly("name", &Kernel::name)
      .def_readonly("idea", &Kernel::idea)
      .def_readonly("variants", &Kernel::variants)
      .def_property_readonly("arithmetic",
                             [](const Kernel& k) { return arithmetic_name(k.arithmetic); })
      .def_property_readonly("uses_tensor_cores",
                             [](const Kernel& k) { return k.arithmetic != Arithmetic::kFloat32; })
      .def_property_readonly("is_tuned", [](const Kernel& k) { return k.role == Role::kTuned; })
      .def("why_unusable", &why_unusable);
  module.def("kernel_table", &kernel_table, py::return_value_policy::reference);
}

void bind_planner(py::module_& module) {
  py::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("relu", Activation::kRelu)
      .value("gelu", Activation::kGelu)
      .value("root", Activation::kRoot);
  py::enum_<Triangle>(module, "Triangle")
      .value("both", Triangle::kBoth)
      .value("lower", Triangle::kLower)
      .value("upper", Triangle::kUpper);
  py::class_<Problem>(module, "Problem")
      .def(py::init([](int64_t batch, int64_t m, int64_t n, int64_t k, const ViewTuple& a,
                       const ViewTuple& b, const ViewTuple& d, const ViewTuple& c, float alpha,
                       float beta, Activation activation) {
             return Problem{batch,
                            m,
                            n,
                            k,
                            alpha,
                            beta,
                            to_view<const float>(a),
                            to_view<const float>(b),
                            to_view<const float>(c),
                            to_view<float>(d),
                            activation};
           }),
           "batch"_a, "m"_a, "n"_a, "k"_a, "a"_a, "b"_a, "d"_a, "c"_a = ViewTuple{}, "alpha"_a = 1,
           "beta"_a = 0, "activation"_a = Activation::kNone)
      .def_readonly("batch", &Problem::batch)
      .def_readonly("m", &Problem::m)
      .def_readonly("n", &Problem::n)
      .def_readonly("k", &Problem::k)
      .def_readonly("alpha", &Problem::alpha)
      .def_readonly("beta", &Problem::beta)
      .def_readonly("activation", &Problem::activation)
      .def_readwrite("needed", &Problem::needed)
      .def_property_readonly("a", &view_of<&Problem::a>)
      .def_property_readonly("b", &view_of<&Problem::b>)
      .def_property_readonly("c", &view_of<&Problem::c>)
      .def_property_readonly("d", &view_of<&Problem::d>);
  py::class_<Plan>(module, "Plan")
      .def_readonly("kernel", &Plan::kernel)
      .def_readonly("variant", &Plan::variant)
      .def_readonly("transposed", &Plan::transposed)
      .def_readonly("k_slices", &Plan::k_slices)
      .def_property_readonly("panel",
                             [](const Plan& plan) {
                               const auto [batch, m, n, k] = plan.panel;
                               return py::make_tuple(batch, m, n, k);
                             })
      .def_readonly("uses_prepared_b", &Plan::uses_prepared_b)
      .def_readonly("workspace_bytes", &Plan::workspace_bytes)
      .def_property_readonly(
          "estimate",
          [](const Plan& plan) { return Estimate{&model_of(*plan.variant), plan.amounts}; })
      .def_readonly("seconds", &Plan::seconds)
      .def_property_readonly("rest", [](const Plan& plan) { return plan.rest.get(); })
      .def_property_readonly(
          "cut", [](const Plan& plan) { return std::pair(plan.cut.is_of_rows, plan.cut.at); });

  module.attr("WORKSPACE_CAP") = kWorkspaceCap;
  const auto bind = [&](const char* name, auto* function) {
    module.def(
        name,
        [function](const Problem& problem, const Device& device, const std::string& kernel,
                   size_t cap, bool b_is_prepared) {
          return function({problem, to_choice(kernel), cap, b_is_prepared}, device);
        },
        "problem"_a, "device"_a, "kernel"_a = "auto", "workspace_cap"_a = kWorkspaceCap,
        "b_is_prepared"_a = false);
  };
  bind("candidates", &candidates);
  bind("plan", &plan);
}

// The problem's batch counts the groups.
GroupedProblem in_groups(const Problem& p, bool by_rows, uintptr_t ends) {
  return {by_rows ? GroupedAxis::kRows : GroupedAxis::kDepth,
          p.batch,
          p.m,
          p.n,
          p.k,
          reinterpret_cast<const int32_t*>(ends),
          p.a,
          p.b,
          p.d};
}

void bind_group_planner(py::module_& module) {
  py::class_<GroupedPlan>(module, "GroupedPlan")
      .def_readonly("kernel", &GroupedPlan::kernel)
      .def_property_readonly("tile",
                             [](const GroupedPlan& plan) {
                               const Tile& tile = plan.variant->tile;
                               return py::make_tuple(tile.m, tile.n, tile.k);
                             })
      .def_readonly("transposed", &GroupedPlan::transposed)
      .def_readonly("workspace_bytes", &GroupedPlan::workspace_bytes)
      .def_readonly("seconds", &GroupedPlan::seconds);
  module.def("group_candidates",
             [](const Problem& problem, bool by_rows, const Device& device, size_t cap) {
               return group_candidates(in_groups(problem, by_rows, 0), device, cap);
             });
}

#ifndef SGEMM_WITHOUT_CUDA
void bind_runtime(py::module_& module) {
  py::class_<LaunchReport>(module, "LaunchReport")
      .def_readonly("function", &LaunchReport::function)
      .def_readonly("blocks", &LaunchReport::blocks)
      .def_readonly("threads", &LaunchReport::threads)
      .def_readonly("registers", &LaunchReport::registers)
      .def_readonly("shared_bytes", &LaunchReport::shared_bytes)
      .def_readonly("local_bytes", &LaunchReport::local_bytes)
      .def_readonly("resident_blocks", &LaunchReport::resident_blocks);
  module.def("report_launches", &report_launches);
  module.def("probe_tensor_cores", [](const Device& device) {
    const auto [sums, clocks] = probe_tensor_cores(device);
    return py::make_tuple(sums.fraction_bits, sums.step, sums.truncates, clocks);
  });
  module.def(
      "execute",
      [](const Problem& problem, const Plan& plan, const Device& device, uintptr_t stream,
         uintptr_t workspace) {
        if (plan.uses_prepared_b) throw py::value_error("this plan needs a prepared B");
        Context context{device, reinterpret_cast<void*>(stream)};
        context.workspace = reinterpret_cast<void*>(workspace);
        execute(problem, plan, context);
      },
      "problem"_a, "plan"_a, "device"_a, "stream"_a, "workspace"_a);
  module.def("execute_groups",
             [](const Problem& problem, bool by_rows, uintptr_t ends, const GroupedPlan& plan,
                const Device& device, uintptr_t stream, uintptr_t workspace) {
               Context context{device, reinterpret_cast<void*>(stream)};
               context.workspace = reinterpret_cast<void*>(workspace);
               execute_groups(in_groups(problem, by_rows, ends), plan, context);
             });
  // The bytes of the workspace in which a plan of one panel leaves its 16-bit counts of failures.
  // A variant that holds A leaves none.
  module.def("fp16x3_failure_counts", [](const Problem& problem, const Plan& plan) {
    const Problem p = plan.transposed ? simplified(problem).transposed() : simplified(problem);
    const Slices slices = slices_of(p.k, plan.k_slices);
    const auto w = fp16x3::lay_out_workspace(p, slices, {nullptr, partials_bytes(p, slices)}, {},
                                             slabs_of(*plan.variant, p.is_gram()));
    const auto offset = [](uint16_t* count) { return reinterpret_cast<intptr_t>(count); };
    return py::slice(offset(w.failure_counts), offset(w.failure_counts + w.groups), 1);
  });
}
#endif

}  // namespace

Choice to_choice(const std::string& name) {
  if (const std::optional<Choice> choice = parse_choice(name)) return *choice;
  throw py::value_error("got kernel='" + name + "', but takes one of: " + choice_names());
}

void bind_plan(py::module_& module) {
  bind_device(module);
  bind_costs(module);
  bind_kernel_table(module);
  bind_planner(module);
  bind_group_planner(module);
#ifndef SGEMM_WITHOUT_CUDA
  bind_runtime(module);
#endif
}

}  // namespace sgemm
