// The cost models, for benchmarks/costs.
#include <pybind11/stl.h>

#include "plan/costs/choices.h"
#include "torch/module.h"

namespace sgemm {
namespace {

// Only the strides. `channels` are those of one group.
[[maybe_unused]] conv::Strided dense_images(const conv::Problem& p, int64_t channels,
                                            int64_t conv::Axis::* size, bool channels_last) {
  conv::Strided x;
  int64_t step = channels_last ? p.groups * channels : 1;
  for (int i = conv::kAxes - 1; i >= 0; --i) x.strides[i] = step, step *= p.axes[i].*size;
  x.channel_stride = channels_last ? 1 : step;
  return x;
}

}  // namespace

void bind_costs(pybind11::module_& module) {
  namespace py = pybind11;
  py::class_<Term>(module, "Term")
      .def_readonly("row", &Term::row)
      .def_readonly("name", &Term::name)
      .def_readonly("guess", &Term::guess)
      .def_property_readonly("limit", [](const Term& x) { return static_cast<int>(x.limit); });
  py::class_<Model>(module, "Model")
      .def_property_readonly("terms", &Model::terms)
      .def("is_fitted", &Model::is_fitted)
      .def("weights", &Model::weights)
      .def("borrowed_weights", &Model::borrowed_weights)
      .def("set_weights", [](Model& model, const Device& device, const std::vector<double>& some) {
        Amounts weights{};
        for (size_t i = 0; i < some.size(); ++i) weights.at(i) = some[i];
        model.set_weights(device, weights);
      });
  py::class_<Estimate>(module, "Estimate")
      .def_property_readonly(
          "model", [](const Estimate& x) { return x.model; }, py::return_value_policy::reference)
      .def_readonly("amounts", &Estimate::amounts)
      .def("seconds", &Estimate::seconds);
  py::class_<Contest>(module, "Contest")
      .def_readonly("ours", &Contest::ours)
      .def_readonly("torchs", &Contest::torchs)
      .def_readonly("margin", &Contest::margin)
      .def_readonly("verdict", &Contest::verdict)
      .def("is_won", &Contest::is_won);
  py::enum_<Op>(module, "Op")
      .value("products", Op::kProduct)
      .value("complex", Op::kComplexProduct)
      .value("attention", Op::kAttention)
      .value("convolutions", Op::kConvolution)
      .value("solvers", Op::kSolver);
  module.def("thresholds_of", &thresholds_of, py::return_value_policy::reference);
  module.def("weights_name", &weights_name);
  module.def("takes_every_product", &takes_every_product);
  module.def("is_cublas_faster", &is_cublas_faster);
  module.attr("CLEAR_MARGIN") = kClearMargin;

  module.def("complex_contest", [](double terms, int64_t entries, size_t copied, const Device& x) {
    return complex_contest({terms, entries, copied}, x);
  });
  module.def("solver_contest", [](int64_t batch, int64_t order, int64_t columns, const Device& x) {
    return Contest{Op::kSolver, {}, {}, 0, linalg::beats_torch({batch, order, columns, batch}, x)};
  });
  py::enum_<linalg::Decomposition>(module, "Decomposition")
      .value("lu", linalg::Decomposition::kLu)
      .value("qr", linalg::Decomposition::kQr)
      .value("geqrf", linalg::Decomposition::kReflectors)
      .value("lstsq", linalg::Decomposition::kLeastSquares);
  module.def("decomposition_contest", [](linalg::Decomposition kind, int64_t batch, int64_t rows,
                                         int64_t cols, const Device& x) {
    return Contest{Op::kSolver, {}, {}, 0, linalg::beats_torch(kind, {batch, rows, cols}, x)};
  });
  module.def("svd_contest", [](int64_t batch, int64_t order, int64_t length, const Device& x) {
    return Contest{Op::kSolver, {}, {}, 0, svd::beats_torch({batch, order, length}, x)};
  });
#ifndef SGEMM_WITHOUT_CUDA
  module.def("attention_contest", [](int batch, int heads, int kv_heads, int queries, int keys,
                                     int size, bool is_causal, bool has_mask, bool has_backward,
                                     bool torch_fuses, const Device& device) {
    attention::Problem p{batch, heads, kv_heads, queries, keys, size, size, 1, is_causal};
    p.bias.data = has_mask ? &p.scale : nullptr;  // any address will do
    p.kept_log_sums = has_backward ? queries : 0;
    return attention::contest(p, torch_fuses, device);
  });
  module.def("convolution_contest",
             [](int result, int64_t batch, int64_t groups, int64_t ins, int64_t outs,
                const std::vector<std::array<int64_t, 6>>& axes, bool channels_last,
                bool cudnn_searches, const Device& device) {
               conv::Problem p{static_cast<conv::Result>(result), batch, groups, ins, outs};
               if (axes.size() > conv::kAxes) throw py::value_error("too many axes");
               conv::Axis* next = std::end(p.axes) - axes.size();
               for (const auto& x : axes) *next++ = {x[0], x[1], x[2], x[3], x[4], x[5]};
               p.input = dense_images(p, ins, &conv::Axis::inputs, channels_last);
               p.output = dense_images(p, outs, &conv::Axis::outputs, channels_last);
               return conv::contest(p, cudnn_searches, device);
             });
#endif
}

}  // namespace sgemm
