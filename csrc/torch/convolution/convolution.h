// A convolution, or one of its gradients, on tensors.
#pragma once

#include <array>

#include "conv/convolution.h"
#include "torch/common/reasons.h"
#include "torch/common/tensors.h"
#include "torch/common/torch_private.h"

namespace sgemm {

using conv::Result;

inline bool is_depthwise(at::IntArrayRef weight_sizes, int64_t groups) {
  return groups > 1 && (weight_sizes[0] == groups || weight_sizes[1] == 1);
}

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

  // Sets `result`, or says why not. It needs a device that meets conv::kNeeds, and no empty tensor.
  Reason try_ours(bool must_beat_torch, Tensor& result) const;

  // In true float32, whatever the TF32 flags say.
  Tensor run_in_torch() const;
};

// A call of aten's convolution.
struct Layer : torch_private::ConvolutionArguments {
  bool is_float32() const;
  bool is_empty() const;

  // None if it is empty, or if torch would refuse it. It raises where torch would not say why.
  std::optional<Convolution> forward() const;

  // The same for padding="same", in place of `padding`. Uneven padding needs no copy.
  std::optional<Convolution> forward_keeping_size() const;
};

// Through the dispatcher. With an autograd kernel's `keys`, it goes on from below that.
Tensor call_convolution_sum(const Convolution& c, std::optional<c10::DispatchKeySet> keys = {});

// That op's autograd kernel.
Tensor with_derivatives(c10::DispatchKeySet keys, const Convolution& c);

// By the estimates, under cuDNN's present flags.
bool beats_cudnn(const conv::Problem& p, const Device& facts);

// Of a depthwise convolution's sums, we have a kernel only for the weight's.
constexpr Reason kDepthwise = "torch is faster on this depthwise sum";
bool is_left_as_depthwise(Result sum, at::IntArrayRef weight_sizes, int64_t groups);

// A view of the bias that broadcasts to a result of so many dimensions.
Tensor along_channels(const Tensor& bias, int64_t dims);

// Sums over all but the channels.
Tensor bias_gradient(const Tensor& grad);

}  // namespace sgemm
