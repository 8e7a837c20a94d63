// enable(): our attention in front of torch's two innermost fused ops, so that torch's graph, its
// saved tensors and its choice of a backend stay as they are. Either direction works with torch's
// other one.
#include "torch/attention/override.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "torch/attention/call.h"
#include "torch/attention/lowering.h"
#include "torch/common/torch_private.h"

namespace sgemm {
namespace {

using c10::SymInt;

constexpr Reason kOtherMask =
    "the causal mask is shifted or slides, or packed sequences have gaps or a bias";
constexpr Reason kOtherDropout = "torch's versions draw different masks for dropout at these sizes";

// As torch pads them.
constexpr int64_t kLogSumMultiple = 32, kBiasGradientMultiple = 16;

enum MaskType { kNoMask, kCausalFromTopLeft, kCausalFromBottomRight };

// These ops' tensors are (batch, tokens, heads, size).
Tensor heads_first(const Tensor& x) {
  const auto swapped = [](at::IntArrayRef n) { return std::array{n[0], n[2], n[1], n[3]}; };
  return torch_private::quick_view(x, swapped(x.sizes()), swapped(x.strides()));
}

// torch's kernel fails on others.
bool is_aligned(const Tensor& x) {
  bool aligned = x.stride(3) == 1 && reinterpret_cast<uintptr_t>(x.const_data_ptr()) % 16 == 0;
  for (int64_t dim = 0; dim < 3; ++dim) aligned &= stride_of(x, dim - 4) % 4 == 0;
  return aligned;
}

// torch's cu_seqlens. Its forward pass ignores max_seqlen_k, so we never rely on that.
struct Lengths {
  Tensor query_starts, key_starts;
  int64_t most_queries;

  Lengths(const OptionalTensor& of_queries, const OptionalTensor& of_keys, const SymInt& most)
      : query_starts(or_undefined(of_queries)),
        key_starts(or_undefined(of_keys)),
        most_queries(most.maybe_as_int().value_or(0)) {}

  bool are_given() const { return query_starts.defined() || key_starts.defined(); }

  bool suit(const Tensor& query) const {
    const auto are_starts = [&](const Tensor& x) {
      return x.defined() && x.scalar_type() == at::kInt && x.device() == query.device() &&
             x.layout() == at::kStrided && x.dim() == 1 && x.is_contiguous();
    };
    constexpr int64_t kMost = 1 << 30;
    return are_starts(query_starts) && are_starts(key_starts) && query.size(0) == 1 &&
           query_starts.numel() == key_starts.numel() && query_starts.numel() > 1 &&
           query_starts.numel() * query.size(2) <= kMost && most_queries > 0 &&
           most_queries <= kMost;
  }
};

// What both directions have.
struct FusedCall {
  const Tensor &query, &key, &value;
  const OptionalTensor& given_bias;
  double dropout_p;
  int64_t mask_type;
  std::optional<double> scale;
  const Lengths& lengths;
  bool has_gaps_or_window;
  Tensor bias = or_undefined(given_bias);
  AttentionInputs inputs = {};  // which judge() sets

  AttentionOptions options() const {
    return {dropout_p, mask_type != kNoMask, scale, mask_type == kCausalFromBottomRight};
  }
  int64_t most_queries() const {
    return lengths.are_given() ? lengths.most_queries : query.size(1);
  }
  std::array<int64_t, 4> logit_sizes() const {
    return {query.size(0), query.size(2), query.size(1), key.size(1)};
  }
  std::array<int64_t, 4> result_sizes() const {
    return {query.size(0), query.size(1), query.size(2), value.size(3)};
  }
  std::array<int64_t, 3> log_sum_sizes(bool is_kept) const {
    return {lengths.are_given() ? lengths.query_starts.numel() - 1 : query.size(0), query.size(2),
            is_kept ? round_up(most_queries(), kLogSumMultiple) : 0};
  }

  // Some versions of torch overflow an index, or take the heads for rows where a block has one
  // query. Packed sequences overlap in its stream of numbers.
  bool has_one_dropout_mask() const {
    const bool shares_keys = key.stride(2) == 0 && value.stride(2) == 0;
    return !lengths.are_given() && query.size(1) > 1 && !(shares_keys && query.size(1) % 32 == 1) &&
           1.0 * query.numel() / query.size(3) * key.size(1) <= 0x1p32;
  }

  Reason judge(bool has_backward) {
    if (query.scalar_type() != at::kFloat) return kNotFloat32;
    if (query.dim() != 4 || key.dim() != 4 || value.dim() != 4) return kUnusual;
    inputs = {heads_first(query), heads_first(key), heads_first(value), bias};
    inputs.query_starts = lengths.query_starts, inputs.key_starts = lengths.key_starts;
    if (const Reason reason = coverage_under_enable(inputs.q, inputs.k, inputs.v)) return reason;
    const bool is_shifted = mask_type == kCausalFromBottomRight && query.size(1) != key.size(1);
    if (has_gaps_or_window || (lengths.are_given() ? bias.defined() : is_shifted))
      return kOtherMask;
    if (lengths.are_given() && !lengths.suit(query)) return kUnusual;
    const bool bias_fits =
        !bias.defined() || (bias.is_floating_point() &&
                            bias.sizes() == at::IntArrayRef(logit_sizes()) && is_aligned(bias));
    if (!fit_together(inputs) || !bias_fits || !is_aligned(query) || !is_aligned(key) ||
        !is_aligned(value) || (query.size(3) | value.size(3)) % 4 != 0 ||
        !(dropout_p >= 0 && float(dropout_p) < 1) || mask_type < kNoMask ||
        mask_type > kCausalFromBottomRight) {
      return kUnusual;
    }
    if (const Reason reason = judge_tf32()) return reason;
    if (dropout_p > 0 && !has_one_dropout_mask()) return kOtherDropout;
    const attention::Problem p = problem_for_estimates(inputs, options(), has_backward);
    return judge_speed(p, /*torch_fuses=*/true, query.device());
  }
};

// While a graph is captured, torch keeps the generator's state on the GPU.
Tensor as_tensor(attention::Counter x, c10::Device device) {
  const auto value = static_cast<int64_t>(x.value);
  if (!x.on_gpu) return c10::scalar_to_tensor(value);
  return at::from_blob(const_cast<int64_t*>(x.on_gpu), {}, at::device(device).dtype(at::kLong))
      .add(value);
}

using ForwardResults = std::tuple<Tensor, Tensor, Tensor, Tensor, SymInt, SymInt>;
using BackwardResults = std::tuple<Tensor, Tensor, Tensor, Tensor>;

ForwardResults fused_forward(const Route<ForwardResults>& route, const Tensor& query,
                             const Tensor& key, const Tensor& value, const OptionalTensor& bias,
                             const OptionalTensor& cu_seqlens_q, const OptionalTensor& cu_seqlens_k,
                             std::optional<SymInt> max_seqlen_q, std::optional<SymInt> max_seqlen_k,
                             double dropout_p, int64_t mask_type, bool keeps_log_sums,
                             std::optional<double> scale, const OptionalTensor& seqlen_k,
                             std::optional<int64_t> window_size) {
  const Lengths lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q.value_or(0));
  const bool has_gaps = or_undefined(seqlen_k).defined(), slides = window_size.value_or(0);
  FusedCall call{query, key, value, bias, dropout_p, mask_type, scale, lengths, has_gaps || slides};
  const auto judge = [&] { return call.judge(keeps_log_sums); };
  return route(judge, [&]() -> ForwardResults {
    const Tensor out = at::empty(call.result_sizes(), query.options());
    const Tensor log_sums = at::empty(call.log_sum_sizes(keeps_log_sums), query.options());
    AttentionInputs& inputs = call.inputs;
    const auto run = [&](attention::Counter seed, attention::Counter offset) {
      inputs.seed = as_tensor(seed, query.device());
      inputs.offset = as_tensor(offset, query.device());
      run_attention(inputs, call.options(), heads_first(out),
                    keeps_log_sums ? torch_private::quick_unsqueeze(log_sums, 3) : Tensor());
    };
    const int64_t draws = dropout_p > 0 ? c10::multiply_integers(call.logit_sizes()) : 0;
    draws > 0 ? backend().with_random_numbers(draws, query.device(), run) : run({}, {});
    return {out,
            log_sums,
            inputs.seed,
            inputs.offset,
            call.most_queries(),
            max_seqlen_k.value_or(lengths.are_given() ? 0 : key.size(1))};
  });
}

BackwardResults fused_backward(const Route<BackwardResults>& route, const Tensor& grad,
                               const Tensor& query, const Tensor& key, const Tensor& value,
                               const OptionalTensor& bias, const Tensor& out,
                               const OptionalTensor& cu_seqlens_q,
                               const OptionalTensor& cu_seqlens_k, SymInt max_seqlen_q,
                               SymInt max_seqlen_k, const Tensor& log_sums, double dropout_p,
                               const Tensor& seed, const Tensor& offset, int64_t mask_type,
                               bool bias_requires_grad, std::optional<double> scale,
                               std::optional<int64_t> num_splits_key,
                               std::optional<int64_t> window_size, bool shares_storage) {
  const Lengths lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q);
  const bool slides = window_size.value_or(0);
  FusedCall call{query, key, value, bias, dropout_p, mask_type, scale, lengths, slides};
  const auto judge = [&] {
    const auto has = [&](const Tensor& x, at::IntArrayRef sizes) {
      return x.defined() && x.sizes() == sizes && x.scalar_type() == at::kFloat &&
             x.device() == query.device();
    };
    const auto is_counter = [&](const Tensor& x) {
      return x.defined() && x.numel() == 1 && x.scalar_type() == at::kLong &&
             (x.is_cpu() || x.device() == query.device());
    };
    if (const Reason reason = call.judge(/*has_backward=*/true)) return reason;
    const bool bounds_fit =
        !lengths.are_given() ||
        (max_seqlen_q <= query.size(1) && max_seqlen_k > 0 && max_seqlen_k <= key.size(1));
    const bool is_usual = bounds_fit && has(grad, call.result_sizes()) &&
                          has(out, call.result_sizes()) &&
                          has(log_sums, call.log_sum_sizes(true)) && !shares_storage &&
                          (!bias_requires_grad || call.bias.defined()) &&
                          (dropout_p == 0 || (is_counter(seed) && is_counter(offset)));
    return is_usual ? kTaken : kUnusual;
  };
  return route(judge, [&]() -> BackwardResults {
    const Tensor dq = at::empty(query.sizes(), query.options());
    const Tensor dk = at::empty(key.sizes(), query.options());
    const Tensor dv = at::empty(value.sizes(), query.options());
    Tensor dbias;
    if (bias_requires_grad) {
      std::array<int64_t, 4> padded = call.logit_sizes();
      padded[3] = round_up(key.size(1), kBiasGradientMultiple);
      dbias = at::empty(padded, query.options()).narrow(3, 0, key.size(1));
    }
    call.inputs.seed = seed, call.inputs.offset = offset;
    run_attention_backward(call.inputs, call.options(), heads_first(out),
                           torch_private::quick_unsqueeze(log_sums, 3), heads_first(grad),
                           {heads_first(dq), heads_first(dk), heads_first(dv), dbias});
    return {dq, dk, dv, dbias};
  });
}

}  // namespace

void override_attention() {
  static const Line backward{"scaled_dot_product_attention_backward"};
  override_op("_efficient_attention_forward", kAttentionLine, fused_forward);
  override_op("_efficient_attention_backward", backward, fused_backward);
  override_grouped_queries();
}

}  // namespace sgemm
