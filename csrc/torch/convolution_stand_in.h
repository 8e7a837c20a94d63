// Hands convolutions to a Python object in place of the GPU, so that tests can compute them.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "torch/convolution_kernels.h"

namespace sgemm {

// The fields by name. A Strided becomes a tuple of the address and the strides.
inline pybind11::object to_python(const conv::Problem& p) {
  using namespace pybind11::literals;
  const pybind11::object record = pybind11::module_::import("types").attr("SimpleNamespace");
  const auto view = [](const conv::Strided& x) {
    return pybind11::make_tuple(reinterpret_cast<uintptr_t>(x.data), x.outer_stride,
                                x.channel_stride, x.strides[0], x.strides[1], x.strides[2]);
  };
  pybind11::list axes;
  for (const conv::Axis& x : p.axes) {
    axes.append(record("inputs"_a = x.inputs, "outputs"_a = x.outputs, "taps"_a = x.taps,
                       "stride"_a = x.stride, "padding"_a = x.padding, "dilation"_a = x.dilation));
  }
  constexpr const char* kResults[] = {"output", "input", "weight"};
  return record(
      "result"_a = kResults[static_cast<int>(p.result)], "batch"_a = p.batch, "groups"_a = p.groups,
      "in_channels"_a = p.in_channels, "out_channels"_a = p.out_channels, "axes"_a = axes,
      "input"_a = view(p.input), "weight"_a = view(p.weight), "output"_a = view(p.output),
      "bias"_a = pybind11::make_tuple(reinterpret_cast<uintptr_t>(p.bias), p.bias_stride));
}

// Each function calls the object's method of the same name.
inline ConvolutionKernels convolution_stand_in(pybind11::handle object) {
  return {[=](const conv::Problem& p) {
            const pybind11::gil_scoped_acquire gil;
            return object.attr("beats_torch")(to_python(p)).cast<bool>();
          },
          [=](const conv::Problem& p, size_t cap) {
            const pybind11::gil_scoped_acquire gil;
            return object.attr("workspace_bytes")(to_python(p), cap).cast<std::optional<size_t>>();
          },
          [=](const conv::Problem& p, size_t cap, void* workspace) {
            const pybind11::gil_scoped_acquire gil;
            object.attr("launch")(to_python(p), cap, reinterpret_cast<uintptr_t>(workspace));
          }};
}

}  // namespace sgemm
