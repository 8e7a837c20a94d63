// enable(): our attention in front of aten's.
//
// aten's op is a composite, which picks a backend above autograd and may pick the unfused one. So
// ours takes the composite's own place, and passes a call on by calling torch's function. A kernel
// for any other key would change how torch dispatches, decomposes and exports the op.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include "torch/attention_call.h"
#include "torch/attention_checkpoints.h"
#include "torch/attention_tracing.h"
#include "torch/switch.h"

namespace sgemm {
namespace {

using c10::DispatchKey;

bool any_has(const AttentionArguments& arguments, c10::DispatchKeySet keys) {
  const auto all = arguments.tensors();
  return std::any_of(all.begin(), all.end(),
                     [&](const Tensor& x) { return x.key_set().has_any(keys); });
}

bool is_traced_or_of_a_subclass(const AttentionArguments& arguments) {
  using Modes = c10::impl::TorchDispatchModeTLS;
  using Key = c10::impl::TorchDispatchModeKey;
  return any_has(arguments, c10::DispatchKeySet(DispatchKey::Python)) ||
         Modes::get_mode(Key::PROXY) || Modes::get_mode(Key::FAKE) ||
         c10::impl::tls_is_dispatch_key_included(DispatchKey::PreDispatch);
}

// It raises torch's error if sdpa_kernel() has left no backend.
bool torch_would_fuse(const AttentionArguments& arguments) {
  const c10::DispatchKeySet device(arguments.query.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  const int64_t backend = arguments.pass_to([&](const auto&... values) {
    return at::_ops::_fused_sdp_choice::redispatch(device, values...);
  });
  return backend != static_cast<int64_t>(at::SDPBackend::math);
}

// A copy that repeats nothing which `x` only broadcasts.
Tensor private_copy(const Tensor& x) {
  Tensor once = x;
  for (int64_t dim = 0; dim < x.dim(); ++dim) {
    if (x.sym_stride(dim).maybe_as_int() == 0) once = once.narrow_symint(dim, 0, 1);
  }
  return once.clone().expand_symint(x.sym_sizes());
}

// Backward reads its inputs, so a program may overwrite only those of which torch would have saved
// a copy: a boolean mask, and on its unfused route all of them.
Tensor run_for_backward(const AttentionArguments& a, bool is_fused) {
  // Autograd must see each repeat of a broadcast, so only a mask without a gradient is narrowed.
  const auto kept = [&](const Tensor& x) { return is_fused ? x : x.clone(); };
  const Tensor query = kept(a.query), key = kept(a.key), value = kept(a.value);
  OptionalTensor mask = a.mask;
  if (mask && mask->requires_grad()) {
    mask = kept(*mask);
  } else if (mask && (!is_fused || !mask->is_floating_point())) {
    mask = private_copy(*mask);
  }
  const AttentionArguments copies{query,       key,         value,   mask,
                                  a.dropout_p, a.is_causal, a.scale, a.enable_gqa};
  return kept(AttentionCall(copies).run(/*tokens_first=*/is_fused, /*is_counted=*/true));
}

Outcome try_ours(const AttentionArguments& arguments, Tensor& result) {
  constexpr c10::DispatchKeySet kTransforms(
      {DispatchKey::FuncTorchGradWrapper, DispatchKey::FuncTorchBatched, DispatchKey::Batched});
  if (!arguments.are_dense() || any_has(arguments, kTransforms)) return Outcome::kNotPlain;
  const auto tensors = arguments.tensors();
  for (const Tensor& x : tensors) {
    if (has_names(x)) return Outcome::kUnusual;
  }
  std::optional<AttentionCall> call;
  try {
    call.emplace(arguments);
  } catch (const c10::Error&) {
    return Outcome::kUnusual;  // torch refuses it in its own words
  }
  if (const Outcome outcome = call->coverage(); outcome != Outcome::kTaken) return outcome;
  if (user_allows_tf32()) {
    warn_of_tf32();
    return Outcome::kTf32;
  }
  if (!at::globalContext().userEnabledMemEfficientSDP()) return Outcome::kOtherBackend;
  const bool needs_gradients =
      at::GradMode::is_enabled() &&
      std::any_of(tensors.begin(), tensors.end(), std::mem_fn(&Tensor::requires_grad));
  // With dropout, a reentrant checkpoint's two passes must agree, and only one needs gradients.
  const bool has_dropout = arguments.dropout_p > 0;
  if (!call->beats_torch(needs_gradients || has_dropout)) return Outcome::kSmall;

  // A program may rely on what torch's unfused route gives: an error for two masks, and a
  // contiguous result that backward does not need, so that it may be viewed and overwritten.
  const bool is_fused = torch_would_fuse(arguments);
  if (!is_fused && arguments.mask && arguments.is_causal) return Outcome::kUnusual;
  try {
    result = needs_gradients ? run_for_backward(arguments, is_fused)
                             : call->run(/*tokens_first=*/is_fused, /*is_counted=*/true);
  } catch (const c10::OutOfMemoryError&) {
    if (has_dropout || at::globalContext().deterministicAlgorithms()) throw;
    return Outcome::kNoWorkspace;
  }
  return Outcome::kTaken;
}

// Undefined if the call is torch's.
Tensor take(const AttentionArguments& arguments) {
  if (!arguments.query.defined() || arguments.query.device().type() != Switch::device_type())
    return {};
  const std::optional<Choice> choice = Switch::choice();
  const bool is_auto = choice && choice->policy == Policy::kAuto;
  Tensor result;
  Outcome outcome = Outcome::kNeedsAuto;
  bool is_counted = choice.has_value();
  if (is_traced_or_of_a_subclass(arguments)) {
    const TracedCall traced = judge_traced_call(arguments.tensors());
    is_counted &= traced.is_counted;
    if (is_auto) outcome = Outcome::kNotPlain;
    if (traced.may_be_taken) outcome = try_ours(arguments, result);
  } else if (follow_checkpoints(is_auto, arguments.dropout_p > 0, arguments.query.device())) {
    outcome = try_ours(arguments, result);
  } else if (is_auto) {
    outcome = Outcome::kRecomputed;
  }
  if (is_counted && outcome != Outcome::kTaken) count_attention(outcome);
  return result;
}

Tensor composite(const Tensor& query, const Tensor& key, const Tensor& value,
                 const OptionalTensor& mask, double dropout_p, bool is_causal,
                 std::optional<double> scale, bool enable_gqa) {
  const AttentionArguments arguments{query,     key,       value, mask,
                                     dropout_p, is_causal, scale, enable_gqa};
  if (Tensor result = take(arguments); result.defined()) return result;
  return arguments.pass_to(at::compositeimplicitautograd::scaled_dot_product_attention);
}

}  // namespace

void override_attention() {
  struct Silence final : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard no_warning_of_an_override(&silence);
  torch::Library& library = lasting_aten_library(DispatchKey::CompositeImplicitAutograd);
  library.impl("scaled_dot_product_attention", TORCH_FN(composite));
  begin_following_checkpoints();
}

}  // namespace sgemm
