#include "torch/common/torch_private.h"

#include <ATen/SDPBackend.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/_convolution_ops.h>
#include <ATen/ops/_fused_sdp_choice_ops.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/core/impl/VirtualGuardImpl.h>

// Its header, ATen/autocast_mode.h, includes all of ATen.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
}

namespace sgemm::torch_private {
namespace {

using at::native::ConvBackend;
using c10::DispatchKey;

template <class T>
auto names_in(const T& x) -> decltype(x.has_names()) {
  return x.has_names();
}
[[maybe_unused]] bool names_in(const at::TensorBase&) { return false; }

at::Float32Precision cublas_precision() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
}

// torch runs one axis as two. Its choice of backend would first copy such an input.
Tensor with_two_axes(const Tensor& x) {
  return x.dim() != 3 ? x : is_eager(x) ? quick_unsqueeze(x, 2) : x.unsqueeze(2);
}

ConvBackend backend_of(const ConvolutionArguments& layer, Tensor input, const Tensor& weight) {
  const auto list = [&](c10::SymIntArrayRef values, int neutral) {
    c10::SymDimVector all(values);
    if (layer.weight.dim() == 3) all.insert(all.begin(), neutral);
    return all;
  };
  if (!input.sym_size(0).maybe_as_int()) {  // a traced batch may be unknown, and decides nothing
    c10::SymDimVector sizes(input.sym_sizes());
    sizes[0] = 2;
    input = at::empty_strided_symint(sizes, input.sym_strides(), input.options());
  }
  return at::native::select_conv_backend(
      input, weight, layer.bias, list(layer.stride, 1), list(layer.padding, 0),
      list(layer.dilation, 1), layer.transposed, list(layer.output_padding, 0), layer.groups, {});
}

}  // namespace

bool has_names(const Tensor& x) { return names_in(x); }

bool is_eager(const Tensor& x) {
  constexpr c10::DispatchKeySet kWrappers({DispatchKey::Python, DispatchKey::Functionalize,
                                           DispatchKey::FuncTorchGradWrapper,
                                           DispatchKey::FuncTorchBatched, DispatchKey::Batched});
  return !x.key_set().has_any(kWrappers) && !c10::impl::TorchDispatchModeTLS::any_modes_set() &&
         !c10::impl::tls_is_dispatch_key_included(DispatchKey::PreDispatch) &&
         !at::SavedTensorDefaultHooks::get_hooks();
}

Tensor quick_view(const Tensor& x, at::IntArrayRef sizes, at::IntArrayRef strides) {
  return at::native::as_strided_tensorimpl(x, sizes, strides);
}

Tensor quick_unsqueeze(const Tensor& x, int64_t dim) {
  if (dim < 0) dim += x.dim() + 1;
  at::DimVector sizes(x.sizes()), strides(x.strides());
  strides.insert(strides.begin() + dim, dim == x.dim() ? 1 : sizes[dim] * strides[dim]);
  sizes.insert(sizes.begin() + dim, 1);
  return quick_view(x, sizes, strides);
}

at::ScalarType autocast_dtype(c10::DeviceType type) {
  return at::autocast::get_autocast_dtype(type);
}

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

std::string running_node() {
  const auto node = torch::autograd::get_current_node();
  return node ? node->name() : "";
}

bool cublas_allows_tf32() {
  return !at::NoTF32Guard::should_disable_tf32() &&
         cublas_precision() == at::Float32Precision::TF32;
}

bool cudnn_allows_tf32() { return at::globalContext().allowTF32CuDNN(at::Float32Op::CONV); }

bool cublas_is_asked_to_emulate() { return at::precision2str(cublas_precision()) == "bfx9"; }

bool prefers_fused_attention() {
  at::Context& flags = at::globalContext();
  const auto order = flags.sDPPriorityOrder();
  const auto place = [&](at::SDPBackend x) { return std::find(order.begin(), order.end(), x); };
  return flags.userEnabledMemEfficientSDP() && flags.userEnabledMathSDP() &&
         place(at::SDPBackend::efficient_attention) <= place(at::SDPBackend::math);
}

bool chooses_unfused_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                               const std::optional<Tensor>& mask, bool is_causal,
                               std::optional<double> scale) {
  const c10::DispatchKeySet device(query.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  return at::_ops::_fused_sdp_choice::redispatch(device, query, key, value, mask, 0, is_causal,
                                                 scale, true) ==
         static_cast<int64_t>(at::SDPBackend::math);
}

// The layout of an input that torch copies does not count.
bool gives_channels_last(const ConvolutionArguments& layer) {
  const Tensor input = with_two_axes(layer.input), weight = with_two_axes(layer.weight);
  const ConvBackend backend = backend_of(layer, input, weight);
  const bool is_copied = layer.input.dim() == 3 && !layer.input.is_contiguous_or_false();
  return at::native::_determine_backend_memory_format(is_copied ? weight : input, weight,
                                                      backend) != at::MemoryFormat::Contiguous;
}

bool uses_own_depthwise_kernel(const ConvolutionArguments& layer) {
  const ConvBackend backend =
      backend_of(layer, with_two_axes(layer.input), with_two_axes(layer.weight));
  return backend == ConvBackend::CudaDepthwise2d || backend == ConvBackend::CudaDepthwise3d;
}

Tensor convolve_without_tf32(c10::DispatchKeySet keys, const ConvolutionArguments& x) {
  const at::Context& flags = at::globalContext();
  return at::_ops::_convolution::redispatch(
      keys, x.input, x.weight, x.bias, x.stride, x.padding, x.dilation, x.transposed,
      x.output_padding, x.groups, flags.benchmarkCuDNN(),
      flags.deterministicCuDNN() || flags.deterministicAlgorithms(), flags.userEnabledCuDNN(),
      /*allow_tf32=*/false);
}

}  // namespace sgemm::torch_private

namespace sgemm::derivatives {

Tensors record_backward(const torch::autograd::Node& node, const GradientsOf& rule,
                        const Tensors& grads, const Tensors& saved,
                        torch::dynamo::autograd::SwapSavedVariables& compiler) {
  namespace compiled = torch::dynamo::autograd;
  const auto function = [rule, count = saved.size()](const Tensors& grads,
                                                     const std::vector<c10::IValue>& values) {
    compiled::PackedArgs packed(values);
    Tensors tensors(count);
    for (Tensor& x : tensors) x = packed.unpack<Tensor>();
    return rule(grads, tensors);
  };
  const auto& python = compiled::getPyCompilerInterface();
  const std::vector<at::TypePtr> types(saved.size(), compiled::IValuePacker<Tensor>::packed_type());
  const std::string bound =
      python->bind_function(compiler.get_py_compiler(), node.name(), function, types,
                            /*is_custom_function=*/true, /*is_traceable=*/true);
  const c10::IValue metadata =
      compiled::IValuePacker<std::vector<std::optional<torch::autograd::InputMetadata>>>::pack(
          compiled::get_input_metadata(node.next_edges()));
  compiled::PackedArgs packed;
  for (const Tensor& x : saved) packed.pack(x);
  return python->call_function(compiler.get_py_compiler(), "apply_functional", bound, grads,
                               packed.vec(), metadata);
}

}  // namespace sgemm::derivatives
