// The one exception to enable()'s rule. Older torch has no fused float32 route for grouped queries,
// so no op below autograd ever sees such a call whole. These calls alone get our own op, and so our
// grad_fn, wherever nothing can have to be recomputed or traced alike.
//
// aten's op is a composite, and ours takes its place. A kernel for any other key would change how
// torch dispatches, decomposes and exports the op.
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>

#include "torch/attention/call.h"
#include "torch/attention/override.h"
#include "torch/common/torch_private.h"

namespace sgemm {
namespace {

using c10::DispatchKey;

// Whether only the groups keep torch from fusing it.
bool is_unfused_for_its_groups(const AttentionArguments& a) {
  const Tensor &q = a.query, &k = a.key, &v = a.value;
  for (const Tensor* x : {&q, &k, &v}) {
    if (x->dim() != 4 || x->size(0) != q.size(0) || x->size(3) % 4 != 0 || x->stride(3) != 1)
      return false;
  }
  if (k.size(1) != v.size(1) || k.size(1) == q.size(1) || (a.mask && a.is_causal)) return false;
  return torch_private::prefers_fused_attention() &&
         torch_private::chooses_unfused_attention(q, k, v, a.mask, a.is_causal, a.scale);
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
  if (!a.enable_gqa || a.dropout_p != 0 || !a.are_dense()) return {};
  auto attempt = Attempt::of(kAttentionLine, past_overrides(a.query.key_set()));
  if (!attempt || attempt->choice.policy != Policy::kAuto || user_allows_tf32()) return {};
  for (const Tensor* x : a.tensors()) {
    if (!torch_private::is_eager(*x) || torch_private::has_names(*x)) return {};
  }
  std::optional<AttentionCall> call;
  try {
    call.emplace(a);
  } catch (const c10::Error&) {
    return {};  // torch refuses it in its own words
  }
  if (coverage_under_enable(a.query, a.key, a.value) != kTaken || !is_unfused_for_its_groups(a) ||
      !call->beats_unfused_torch()) {
    return {};
  }
  Tensor result;
  const auto run = [&] {
    result = a.need_gradients() ? run_on_copies(a) : call->run(/*tokens_first=*/false);
    return kTaken;
  };
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::scaled_dot_product_attention", "");
  const auto arguments = [&] {
    return c10::Stack{a.query, a.key, a.value, a.mask, a.dropout_p, a.is_causal, a.scale};
  };
  Sample sample(op, arguments);
  attempt->sample = &sample;
  attempt->takes(kAttentionLine, [] { return kTaken; }, run);
  sample.check(result);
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
  register_for_good("scaled_dot_product_attention", DispatchKey::CompositeImplicitAutograd,
                    [](const auto&) { return torch::CppFunction(TORCH_FN(composite)); });
}

}  // namespace sgemm
