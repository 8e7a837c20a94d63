// How the dispatcher reaches convolutions: as sgemm::_convolution, and under enable() as aten's.
#include <ATen/Context.h>
#include <ATen/ops/_convolution.h>
#include <ATen/ops/_convolution_mode.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <torch/library.h>

#include <atomic>

#include "torch/convolution_autograd.h"
#include "torch/hooks.h"
#include "torch/ops.h"
#include "torch/outcomes.h"
#include "torch/switch.h"

namespace sgemm {
namespace {

using at::IntArrayRef;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::SymInt;
using c10::SymIntArrayRef;

std::atomic<bool> is_forced{false};

// By name ---------------------------------------------------------------------------------------

Tensor compute(DispatchKeySet, const Convolution& c) {
  c.check();
  for (const Result which : {Result::kOutput, Result::kInput, Result::kWeight}) {
    if (c10::multiply_integers(c.sizes_of(which)) == 0) return c.without_terms(c.new_result());
  }
  const bool is_ours =
      has_convolution_kernels(c.first_operand().device()) && (!c.is_depthwise() || is_forced);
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
  const Layer layer{input,    weight,     bias,           stride, padding,
                    dilation, transposed, output_padding, groups};
  if (runs_our_kernels(input) && layer.is_float32()) {
    if (const auto forward = layer.forward()) return call_convolution_sum(*forward);
  }
  return at::_ops::convolution::call(input, weight, bias, stride, padding, dilation, transposed,
                                     output_padding, groups);
}

Tensor same_by_name(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                    SymIntArrayRef stride, SymIntArrayRef dilation, SymInt groups) {
  const SymInt zero = 0;
  const Layer layer{input, weight, bias, stride, zero, dilation, false, zero, groups};
  if (runs_our_kernels(input) && layer.is_float32()) {
    if (const auto forward = layer.forward_keeping_size()) return call_convolution_sum(*forward);
  }
  return at::_ops::_convolution_mode::call(input, weight, bias, stride, "same", dilation, groups);
}

// Under enable() --------------------------------------------------------------------------------

// kTaken unless torch may use TF32. Without cuDNN, its convolutions are products in cuBLAS.
Outcome judge_precision(bool uses_cudnn, bool cudnn_may_use_tf32) {
  if (!uses_cudnn) return user_allows_tf32() ? Outcome::kTf32 : Outcome::kTaken;
  return cudnn_may_use_tf32 && !tf32_is_overridden() ? Outcome::kCudnnTf32 : Outcome::kTaken;
}

// A call of aten's, and the sums that it asks for.
class Routing {
 public:
  // `grad` is that of the layer's result, in a backward pass.
  Routing(DispatchKeySet keys, const Layer& layer, Outcome of_precision, const Tensor& grad = {})
      : keys_(past_overrides(keys)), grad_(grad) {
    const std::optional<Choice> choice = Switch::choice_for(keys_);
    if (!choice) return;
    const bool is_auto = choice->policy == Policy::kAuto;
    outcome_ = is_auto ? judge_layer(layer, of_precision) : Outcome::kNeedsAuto;
  }

  // Those that reach torch's kernel.
  DispatchKeySet keys() const { return keys_; }

  // The layer's result, or an operand's gradient. Undefined if it is left to torch.
  Tensor take(Tally& tally, std::optional<Result> operand = {}) const {
    if (!outcome_) return {};
    Tensor result;
    Outcome outcome = *outcome_;
    if (outcome == Outcome::kTaken) {
      const Convolution sum = operand ? forward_->gradient_of(*operand, grad_) : *forward_;
      outcome = sum.try_ours(/*must_beat_torch=*/!is_forced, result);
    }
    count(tally, outcome);
    return result;
  }

 private:
  Outcome judge_layer(const Layer& layer, Outcome of_precision) {
    if (!layer.input.defined() || !layer.weight.defined()) return Outcome::kUnusual;
    if (!layer.is_float32()) return Outcome::kNotFloat32;
    if (!runs_our_kernels(layer.input)) return Outcome::kUnusual;
    if (!has_convolution_kernels(layer.input.device())) return Outcome::kNoWgmma;
    // TF32 is cuDNN's default, so it does not warn.
    if (of_precision != Outcome::kTaken) return of_precision;
    if (layer.is_empty()) return Outcome::kEmptyOrHuge;
    try {
      forward_ = layer.forward();
    } catch (const c10::Error&) {
      return Outcome::kUnusual;
    }
    const bool is_valid =
        forward_ && (!grad_.defined() || (grad_.options().type_equal(layer.input.options()) &&
                                          grad_.device() == layer.input.device() &&
                                          grad_.sym_sizes() == SymIntArrayRef(forward_->sizes)));
    if (!is_valid) return Outcome::kUnusual;  // torch refuses it in its own words
    return forward_->is_depthwise() && !is_forced ? Outcome::kDepthwise : Outcome::kTaken;
  }

  DispatchKeySet keys_;
  Tensor grad_;
  std::optional<Outcome> outcome_;  // none unless enable() holds for these tensors
  std::optional<Convolution> forward_;
};

// Eager and compiled code call aten::convolution, which adds the flags and calls this op.
// TorchScript calls it directly.
Tensor forward_override(DispatchKeySet keys, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias, SymIntArrayRef stride, SymIntArrayRef padding,
                        SymIntArrayRef dilation, bool transposed, SymIntArrayRef output_padding,
                        SymInt groups, bool benchmark, bool deterministic, bool cudnn_enabled,
                        bool allow_tf32) {
  static Tally& tally = tally_of("convolution");
  const Routing routing(
      keys, {input, weight, bias, stride, padding, dilation, transposed, output_padding, groups},
      judge_precision(cudnn_enabled, allow_tf32));
  if (Tensor result = routing.take(tally); result.defined()) return result;
  return at::_ops::_convolution::redispatch(routing.keys(), input, weight, bias, stride, padding,
                                            dilation, transposed, output_padding, groups, benchmark,
                                            deterministic, cudnn_enabled, allow_tf32);
}

std::tuple<Tensor, Tensor, Tensor> backward_override(DispatchKeySet keys, const Tensor& grad,
                                                     const Tensor& input, const Tensor& weight,
                                                     at::OptionalSymIntArrayRef bias_sizes,
                                                     SymIntArrayRef stride, SymIntArrayRef padding,
                                                     SymIntArrayRef dilation, bool transposed,
                                                     SymIntArrayRef output_padding, SymInt groups,
                                                     std::array<bool, 3> wanted) {
  static Tally& input_tally = tally_of("convolution, input's gradient");
  static Tally& weight_tally = tally_of("convolution, weight's gradient");
  const Routing routing(
      keys,
      {input, weight, std::nullopt, stride, padding, dilation, transposed, output_padding, groups},
      judge_precision(at::globalContext().userEnabledCuDNN(), cudnn_allows_tf32()), grad);
  const auto in_torch = [&](std::array<bool, 3> mask) {
    return at::_ops::convolution_backward::redispatch(routing.keys(), grad, input, weight,
                                                      bias_sizes, stride, padding, dilation,
                                                      transposed, output_padding, groups, mask);
  };
  if (!grad.defined()) return in_torch(wanted);
  Tensor of_input, of_weight;
  const Result layers_input = transposed ? Result::kOutput : Result::kInput;
  if (wanted[0]) of_input = routing.take(input_tally, layers_input);
  if (wanted[1]) of_weight = routing.take(weight_tally, Result::kWeight);
  if (!of_input.defined() && !of_weight.defined()) return in_torch(wanted);
  if (wanted[0] && !of_input.defined()) of_input = std::get<0>(in_torch({true, false, false}));
  if (wanted[1] && !of_weight.defined()) of_weight = std::get<1>(in_torch({false, true, false}));
  return {of_input, of_weight, wanted[2] ? bias_gradient(grad) : Tensor()};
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

// Like the products' overrides, they sit below autograd.
void override_convolutions() {
  torch::Library& library = lasting_aten_library(DispatchKey::BackendSelect);
  library.impl("_convolution", TORCH_FN(forward_override));
  library.impl("convolution_backward", TORCH_FN(backward_override));
}

void force_convolutions(bool on) { is_forced = on; }

}  // namespace sgemm
