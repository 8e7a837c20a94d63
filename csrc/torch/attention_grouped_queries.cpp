// The one exception to enable()'s rule. Older torch has no fused float32 route for grouped queries,
// so no op below autograd ever sees such a call whole. These calls alone get our own op, and so our
// grad_fn, wherever nothing can have to be recomputed or traced alike.
//
// aten's op is a composite, and ours takes its place. A kernel for any other key would change how
// torch dispatches, decomposes and exports the op.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include "torch/attention_call.h"
#include "torch/switch.h"

namespace sgemm {
namespace {

using c10::DispatchKey;

// No mode, transform or checkpoint's hooks would see which op runs.
bool is_eager(const AttentionArguments& a) {
  constexpr c10::DispatchKeySet kWrappers({DispatchKey::Python, DispatchKey::Functionalize,
                                           DispatchKey::FuncTorchGradWrapper,
                                           DispatchKey::FuncTorchBatched, DispatchKey::Batched});
  for (const Tensor& x : a.tensors()) {
    if (x.key_set().has_any(kWrappers) || has_names(x)) return false;
  }
  return !c10::impl::TorchDispatchModeTLS::any_modes_set() &&
         !c10::impl::tls_is_dispatch_key_included(DispatchKey::PreDispatch) &&
         !at::SavedTensorDefaultHooks::get_hooks();
}

// Whether only the groups keep torch from fusing it.
bool is_unfused_for_its_groups(const AttentionArguments& a) {
  const Tensor &q = a.query, &k = a.key, &v = a.value;
  for (const Tensor* x : {&q, &k, &v}) {
    if (x->dim() != 4 || x->size(0) != q.size(0) || x->size(3) % 4 != 0 || x->stride(3) != 1)
      return false;
  }
  if (k.size(1) != v.size(1) || k.size(1) == q.size(1) || (a.mask && a.is_causal)) return false;

  const at::Context& flags = at::globalContext();
  const auto order = at::globalContext().sDPPriorityOrder();
  const auto place = [&](at::SDPBackend x) { return std::find(order.begin(), order.end(), x); };
  if (!flags.userEnabledMemEfficientSDP() || !flags.userEnabledMathSDP() ||
      place(at::SDPBackend::math) < place(at::SDPBackend::efficient_attention)) {
    return false;
  }
  const c10::DispatchKeySet device(q.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  return static_cast<int64_t>(at::SDPBackend::math) == a.pass_to([&](const auto&... values) {
    return at::_ops::_fused_sdp_choice::redispatch(device, values...);
  });
}

// A copy that repeats nothing which a mask only broadcasts, unless autograd must see each repeat.
Tensor private_copy(const Tensor& mask) {
  Tensor once = mask;
  for (int64_t dim = 0; dim < mask.dim() && !mask.requires_grad(); ++dim) {
    if (mask.stride(dim) == 0) once = once.narrow(dim, 0, 1);
  }
  return once.clone().expand(mask.sizes());
}

// torch's unfused route saves none of its operands, nor its result, so a program may overwrite
// them.
Tensor run_on_copies(const AttentionArguments& a) {
  const Tensor query = a.query.clone(), key = a.key.clone(), value = a.value.clone();
  const OptionalTensor mask = a.mask ? private_copy(*a.mask) : a.mask;
  const AttentionArguments copies{query, key, value, mask, 0, a.is_causal, a.scale, true};
  return AttentionCall(copies).run(/*tokens_first=*/false).clone();
}

// Undefined if the call is torch's, whose products are then taken and counted one by one.
Tensor take_grouped_queries(const AttentionArguments& a) {
  const std::optional<Choice> choice = Switch::choice();
  if (!a.enable_gqa || !choice || choice->policy != Policy::kAuto || a.dropout_p != 0 ||
      !a.are_dense() || a.query.device().type() != Switch::device_type() || !is_eager(a) ||
      user_allows_tf32()) {
    return {};
  }
  std::optional<AttentionCall> call;
  try {
    call.emplace(a);
  } catch (const c10::Error&) {
    return {};  // torch refuses it in its own words
  }
  if (coverage_of(a.query, a.key, a.value) != Outcome::kTaken || !is_unfused_for_its_groups(a) ||
      !call->beats_unfused_torch()) {
    return {};
  }
  Tensor result;
  static Tally& tally = tally_of(kAttention);
  count(tally, run_if_there_is_room([&] {
          result = a.need_gradients() ? run_on_copies(a) : call->run(/*tokens_first=*/false);
        }));
  return result;
}

Tensor composite(const Tensor& query, const Tensor& key, const Tensor& value,
                 const OptionalTensor& mask, double dropout_p, bool is_causal,
                 std::optional<double> scale, bool enable_gqa) {
  const AttentionArguments arguments{query,     key,       value, mask,
                                     dropout_p, is_causal, scale, enable_gqa};
  if (Tensor result = take_grouped_queries(arguments); result.defined()) return result;
  return arguments.pass_to(at::compositeimplicitautograd::scaled_dot_product_attention);
}

}  // namespace

void override_grouped_queries() {
  struct Silence final : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard no_warning_of_an_override(&silence);
  torch::Library& library = lasting_aten_library(DispatchKey::CompositeImplicitAutograd);
  library.impl("scaled_dot_product_attention", TORCH_FN(composite));
}

}  // namespace sgemm
