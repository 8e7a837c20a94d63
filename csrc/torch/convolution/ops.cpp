// Convolutions in torch.ops.sgemm. _convolution and _convolution_same take torch's arguments. They
// call _convolution_sum, which is the op that autograd, vmap and compilers see.
#include <ATen/ops/convolution.h>
#include <torch/library.h>

#include "torch/common/backend.h"
#include "torch/common/define.h"
#include "torch/convolution/convolution.h"

namespace sgemm {
namespace {

using at::IntArrayRef;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::SymInt;
using c10::SymIntArrayRef;

Tensor compute(DispatchKeySet, const Convolution& c) {
  c.check();
  for (const Result which : {Result::kOutput, Result::kInput, Result::kWeight}) {
    if (c10::multiply_integers(c.sizes_of(which)) == 0) return c.without_terms(c.new_result());
  }
  const bool is_ours =
      can_run(conv::kNeeds, c.first_operand().device()) &&
      !is_left_as_depthwise(c.result(), c.sizes_of(Result::kWeight), c.geometry.groups);
  Tensor result;
  if (is_ours) c.try_ours(/*must_beat_torch=*/false, result);
  return result.defined() ? result : c.run_in_torch();
}

Tensor allocate(DispatchKeySet, const Convolution& c) { return c.new_result(); }

template <Tensor (*kernel)(DispatchKeySet, const Convolution&)>
Tensor sum_kernel(DispatchKeySet keys, const OptionalTensor& output, const OptionalTensor& input,
                  const OptionalTensor& weight, const OptionalTensor& bias, SymIntArrayRef sizes,
                  IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, int64_t groups,
                  bool channels_last) {
  return kernel(keys, {{or_undefined(output), or_undefined(input), or_undefined(weight)},
                       or_undefined(bias),
                       c10::SymDimVector(sizes),
                       {at::DimVector(stride), at::DimVector(padding), at::DimVector(dilation),
                        groups, channels_last}});
}

// torch refuses an invalid call in its own words, and has nothing to round in an empty one.
Tensor convolve_by_name(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                        SymIntArrayRef stride, SymIntArrayRef padding, SymIntArrayRef dilation,
                        bool transposed, SymIntArrayRef output_padding, SymInt groups) {
  const Layer layer{
      {input, weight, bias, stride, padding, dilation, transposed, output_padding, groups}};
  if (is_served(input.device()) && layer.is_float32()) {
    if (const auto forward = layer.forward()) return call_convolution_sum(*forward);
  }
  return at::convolution_symint(input, weight, bias, stride, padding, dilation, transposed,
                                output_padding, groups);
}

Tensor same_by_name(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                    SymIntArrayRef stride, SymIntArrayRef dilation, SymInt groups) {
  const SymInt zero = 0;
  const Layer layer{{input, weight, bias, stride, zero, dilation, false, zero, groups}};
  if (is_served(input.device()) && layer.is_float32()) {
    if (const auto forward = layer.forward_keeping_size()) return call_convolution_sum(*forward);
  }
  return torch_private::convolve_with_named_padding(input, weight, bias, stride, "same", dilation,
                                                    groups);
}

}  // namespace

Tensor call_convolution_sum(const Convolution& c, std::optional<DispatchKeySet> keys) {
  static const auto op =
      find_op<Tensor(const OptionalTensor&, const OptionalTensor&, const OptionalTensor&,
                     const OptionalTensor&, SymIntArrayRef, IntArrayRef, IntArrayRef, IntArrayRef,
                     int64_t, bool)>("sgemm::_convolution_sum");
  const Geometry& g = c.geometry;
  return dispatch(op, keys, if_defined(c.tensors[0]), if_defined(c.tensors[1]),
                  if_defined(c.tensors[2]), if_defined(c.bias), SymIntArrayRef(c.sizes),
                  IntArrayRef(g.stride), IntArrayRef(g.padding), IntArrayRef(g.dilation), g.groups,
                  g.is_channels_last);
}

TORCH_LIBRARY_FRAGMENT(sgemm, library) {
  // Computes the one of the three tensors that is None, whose sizes are `sizes`.
  const char* sum = "_convolution_sum";
  library.def(
      "_convolution_sum(Tensor? output, Tensor? input, Tensor? weight, Tensor? bias, "
      "SymInt[] sizes, int[] stride, int[] padding, int[] dilation, int groups, "
      "bool channels_last) -> Tensor",
      {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  library.impl(sum, DispatchKey::CompositeExplicitAutograd, TORCH_FN(sum_kernel<compute>));
  library.impl(sum, DispatchKey::Meta, TORCH_FN(sum_kernel<allocate>));
  library.impl(sum, DispatchKey::Autograd, TORCH_FN(sum_kernel<with_derivatives>));

  library.def(
      "_convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "
      "SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  library.def(
      "_convolution_same(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, "
      "SymInt[] dilation, SymInt groups) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  for (const DispatchKey key : kCompositeKeys) {
    library.impl("_convolution", key, TORCH_FN(convolve_by_name));
    library.impl("_convolution_same", key, TORCH_FN(same_by_name));
  }
}

}  // namespace sgemm
