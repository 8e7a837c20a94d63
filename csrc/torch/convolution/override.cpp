// enable(): our convolutions in front of aten's. Each of the three sums is judged by itself.
#include <ATen/Context.h>
#include <ATen/ops/convolution_backward.h>

#include "torch/common/route.h"
#include "torch/convolution/convolution.h"

namespace sgemm {
namespace {

using c10::SymInt;
using c10::SymIntArrayRef;

constexpr Reason kCudnnTf32 =
    "cuDNN may use TF32, as it does by default: set torch.backends.cudnn.allow_tf32 = False";

constexpr Line kForwardLine{"convolution"}, kInputLine{"convolution, input's gradient"},
    kWeightLine{"convolution, weight's gradient"};

// Estimates add a tenth to the host's time for a layer that is then left to torch, so each thread
// remembers those. A clash of hashes would only leave one more to torch.
struct Loss {
  size_t hash;
  Reason reason;
};
thread_local Loss losses[1021];

// A call of aten's, forward or backward.
struct LayerCall {
  Layer layer;
  bool uses_cudnn, cudnn_may_use_tf32;
  const Tensor* grad = nullptr;  // of the layer's result
  std::optional<Convolution> forward = {};

  size_t hash = 0;  // of the sum in hand

  // Of all that the estimates depend on.
  size_t hash_of(Result sum, const Device& facts) const {
    c10::SmallVector<int64_t, 64> key{reinterpret_cast<intptr_t>(&facts),
                                      static_cast<int>(sum),
                                      layer.transposed,
                                      layer.groups.expect_int(),
                                      uses_cudnn,
                                      at::globalContext().benchmarkCuDNN()};
    const auto add = [&](at::IntArrayRef list) { key.append(list.begin(), list.end()); };
    for (const Tensor* x : {&layer.input, &layer.weight, grad}) {
      if (x) add(x->sizes()), add(x->strides());
    }
    for (const auto list : {layer.stride, layer.padding, layer.dilation, layer.output_padding}) {
      add(list.size()), add(c10::asIntArrayRefUnchecked(list));
    }
    return std::hash<std::string_view>{}(
        {reinterpret_cast<const char*>(key.data()), key.size_in_bytes()});
  }
  Loss& loss() const { return losses[hash % std::size(losses)]; }

  // What needs no estimate. It sets `hash` and `forward`.
  Reason judge(Result sum) {
    const Tensor &input = layer.input, &weight = layer.weight;
    if (!input.defined() || !weight.defined()) return kUnusual;
    if (!layer.is_float32()) return kNotFloat32;
    if (!is_served(input.device())) return kUnusual;
    const Device& facts = backend().facts(input.device());
    if (const Reason reason = judge_gpu(facts, conv::kNeeds)) return reason;
    // TF32 is cuDNN's default, so it does not warn. Without cuDNN, torch's are products in cuBLAS.
    if (uses_cudnn && cudnn_may_use_tf32 && !tf32_is_overridden()) return kCudnnTf32;
    if (!uses_cudnn && user_allows_tf32()) return kTf32;
    if (layer.is_empty()) return kEmptyOrHuge;
    if (weight.dim() > 2 && is_left_as_depthwise(sum, weight.sizes(), layer.groups.expect_int())) {
      return kDepthwise;
    }
    hash = hash_of(sum, facts);
    if (loss().hash == hash && backend().follows_estimates()) return loss().reason;
    if (forward) return kTaken;
    forward = layer.forward();
    if (forward && grad &&
        !(grad->options().type_equal(input.options()) && grad->device() == input.device() &&
          grad->sym_sizes() == SymIntArrayRef(forward->sizes))) {
      forward.reset();
    }
    return forward ? kTaken : kUnusual;
  }

  // The layer's result, or an operand's gradient. Undefined if it is left to torch.
  Tensor take(const Attempt& attempt, const Line& line, std::optional<Result> operand = {}) {
    Tensor result;
    const auto run = [&] {
      constexpr bool kMustBeatTorch = true;
      const Reason reason =
          operand ? forward->gradient_of(*operand, *grad).try_ours(kMustBeatTorch, result)
                  : forward->try_ours(kMustBeatTorch, result);
      const bool has_lost = reason != kTaken && reason != kNoWorkspace;
      if (has_lost && backend().follows_estimates()) loss() = {hash, reason};
      return reason;
    };
    attempt.takes(line, [&] { return judge(operand.value_or(Result::kOutput)); }, run);
    return result;
  }
};

// Eager and compiled code call aten::convolution, which adds the flags and calls this op.
// TorchScript calls it directly.
Tensor forward_override(const Route<Tensor>& route, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias, SymIntArrayRef stride, SymIntArrayRef padding,
                        SymIntArrayRef dilation, bool transposed, SymIntArrayRef output_padding,
                        SymInt groups, bool /*benchmark*/, bool /*deterministic*/,
                        bool cudnn_enabled, bool allow_tf32) {
  LayerCall call{
      {{input, weight, bias, stride, padding, dilation, transposed, output_padding, groups}},
      cudnn_enabled,
      allow_tf32};
  const Tensor result = call.take(route, kForwardLine);
  return result.defined() ? result : route.pass_on();
}

using LayerGradients = std::tuple<Tensor, Tensor, Tensor>;

LayerGradients backward_override(const Route<LayerGradients>& route, const Tensor& grad,
                                 const Tensor& input, const Tensor& weight,
                                 at::OptionalSymIntArrayRef bias_sizes, SymIntArrayRef stride,
                                 SymIntArrayRef padding, SymIntArrayRef dilation, bool transposed,
                                 SymIntArrayRef output_padding, SymInt groups,
                                 std::array<bool, 3> wanted) {
  if (!grad.defined()) return route.pass_on();
  const OptionalTensor no_bias;
  LayerCall call{
      {{input, weight, no_bias, stride, padding, dilation, transposed, output_padding, groups}},
      at::globalContext().userEnabledCuDNN(),
      torch_private::cudnn_allows_tf32(),
      &grad};
  Tensor of_input, of_weight;
  const Result layers_input = transposed ? Result::kOutput : Result::kInput;
  if (wanted[0]) of_input = call.take(route, kInputLine, layers_input);
  if (wanted[1]) of_weight = call.take(route, kWeightLine, Result::kWeight);
  if (!of_input.defined() && !of_weight.defined()) return route.pass_on();

  const auto in_torch = [&](std::array<bool, 3> mask) {
    return at::_ops::convolution_backward::redispatch(route.keys, grad, input, weight, bias_sizes,
                                                      stride, padding, dilation, transposed,
                                                      output_padding, groups, mask);
  };
  if (wanted[0] && !of_input.defined()) of_input = std::get<0>(in_torch({true, false, false}));
  if (wanted[1] && !of_weight.defined()) of_weight = std::get<1>(in_torch({false, true, false}));
  return {of_input, of_weight, wanted[2] ? bias_gradient(grad) : Tensor()};
}

}  // namespace

void override_convolutions() {
  override_op("_convolution", kForwardLine, forward_override);
  override_op("convolution_backward", kInputLine, backward_override);
}

}  // namespace sgemm
