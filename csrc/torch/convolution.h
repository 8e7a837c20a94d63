// A convolution, or one of its gradients, on tensors.
#pragma once

#include <array>

#include "conv/convolution.h"
#include "torch/outcomes.h"
#include "torch/tensors.h"

namespace sgemm {

using conv::Result;

// Each list has an entry for each axis.
struct Geometry {
  at::DimVector stride, padding, dilation;
  int64_t groups;
  bool is_channels_last;  // how results and gradients lie
};

// One of conv::Problem's three sums. A transposed convolution is the one for Result::kInput.
struct Convolution {
  // In the order of Result: the output, the input and the weight. The result is undefined.
  std::array<Tensor, 3> tensors;
  Tensor bias;
  c10::SymDimVector sizes;  // of the result
  Geometry geometry;

  const Tensor& operator[](Result which) const { return tensors[static_cast<int>(which)]; }
  const Tensor& first_operand() const { return tensors[!tensors[0].defined()]; }
  Result result() const;
  at::IntArrayRef sizes_of(Result which) const;
  c10::SymDimVector result_strides() const;
  Tensor new_result() const;

  // Fills `result` with the bias, or with zeros, and returns it.
  Tensor without_terms(const Tensor& result) const;

  // The sum that gives an operand's gradient, from the result's.
  Convolution gradient_of(Result operand, const Tensor& grad) const;

  // Raises unless the kernels would stay inside the tensors. The rest needs real ones that pass.
  void check() const;

  bool is_depthwise() const;

  // Sets `result`, or says why not. It needs has_convolution_kernels(), and no empty tensor.
  Outcome try_ours(bool must_beat_torch, Tensor& result) const;

  // In true float32, whatever the TF32 flags say.
  Tensor run_in_torch() const;
};

// The arguments of aten's convolution.
struct Layer {
  const Tensor &input, &weight;
  const OptionalTensor& bias;
  c10::SymIntArrayRef stride, padding, dilation;
  bool transposed;
  c10::SymIntArrayRef output_padding;
  const c10::SymInt& groups;

  bool is_float32() const;
  bool is_empty() const;

  // None if it is empty, or if torch would refuse it. It raises where torch would not say why.
  std::optional<Convolution> forward() const;

  // The same for padding="same", in place of `padding`. Uneven padding needs no copy.
  std::optional<Convolution> forward_keeping_size() const;
};

bool has_convolution_kernels(c10::Device device);

bool cudnn_allows_tf32();

// A view of the bias that broadcasts to a result of so many dimensions.
Tensor along_channels(const Tensor& bias, int64_t dims);

// Sums over all but the channels.
Tensor bias_gradient(const Tensor& grad);

}  // namespace sgemm
