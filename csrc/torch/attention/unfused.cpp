#include "torch/attention/unfused.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "torch/products/ops.h"

namespace sgemm {
namespace {

Tensor product(const Tensor& a, const Tensor& b, double alpha = 1) {
  return gemm({a, b, {}, alpha}, "auto");
}

Tensor row_sums(const Tensor& x) { return x.sum(-1, /*keepdim=*/true); }

// A row with nothing in it gets zeros, and so do all its derivatives.
Tensor softmax_of(Tensor logits, const Tensor& mask, bool is_causal) {
  const auto allow = [&](const Tensor& allowed) {
    logits = logits.masked_fill(allowed.logical_not(), -INFINITY);
  };
  if (mask.defined() && mask.is_floating_point()) logits = logits.add(mask);
  if (mask.defined() && !mask.is_floating_point()) allow(mask);
  if (is_causal) {
    const auto sizes = logits.sym_sizes().slice(logits.dim() - 2);
    allow(at::ones_symint(sizes, logits.options().dtype(at::kBool)).tril());
  }
  return torch_private::safe_softmax(logits, -1, /*dtype=*/{});
}

double scale_of(const AttentionInputs& inputs, const AttentionOptions& options) {
  return options.scale ? *options.scale
                       : 1 / std::sqrt(inputs.q.sym_size(-1).guard_int(__FILE__, __LINE__));
}

// Undefined without dropout.
Tensor dropout_factors(const AttentionInputs& inputs, const AttentionOptions& options,
                       const Tensor& weights) {
  if (!inputs.seed.defined()) return {};
  const Tensor kept = call_dropout_mask(inputs.seed, weights.sym_sizes(), options.dropout_p);
  return kept.to(at::kFloat).div(1 - options.dropout_p);
}

}  // namespace

Tensor unfused_attention(const AttentionInputs& inputs, const AttentionOptions& options) {
  // The queries of all heads that share a head of K are the rows of one product.
  const auto times = [&](const Tensor& rows, const Tensor& shared, double alpha) {
    const c10::SymInt heads = shared.sym_size(-3), group = rows.sym_size(-3) / heads;
    const Tensor joined = rows.unflatten_symint(-3, {heads, group}).flatten(-3, -2);
    return product(joined, shared, alpha)
        .unflatten_symint(-2, {group, rows.sym_size(-2)})
        .flatten(-4, -3);
  };
  const Tensor logits = times(inputs.q, inputs.k.mT(), scale_of(inputs, options));
  const Tensor weights = softmax_of(logits, inputs.mask, options.is_causal);
  const Tensor factors = dropout_factors(inputs, options, weights);
  return times(factors.defined() ? weights.mul(factors) : weights, inputs.v, 1);
}

AttentionTangents::AttentionTangents(const AttentionInputs& inputs, const AttentionOptions& options,
                                     const ForEachInput<Tensor>& tangents)
    : inputs_(inputs), scale_(scale_of(inputs, options)) {
  const c10::SymInt heads = inputs.q.sym_size(-3);
  const auto tangent = [&](int index, const Tensor& x) {
    return tangents[index].defined() ? repeat_heads(tangents[index], heads) : at::zeros_like(x);
  };
  q_ = inputs.q, k_ = repeat_heads(inputs.k, heads), v_ = repeat_heads(inputs.v, heads);
  dq_ = tangent(0, q_), dk_ = tangent(1, k_), dv_ = tangent(2, v_);

  weights_ = softmax_of(product(q_, k_.mT(), scale_), inputs.mask, options.is_causal);
  Tensor dlogits = product(dq_, k_.mT(), scale_).add(product(q_, dk_.mT(), scale_));
  if (tangents[3].defined()) dlogits = dlogits.add(tangents[3]);
  dweights_ = weights_.mul(dlogits.sub(row_sums(weights_.mul(dlogits))));
  dropout_factors_ = dropout_factors(inputs, options, weights_);
}

Tensor AttentionTangents::of_result() const {
  return product(dropped(dweights_), v_).add(product(dropped(weights_), dv_));
}

// The product rule on backward, in which the logits' gradient is weights x centred.
ForEachInput<Tensor> AttentionTangents::of_gradients(const Tensor& grad,
                                                     ForEachInput<bool> wanted) const {
  const Tensor of_weights = dropped(product(grad, v_.mT()));
  const Tensor centred = of_weights.sub(row_sums(weights_.mul(of_weights)));
  const Tensor of_logits = weights_.mul(centred);
  const Tensor terms = dweights_.mul(centred).add(weights_.mul(dropped(product(grad, dv_.mT()))));
  const Tensor change = terms.sub(weights_.mul(row_sums(terms)));  // of of_logits

  ForEachInput<Tensor> results;
  if (wanted[0]) results[0] = product(change, k_, scale_).add(product(of_logits, dk_, scale_));
  if (wanted[1]) {
    results[1] = summed_over_groups(
        product(change.mT(), q_, scale_).add(product(of_logits.mT(), dq_, scale_)));
  }
  if (wanted[2]) results[2] = summed_over_groups(product(dropped(dweights_).mT(), grad));
  if (wanted[3]) results[3] = change.sum_to_size_symint(inputs_.mask.sym_sizes());
  return results;
}

Tensor AttentionTangents::dropped(const Tensor& weights) const {
  return dropout_factors_.defined() ? weights.mul(dropout_factors_) : weights;
}

Tensor AttentionTangents::summed_over_groups(const Tensor& x) const {
  c10::SymDimVector sizes(x.sym_sizes());
  sizes.end()[-3] = inputs_.k.sym_size(-3);
  sizes.insert(sizes.end() - 2, x.sym_size(-3) / inputs_.k.sym_size(-3));
  return x.reshape_symint(sizes).sum(-3);
}

}  // namespace sgemm
