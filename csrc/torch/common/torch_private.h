// All that the binding uses of torch beyond its public ops, its dispatcher and its allocator. It
// may change in any release, and the build then fails here or in torch_private.cpp. Ops that
// enable() overrides are found when it first runs; see missing_ops().
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_convolution_mode.h>
#include <ATen/ops/_linalg_check_errors.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/_unsafe_view.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <array>
#include <bitset>
#include <functional>

// Its header, torch/csrc/jit/python/pybind_utils.h, includes all of TorchScript.
namespace pybind11 {
class object;
}
namespace torch::jit {
TORCH_API pybind11::object toPyObject(c10::IValue value);
}

namespace sgemm::torch_private {

using at::Tensor;
using torch::jit::toPyObject;

inline constexpr auto& convolve_with_named_padding = at::_convolution_mode_symint;
inline constexpr auto& raise_if_failed = at::_linalg_check_errors;  // from a solver's `info`
inline constexpr auto& safe_softmax = at::_safe_softmax;            // a row of -inf gets zeros
inline constexpr auto& reshape_as_new =
    at::_unsafe_view_symint;  // which autograd takes for no view

inline void note_write(const Tensor& x) { x.unsafeGetTensorImpl()->bump_version(); }
inline bool has_static_sizes(const Tensor& x) {
  return !x.defined() || !x.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

// While these live.
using NoTf32InCublas = at::NoTF32Guard;
struct NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autocast_dispatch_keyset};
};
struct ResolveLazyViews {  // which is switched off inside a TorchDispatchMode
  c10::impl::ForceDispatchKeyGuard guard{
      c10::impl::tls_local_dispatch_key_set().included_,
      c10::impl::tls_local_dispatch_key_set().excluded_ -
          c10::DispatchKeySet({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative})};
};

// Only torch's kernels carry the names of dimensions along, in the versions that have them.
bool has_names(const Tensor& x);

// Whether no subclass, mode, transform or saved-tensor hook would see which op runs on x.
bool is_eager(const Tensor& x);

// A view that skips the dispatcher, which a small call notices. For plain tensors below autograd.
Tensor quick_view(const Tensor& x, at::IntArrayRef sizes, at::IntArrayRef strides);
Tensor quick_unsqueeze(const Tensor& x, int64_t dim);

at::ScalarType autocast_dtype(c10::DeviceType type);

c10::Stream current_stream(c10::Device device);

// The name of the autograd node that this thread is in, if any.
std::string running_node();

bool cublas_allows_tf32();
bool cudnn_allows_tf32();
bool cublas_is_asked_to_emulate();  // float32, on bfloat16 tensor cores

// Whether torch tries its fused float32 attention first, and may go on to its unfused route.
bool prefers_fused_attention();

// Whether it takes that route for this call, which has enable_gqa=True and no dropout.
bool chooses_unfused_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                               const std::optional<Tensor>& mask, bool is_causal,
                               std::optional<double> scale);

// The arguments of aten's convolution.
struct ConvolutionArguments {
  const Tensor &input, &weight;
  const std::optional<Tensor>& bias;
  c10::SymIntArrayRef stride, padding, dilation;
  bool transposed;
  c10::SymIntArrayRef output_padding;
  const c10::SymInt& groups;
};

// What torch would do with it. Both raise its error for most bad shapes.
bool gives_channels_last(const ConvolutionArguments& layer);
bool uses_own_depthwise_kernel(const ConvolutionArguments& layer);

// cuDNN's flag is the whole process's, but torch's inner op takes it as an argument.
Tensor convolve_without_tf32(c10::DispatchKeySet keys, const ConvolutionArguments& layer);

}  // namespace sgemm::torch_private

// An autograd node made from a rule. It is written by hand because torch::autograd::Function
// supports neither torch.func nor forward mode, and costs more for each call.
namespace sgemm::derivatives {

namespace autograd = torch::autograd;
using at::Tensor;
using autograd::compute_requires_grad;
using autograd::set_history;
using CacheKey = autograd::CompiledNodeArgs;

// Gradients of a node's inputs, from those of its outputs and from its saved tensors.
using Tensors = std::vector<Tensor>;
using GradientsOf = std::function<Tensors(const Tensors& grads, const Tensors& saved)>;

// Compiled autograd records one call of the rule, which it traces later.
Tensors record_backward(const torch::autograd::Node& node, const GradientsOf& rule,
                        const Tensors& grads, const Tensors& saved,
                        torch::dynamo::autograd::SwapSavedVariables& compiler);

// Which inputs want a gradient.
using Wanted = std::bitset<5>;

template <class List>
bool any_is_defined(const List& tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](const auto& x) { return x.defined(); });
}

// A Rule has:
//   kName, and kSaved, the number of saved tensors;
//   operator()(grads, saved, wanted), the gradient of each input;
//   collect(args), which adds its fields to compiled autograd's cache key.
template <class Rule>
class BackwardNode final : public autograd::Node {
 public:
  explicit BackwardNode(Rule rule) : rule_(std::move(rule)) {}

  std::string name() const override { return Rule::kName; }

  Tensors apply(Tensors&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!any_is_defined(grads)) return Tensors(num_outputs());
    return rule_(grads, unpacked(), wanted());
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (autograd::SavedVariable& x : saved_) x.reset_data();
  }

  void compiled_args(CacheKey& args) const override {
    for (const autograd::SavedVariable& x : saved_) args.collect(x, /*is_output=*/false);
    args.collect(static_cast<int64_t>(wanted().to_ulong()));
    rule_.collect(args);
  }

  Tensors apply_with_saved(const Tensors& grads, autograd::SwapSavedVariables& compiler) override {
    const auto rule = [rule = rule_, wanted = wanted(), count = num_outputs()](const auto& grads,
                                                                               const auto& saved) {
      return any_is_defined(grads) ? rule(grads, saved, wanted) : Tensors(count);
    };
    for (autograd::SavedVariable& x : saved_) compiler.before(x);
    auto results = record_backward(*this, rule, grads, unpacked(), compiler);
    for (autograd::SavedVariable& x : saved_) compiler.after(x);
    return results;
  }

  // None is an output of the node, and any may be undefined.
  void save(const std::array<Tensor, Rule::kSaved>& tensors) {
    for (size_t i = 0; i < Rule::kSaved; ++i) saved_[i] = {tensors[i], /*is_output=*/false};
  }

 private:
  Tensors unpacked() const {
    Tensors tensors;
    tensors.reserve(Rule::kSaved);
    for (const autograd::SavedVariable& x : saved_) tensors.push_back(x.unpack());
    return tensors;
  }

  Wanted wanted() const {
    Wanted wanted;
    for (size_t i = 0; i < num_outputs(); ++i) wanted[i] = task_should_compute_output(i);
    return wanted;
  }

  Rule rule_;
  std::array<autograd::SavedVariable, Rule::kSaved> saved_;
};

// Nodes are held by std::shared_ptr in torch 2.11 and by c10::intrusive_ptr from 2.13.
template <class Rule, class... Inputs>
auto make_node(Rule rule, const Inputs&... inputs) {
  using Node = BackwardNode<Rule>;
  auto node = [&] {
    if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
      return c10::make_intrusive<Node>(std::move(rule));
    } else {  // deleteNode frees long graphs without recursing
      return std::shared_ptr<Node>(new Node(std::move(rule)), [](auto* n) { deleteNode(n); });
    }
  }();
  node->set_next_edges(autograd::collect_next_edges(inputs...));
  return node;
}

// Forward mode has a single level; torch.func nests by wrapping tensors.
inline Tensor tangent(const Tensor& x) { return x.defined() ? x._fw_grad(/*level=*/0) : Tensor(); }

inline Tensor primal(const Tensor& x) {
  return tangent(x).defined() ? x._fw_primal(/*level=*/0) : x;
}

// An undefined tangent is zero.
inline Tensor add_tangents(const Tensor& x, const Tensor& y) {
  return !x.defined() ? y : !y.defined() ? x : x.add(y);
}

inline void set_tangent(const Tensor& x, const Tensor& value) {
  x._set_fw_grad(value, /*level=*/0, /*is_inplace_op=*/false);
}

}  // namespace sgemm::derivatives
