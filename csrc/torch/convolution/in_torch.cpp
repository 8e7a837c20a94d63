// A convolution's three sums in torch's own kernels, without TF32.
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/convolution_backward.h>

#include "torch/common/route.h"
#include "torch/convolution/convolution.h"

namespace sgemm {
namespace {

using c10::SymDimVector;

Tensor without_tf32(const torch_private::ConvolutionArguments& x) {
  return torch_private::convolve_without_tf32(past_overrides(x.input.key_set()), x);
}

// Of the padded input, what lies past the last output's last tap. It is negative where that tap
// needs more padding than the first, as with padding="same".
int64_t unread_inputs(const Convolution& c, size_t axis) {
  const auto last = [&](Result which) { return c.sizes_of(which)[axis + 2] - 1; };
  const Geometry& g = c.geometry;
  return last(Result::kInput) + 2 * g.padding[axis] - last(Result::kOutput) * g.stride[axis] -
         last(Result::kWeight) * g.dilation[axis];
}

// torch pads both ends alike, so any more padding at the end becomes a part of the input.
Convolution with_even_padding(const Convolution& c) {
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
    const bool avoids_cudnn = torch_private::cudnn_allows_tf32();
    if (avoids_cudnn && !is_depthwise(c_.sizes_of(Result::kWeight), c_.geometry.groups)) return {};
    for (size_t axis = 0; axis < stride_.size(); ++axis) {
      if (unread_[axis] >= stride_[axis]) return {};  // it would expect more outputs
    }
    const auto operand = [&](Result which) {
      const Tensor x = c_[which].defined() ? c_[which] : c_.new_result();
      return avoids_cudnn ? x.to(x.options(), false, false, at::MemoryFormat::Contiguous) : x;
    };
    const Tensor input = operand(Result::kInput), weight = operand(Result::kWeight);
    if (avoids_cudnn &&
        !torch_private::uses_own_depthwise_kernel(
            {input, weight, std::nullopt, stride_, padding_, dilation_, false, zeros(), groups_})) {
      return {};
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

}  // namespace

Tensor Convolution::run_in_torch() const {
  const InsideOurOp inside;
  const torch_private::NoAutocast no_autocast;
  const torch_private::NoTf32InCublas no_tf32;  // it serves where cuDNN is off
  const Convolution even = with_even_padding(*this);
  Tensor d = Sums(even).compute();
  for (int64_t dim = 2; dim < d.dim(); ++dim) d = d.narrow_symint(dim, 0, sizes[dim]);
  return d.sym_strides() == c10::SymIntArrayRef(result_strides()) ? d : new_result().copy_(d);
}

}  // namespace sgemm
