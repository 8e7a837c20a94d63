// Attention in torch.ops.sgemm. _scaled_dot_product_attention takes torch's arguments. It calls
// _attention, which is the op that autograd, vmap and compilers see.
#include "torch/attention/ops.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/library.h>

#include <numeric>

#include "torch/attention/call.h"
#include "torch/attention/lowering.h"
#include "torch/common/define.h"
#include "torch/common/sample.h"

namespace sgemm {
namespace {

using c10::DispatchKey;
using c10::SymInt;

// `order` lists the dimensions from the outermost in memory.
Tensor empty_in_order(c10::SymIntArrayRef sizes, at::IntArrayRef order, const Tensor& like) {
  c10::SymDimVector strides(sizes.size());
  SymInt stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = stride;
    stride *= sizes[*dim];
  }
  return at::empty_strided_symint(sizes, strides, like.options());
}

at::DimVector dims_of(const Tensor& x) {
  at::DimVector dims(x.dim());
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

// In the order of x, but with contiguous rows. A compiler must foresee it, which rules out
// empty_like(): for an expanded x, its real and its fake kernel need not agree.
Tensor empty_gradient(const Tensor& x) {
  const auto repeats = [&](int64_t dim) {
    return known_equal(x.sym_size(dim), 1) || known_equal(x.sym_stride(dim), 0);
  };
  at::DimVector order = dims_of(x);
  std::stable_sort(order.begin(), order.end() - 1, [&](int64_t one, int64_t other) {
    if (repeats(one) || repeats(other)) return !repeats(other);
    return TORCH_GUARD_OR_FALSE(x.sym_stride(one).sym_gt(x.sym_stride(other)));
  });
  return empty_in_order(x.sym_sizes(), order, x);
}

c10::SymDimVector with_last_size(const Tensor& x, const SymInt& size) {
  c10::SymDimVector sizes(x.sym_sizes());
  sizes.back() = size;
  return sizes;
}

bool has_row_for_each_query(const Tensor& x, const Tensor& q, int64_t columns) {
  return x.scalar_type() == at::kFloat && x.device() == q.device() &&
         x.sym_sizes() == c10::SymIntArrayRef(with_last_size(q, columns));
}

std::tuple<Tensor, Tensor> attention_kernel(const Tensor& q, const Tensor& k, const Tensor& v,
                                            const OptionalTensor& mask, const OptionalTensor& seed,
                                            double dropout_p, bool is_causal,
                                            std::optional<double> scale, bool tokens_first,
                                            bool keeps_log_sums) {
  const AttentionInputs inputs{q, k, v, or_undefined(mask), or_undefined(seed)};
  TORCH_CHECK(q.is_meta() || fit_together(inputs),
              "sgemm._attention: got tensors that scaled_dot_product_attention would not give it");
  at::DimVector order = dims_of(q);
  if (tokens_first) std::swap(order.end()[-3], order.end()[-2]);
  const Tensor out = empty_in_order(with_last_size(q, v.sym_size(-1)), order, q);
  const Tensor log_sums = at::empty_symint(with_last_size(q, keeps_log_sums ? 1 : 0), q.options());
  if (q.is_meta()) return {out, log_sums};
  run_attention(inputs, {dropout_p, is_causal, scale}, out, keeps_log_sums ? log_sums : Tensor());
  return {out, log_sums};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward_kernel(
    const Tensor& grad, const Tensor& out, const Tensor& log_sums, const Tensor& q, const Tensor& k,
    const Tensor& v, const OptionalTensor& mask, const OptionalTensor& seed, double dropout_p,
    bool is_causal, std::optional<double> scale, ForEachInput<bool> wanted) {
  const AttentionInputs inputs{q, k, v, or_undefined(mask), or_undefined(seed)};
  TORCH_CHECK(q.is_meta() || (fit_together(inputs) && has_row_for_each_query(log_sums, q, 1) &&
                              has_row_for_each_query(out, q, v.size(-1)) &&
                              has_row_for_each_query(grad, q, v.size(-1))),
              "sgemm._attention_backward: got tensors of other dtypes, shapes or devices than its "
              "forward pass had");
  const ForEachInput<Tensor> grads{
      wanted[0] ? empty_gradient(q) : Tensor(), wanted[1] ? empty_gradient(k) : Tensor(),
      wanted[2] ? empty_gradient(v) : Tensor(),
      wanted[3] ? at::empty_symint(mask.value().sym_sizes(), q.options()) : Tensor()};
  if (!q.is_meta()) {
    run_attention_backward(inputs, {dropout_p, is_causal, scale}, out, log_sums, grad, grads);
  }
  const auto result = [&](int i) { return wanted[i] ? grads[i] : at::empty({0}, q.options()); };
  const std::tuple results{result(0), result(1), result(2), result(3)};
  // The grouped queries that enable() takes whole come here, and not through the route.
  if (!q.is_meta() && q.dim() == 4 && q.size(1) != k.size(1) && dropout_p == 0) {
    static const auto op = find_op<decltype(backward_kernel)>("sgemm::_attention_backward");
    const auto arguments = [&] {
      return c10::Stack{grad, out,  log_sums,  q,         k,     v,
                        mask, seed, dropout_p, is_causal, scale, wanted};
    };
    Sample sample(op, arguments);
    if (const char* line = "scaled_dot_product_attention_backward"; sample.prepare(line, false)) {
      sample.add(line);
    }
    sample.check(results);
  }
  return results;
}

Tensor dropout_mask_kernel(const Tensor& seed, c10::SymIntArrayRef sizes, double dropout_p) {
  const Tensor kept = at::empty_symint(sizes, seed.options().dtype(at::kBool));
  if (!seed.is_meta()) run_dropout_mask(seed, dropout_p, kept);
  return kept;
}

Tensor torchs_attention(const AttentionArguments& arguments) {
  return arguments.pass_to(at::scaled_dot_product_attention);
}

Tensor by_name(const Tensor& query, const Tensor& key, const Tensor& value,
               const OptionalTensor& mask, double dropout_p, bool is_causal,
               std::optional<double> scale, bool enable_gqa) {
  const AttentionArguments arguments{query,     key,       value, mask,
                                     dropout_p, is_causal, scale, enable_gqa};
  if (!arguments.are_dense()) return torchs_attention(arguments);
  const AttentionCall call(arguments);
  if (coverage_of(query, key, value) != kTaken || !call.runs_on_its_device()) {
    return torchs_attention(arguments);
  }
  const bool torch_fuses = query.dim() == 4;
  return call.run(/*tokens_first=*/torch_fuses);
}

// Autocast asks for less than float32, which is torch's to compute.
Tensor under_autocast(const Tensor& query, const Tensor& key, const Tensor& value,
                      const OptionalTensor& mask, double dropout_p, bool is_causal,
                      std::optional<double> scale, bool enable_gqa) {
  if (!autocasts_to_float32(query)) {
    return torchs_attention({query, key, value, mask, dropout_p, is_causal, scale, enable_gqa});
  }
  const torch_private::NoAutocast no_autocast;
  return by_name(widened(query), widened(key), widened(value), mask ? widened(*mask) : mask,
                 dropout_p, is_causal, scale, enable_gqa);
}

}  // namespace

std::tuple<Tensor, Tensor> call_attention(const AttentionInputs& x, const AttentionOptions& options,
                                          ForwardOptions forward,
                                          std::optional<c10::DispatchKeySet> keys) {
  static const auto op = find_op<decltype(attention_kernel)>("sgemm::_attention");
  return dispatch(op, keys, x.q, x.k, x.v, if_defined(x.mask), if_defined(x.seed),
                  options.dropout_p, options.is_causal, options.scale, forward.tokens_first,
                  forward.keeps_log_sums);
}

ForEachInput<Tensor> call_attention_backward(const Tensor& grad, const Tensor& out,
                                             const Tensor& log_sums, const AttentionInputs& x,
                                             const AttentionOptions& options,
                                             ForEachInput<bool> wanted,
                                             std::optional<c10::DispatchKeySet> keys) {
  static const auto op = find_op<decltype(backward_kernel)>("sgemm::_attention_backward");
  const auto [dq, dk, dv, dmask] =
      dispatch(op, keys, grad, out, log_sums, x.q, x.k, x.v, if_defined(x.mask), if_defined(x.seed),
               options.dropout_p, options.is_causal, options.scale, wanted);
  return {dq, dk, dv, dmask};
}

bool fit_together(const AttentionInputs& x) {
  const auto is = [&](const Tensor& y, at::ScalarType dtype) {
    return y.scalar_type() == dtype && y.device() == x.q.device();
  };
  const int64_t rank = x.q.dim();
  bool fit = rank >= 4 && x.k.dim() == rank && x.v.dim() == rank && is(x.q, at::kFloat) &&
             is(x.k, at::kFloat) && is(x.v, at::kFloat) &&
             (!x.seed.defined() || is(x.seed, at::kLong));
  fit = fit && x.q.sizes().slice(0, rank - 3) == x.k.sizes().slice(0, rank - 3) &&
        x.k.sizes().slice(0, rank - 1) == x.v.sizes().slice(0, rank - 1) &&
        (x.k.size(-3) == 0 ? x.q.size(-3) : x.q.size(-3) % x.k.size(-3)) == 0 &&
        x.q.size(-1) == x.k.size(-1) &&
        std::max(x.q.size(-1), x.v.size(-1)) <= attention::kMostHeadSize;
  if (fit && x.mask.defined()) {
    fit = x.mask.dim() == rank && (is(x.mask, at::kFloat) || is(x.mask, at::kBool));
    for (int64_t dim = -rank; fit && dim < 0; ++dim) {
      fit = x.mask.size(dim) == 1 || x.mask.size(dim) == (dim == -1 ? x.k.size(-2) : x.q.size(dim));
    }
  }
  return fit;
}

Tensor call_dropout_mask(const Tensor& seed, c10::SymIntArrayRef sizes, double dropout_p) {
  static const auto op = find_op<decltype(dropout_mask_kernel)>("sgemm::_attention_dropout_mask");
  return op.call(seed, sizes, dropout_p);
}

Tensor repeat_heads(const Tensor& x, const SymInt& heads) {
  if (known_equal(x.sym_size(-3), heads)) return x;
  return x.repeat_interleave_symint(heads / x.sym_size(-3), -3);
}

TORCH_LIBRARY_FRAGMENT(sgemm, library) {
  const auto define = [&](const std::string& name, const std::string& signature, auto kernel) {
    library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
    library.impl(name.c_str(), DispatchKey::CompositeExplicitAutograd, kernel);
    library.impl(name.c_str(), DispatchKey::Meta, kernel);
  };
  const std::string inputs =
      "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, float dropout_p, bool is_causal, "
      "float? scale, ";
  define("_attention", "(" + inputs + "bool tokens_first, bool keeps_log_sums) -> (Tensor, Tensor)",
         TORCH_FN(attention_kernel));
  define("_attention_backward",
         "(Tensor grad, Tensor result, Tensor log_sums, " + inputs +
             "bool[4] wanted) -> (Tensor, Tensor, Tensor, Tensor)",
         TORCH_FN(backward_kernel));
  define("_attention_dropout_mask", "(Tensor seed, SymInt[] sizes, float dropout_p) -> Tensor",
         TORCH_FN(dropout_mask_kernel));

  const char* name = "_scaled_dot_product_attention";
  library.def(
      "_scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, "
      "float dropout_p, bool is_causal, float? scale, bool enable_gqa) -> Tensor",
      {at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded});
  for (const DispatchKey key : kCompositeKeys) library.impl(name, key, TORCH_FN(by_name));
  for (const DispatchKey key : kAutocastKeys) library.impl(name, key, TORCH_FN(under_autocast));
}

}  // namespace sgemm
