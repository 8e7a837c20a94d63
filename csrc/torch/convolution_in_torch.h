// What torch makes of a convolution: whether it is valid, how its result lies, and its three sums
// without TF32. A part of convolution.cpp.
#pragma once

#include <ATen/Context.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/_convolution.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty_strided.h>

#include "torch/convolution.h"
#include "torch/switch.h"

namespace sgemm::in_torch {

using at::native::ConvBackend;
using c10::SymDimVector;

// torch runs one axis as two. Its choice of backend would first copy such an input.
inline Tensor with_two_axes(const Tensor& x) { return x.dim() == 3 ? x.unsqueeze(2) : x; }

// It raises torch's error for most bad shapes.
inline ConvBackend backend_of(const Layer& layer) {
  const auto list = [&](c10::SymIntArrayRef values, int neutral) {
    SymDimVector all(values);
    if (layer.weight.dim() == 3) all.insert(all.begin(), neutral);
    return all;
  };
  Tensor input = with_two_axes(layer.input);
  if (!input.sym_size(0).maybe_as_int()) {  // a traced batch may be unknown, and decides nothing
    SymDimVector sizes(input.sym_sizes());
    sizes[0] = 2;
    input = at::empty_strided_symint(sizes, input.sym_strides(), input.options());
  }
  return at::native::select_conv_backend(input, with_two_axes(layer.weight), layer.bias,
                                         list(layer.stride, 1), list(layer.padding, 0),
                                         list(layer.dilation, 1), layer.transposed,
                                         list(layer.output_padding, 0), layer.groups, std::nullopt);
}

// Compiled code relies on these strides. The layout of an input that torch copies does not count.
inline bool gives_channels_last(const Layer& layer, ConvBackend backend) {
  const bool is_copied = layer.input.dim() == 3 && !layer.input.is_contiguous_or_false();
  const Tensor weight = with_two_axes(layer.weight);
  const Tensor input = is_copied ? weight : with_two_axes(layer.input);
  return at::native::_determine_backend_memory_format(input, weight, backend) !=
         at::MemoryFormat::Contiguous;
}

// The flag is the whole process's, but this op takes it as an argument.
inline Tensor without_tf32(const Layer& x) {
  const at::Context& flags = at::globalContext();
  return at::_ops::_convolution::redispatch(
      past_overrides(x.input.key_set()), x.input, x.weight, x.bias, x.stride, x.padding, x.dilation,
      x.transposed, x.output_padding, x.groups, flags.benchmarkCuDNN(),
      flags.deterministicCuDNN() || flags.deterministicAlgorithms(), flags.userEnabledCuDNN(),
      /*allow_tf32=*/false);
}

// Of the padded input, what lies past the last output's last tap. It is negative where that tap
// needs more padding than the first, as with padding="same".
inline int64_t unread_inputs(const Convolution& c, size_t axis) {
  const auto last = [&](Result which) { return c.sizes_of(which)[axis + 2] - 1; };
  const Geometry& g = c.geometry;
  return last(Result::kInput) + 2 * g.padding[axis] - last(Result::kOutput) * g.stride[axis] -
         last(Result::kWeight) * g.dilation[axis];
}

// torch pads both ends alike, so any more padding at the end becomes a part of the input.
inline Convolution with_even_padding(const Convolution& c) {
  Convolution even = c;
  Tensor& input = even.tensors[static_cast<int>(Result::kInput)];
  at::DimVector ends;  // from the last axis
  for (size_t axis = c.geometry.stride.size(); axis-- > 0;) {
    ends.append({0, std::max<int64_t>(-unread_inputs(c, axis), 0)});
    if (!input.defined()) even.sizes[axis + 2] += ends.back();
  }
  if (input.defined() && c10::sum_integers(ends) > 0) input = at::constant_pad_nd(input, ends);
  return even;
}

// The padding must be even.
class Sums {
 public:
  explicit Sums(const Convolution& c)
      : c_(c),
        stride_(c10::fromIntArrayRefSlow(c.geometry.stride)),
        padding_(c10::fromIntArrayRefSlow(c.geometry.padding)),
        dilation_(c10::fromIntArrayRefSlow(c.geometry.dilation)),
        groups_(c.geometry.groups) {
    for (size_t axis = 0; axis < stride_.size(); ++axis) {
      unread_.push_back(unread_inputs(c, axis));
    }
  }

  // It may be longer than the result along any axis, and lie in any way.
  Tensor compute() const {
    const Tensor &output = c_[Result::kOutput], &input = c_[Result::kInput],
                 &weight = c_[Result::kWeight];
    const OptionalTensor bias = if_defined(c_.bias);
    if (!output.defined()) {
      return without_tf32(
          {input, weight, bias, stride_, padding_, dilation_, false, zeros(), groups_});
    }
    if (!bias) {
      if (Tensor gradient = by_backward_op(); gradient.defined()) return gradient;
    }
    if (!input.defined()) {
      return without_tf32(
          {output, weight, bias, stride_, padding_, dilation_, true, unread_, groups_});
    }
    // The weight's gradient is the input filtered by the output, with the batch for channels.
    const Tensor by_channel =
        input.unflatten(1, {c_.geometry.groups, -1}).transpose(0, 2).flatten(1, 2);
    return without_tf32({by_channel, output.transpose(0, 1), bias, /*stride=*/dilation_, padding_,
                         /*dilation=*/stride_, false, zeros(), groups_})
        .transpose(0, 1);
  }

 private:
  SymDimVector zeros() const { return SymDimVector(stride_.size(), 0); }

  // That op is the faster, but reads cuDNN's flag. So while the flag is on, it serves only where
  // torch has depthwise kernels of its own, which want contiguous tensors. Else this is undefined.
  Tensor by_backward_op() const {
    const bool avoids_cudnn = cudnn_allows_tf32();
    if (avoids_cudnn && !c_.is_depthwise()) return {};
    for (size_t axis = 0; axis < stride_.size(); ++axis) {
      if (unread_[axis] >= stride_[axis]) return {};  // it would expect more outputs
    }
    const auto operand = [&](Result which) {
      const Tensor x = c_[which].defined() ? c_[which] : c_.new_result();
      return avoids_cudnn ? x.to(x.options(), false, false, at::MemoryFormat::Contiguous) : x;
    };
    const Tensor input = operand(Result::kInput), weight = operand(Result::kWeight);
    if (avoids_cudnn) {
      const ConvBackend backend = backend_of(
          {input, weight, std::nullopt, stride_, padding_, dilation_, false, zeros(), groups_});
      if (backend != ConvBackend::CudaDepthwise2d && backend != ConvBackend::CudaDepthwise3d) {
        return {};
      }
    }
    const bool wants_input = c_.result() == Result::kInput;
    const auto gradients = at::_ops::convolution_backward::redispatch(
        past_overrides(input.key_set()), c_[Result::kOutput], input, weight, std::nullopt, stride_,
        padding_, dilation_, false, zeros(), groups_, {wants_input, !wants_input, false});
    return wants_input ? std::get<0>(gradients) : std::get<1>(gradients);
  }

  const Convolution& c_;
  c10::SymIntArrayRef stride_, padding_, dilation_;
  c10::SymInt groups_;
  SymDimVector unread_;
};

}  // namespace sgemm::in_torch
