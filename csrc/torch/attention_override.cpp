// enable(): our attention in front of torch's two innermost fused ops. Like the products' overrides
// they are registered for BackendSelect, so torch's graph, its saved tensors and its choice of a
// backend stay as they are. Either direction works with torch's other one.
#include <ATen/Context.h>
#include <ATen/ops/_efficient_attention_backward_ops.h>
#include <ATen/ops/_efficient_attention_forward_ops.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/library.h>

#include "torch/attention_call.h"
#include "torch/attention_kernels.h"
#include "torch/attention_lowering.h"
#include "torch/switch.h"

namespace sgemm {
namespace {

using c10::DispatchKeySet;
using c10::SymInt;

// As torch pads them.
constexpr int64_t kLogSumMultiple = 32, kBiasGradientMultiple = 16;

enum MaskType { kNoMask, kCausalFromTopLeft, kCausalFromBottomRight };

bool is_given(const OptionalTensor& x) { return x && x->defined(); }

// These ops' tensors are (batch, tokens, heads, size). transpose() would go through the dispatcher,
// which a small call notices.
Tensor heads_first(const Tensor& x) {
  const auto swapped = [](at::IntArrayRef n) { return std::array{n[0], n[2], n[1], n[3]}; };
  return at::native::as_strided_tensorimpl(x, swapped(x.sizes()), swapped(x.strides()));
}

// torch's kernel fails on others.
bool is_aligned(const Tensor& x) {
  bool aligned = x.stride(3) == 1 && reinterpret_cast<uintptr_t>(x.const_data_ptr()) % 16 == 0;
  for (int64_t dim = 0; dim < 3; ++dim) aligned &= stride_of(x, dim - 4) % 4 == 0;
  return aligned;
}

// What both directions have.
struct FusedCall {
  const Tensor &query, &key, &value;
  Tensor bias;
  double dropout_p;
  int64_t mask_type;
  std::optional<double> scale;
  bool has_lengths_or_window;

  AttentionInputs inputs(const Tensor& seed = {}, const Tensor& offset = {}) const {
    return {heads_first(query), heads_first(key), heads_first(value), bias, seed, offset};
  }
  AttentionOptions options() const { return {dropout_p, mask_type != kNoMask, scale}; }
  std::array<int64_t, 4> logit_sizes() const {
    return {query.size(0), query.size(2), query.size(1), key.size(1)};
  }
  std::array<int64_t, 4> result_sizes() const {
    return {query.size(0), query.size(1), query.size(2), value.size(3)};
  }
  std::array<int64_t, 3> log_sum_sizes(bool is_kept) const {
    return {query.size(0), query.size(2), is_kept ? round_up(query.size(1), kLogSumMultiple) : 0};
  }

  // Some versions of torch overflow an index, or take the heads for rows where a block has one
  // query.
  bool has_one_dropout_mask() const {
    const bool shares_keys = key.stride(2) == 0 && value.stride(2) == 0;
    return query.size(1) > 1 && !(shares_keys && query.size(1) % 32 == 1) &&
           1.0 * query.numel() / query.size(3) * key.size(1) <= 0x1p32;
  }

  // kTaken, or why it is left to torch, which refuses an invalid call in its own words.
  Outcome judge(bool has_backward) const {
    if (query.scalar_type() != at::kFloat) return Outcome::kNotFloat32;
    if (query.dim() != 4 || key.dim() != 4 || value.dim() != 4) return Outcome::kUnusual;
    const AttentionInputs x = inputs();
    if (const Outcome outcome = coverage_of(x.q, x.k, x.v); outcome != Outcome::kTaken)
      return outcome;
    const bool is_shifted = mask_type == kCausalFromBottomRight && query.size(1) != key.size(1);
    if (has_lengths_or_window || is_shifted) return Outcome::kOtherMask;
    const bool bias_fits =
        !bias.defined() || (bias.is_floating_point() &&
                            bias.sizes() == at::IntArrayRef(logit_sizes()) && is_aligned(bias));
    if (!fit_together(x) || !bias_fits || !is_aligned(query) || !is_aligned(key) ||
        !is_aligned(value) || (query.size(3) | value.size(3)) % 4 != 0 ||
        !(dropout_p >= 0 && float(dropout_p) < 1) || mask_type < kNoMask ||
        mask_type > kCausalFromBottomRight) {
      return Outcome::kUnusual;
    }
    if (user_allows_tf32()) {
      warn_of_tf32();
      return Outcome::kTf32;
    }
    if (dropout_p > 0 && !has_one_dropout_mask()) return Outcome::kOtherDropout;
    const attention::Problem p = problem_for_estimates(x, options(), has_backward);
    return kernels().beats_torch(p, /*torch_fuses=*/true, query.device()) ? Outcome::kTaken
                                                                          : Outcome::kSmall;
  }

  const AttentionKernels& kernels() const { return *attention_kernels_for(query.device()); }
};

// Whether run() has computed the call. If not, `keys` become those that reach torch's kernel.
bool takes(Tally& tally, DispatchKeySet& keys, c10::function_ref<Outcome()> judge,
           c10::function_ref<void()> run) {
  keys = past_overrides(keys);
  const std::optional<Choice> choice = Switch::choice_for(keys);
  if (!choice) return false;
  Outcome outcome = choice->policy == Policy::kAuto ? judge() : Outcome::kNeedsAuto;
  if (outcome == Outcome::kTaken) outcome = run_if_there_is_room(run);
  count(tally, outcome);
  return outcome == Outcome::kTaken;
}

// While a graph is captured, torch keeps the generator's state on the GPU.
Tensor as_tensor(attention::Counter x, c10::Device device) {
  const auto value = static_cast<int64_t>(x.value);
  if (!x.on_gpu) return at::scalar_tensor(value, at::kLong);
  return at::from_blob(const_cast<int64_t*>(x.on_gpu), {}, at::device(device).dtype(at::kLong))
      .add(value);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, SymInt, SymInt> fused_forward(
    DispatchKeySet keys, const Tensor& query, const Tensor& key, const Tensor& value,
    const OptionalTensor& bias, const OptionalTensor& cu_seqlens_q,
    const OptionalTensor& cu_seqlens_k, std::optional<SymInt> max_seqlen_q,
    std::optional<SymInt> max_seqlen_k, double dropout_p, int64_t mask_type, bool keeps_log_sums,
    std::optional<double> scale, const OptionalTensor& seqlen_k,
    std::optional<int64_t> window_size) {
  const FusedCall call{query,
                       key,
                       value,
                       or_undefined(bias),
                       dropout_p,
                       mask_type,
                       scale,
                       is_given(cu_seqlens_q) || is_given(cu_seqlens_k) || is_given(seqlen_k) ||
                           window_size.value_or(0)};
  Tensor out, log_sums, seed, offset;
  const auto run = [&] {
    out = at::empty(call.result_sizes(), query.options());
    log_sums = at::empty(call.log_sum_sizes(keeps_log_sums), query.options());
    const int64_t draws = dropout_p > 0 ? c10::multiply_integers(call.logit_sizes()) : 0;
    call.kernels().with_random_numbers(
        draws, query.device(), [&](attention::Counter its_seed, attention::Counter its_offset) {
          seed = as_tensor(its_seed, query.device()),
          offset = as_tensor(its_offset, query.device());
          run_attention(call.inputs(seed, offset), call.options(), heads_first(out),
                        keeps_log_sums ? log_sums.unsqueeze(3) : Tensor());
        });
  };
  static Tally& tally = tally_of(kAttention);
  if (takes(tally, keys, [&] { return call.judge(keeps_log_sums); }, run)) {
    return {out, log_sums, seed, offset, query.size(1), key.size(1)};
  }
  return at::_ops::_efficient_attention_forward::redispatch(
      keys, query, key, value, bias, cu_seqlens_q, cu_seqlens_k, std::move(max_seqlen_q),
      std::move(max_seqlen_k), dropout_p, mask_type, keeps_log_sums, scale, seqlen_k, window_size);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> fused_backward(
    DispatchKeySet keys, const Tensor& grad, const Tensor& query, const Tensor& key,
    const Tensor& value, const OptionalTensor& bias, const Tensor& out,
    const OptionalTensor& cu_seqlens_q, const OptionalTensor& cu_seqlens_k, SymInt max_seqlen_q,
    SymInt max_seqlen_k, const Tensor& log_sums, double dropout_p, const Tensor& seed,
    const Tensor& offset, int64_t mask_type, bool bias_requires_grad, std::optional<double> scale,
    std::optional<int64_t> num_splits_key, std::optional<int64_t> window_size,
    bool shares_storage) {
  const FusedCall call{
      query,     key,
      value,     or_undefined(bias),
      dropout_p, mask_type,
      scale,     is_given(cu_seqlens_q) || is_given(cu_seqlens_k) || window_size.value_or(0)};
  const auto judge = [&] {
    const auto has = [&](const Tensor& x, at::IntArrayRef sizes) {
      return x.defined() && x.sizes() == sizes && x.scalar_type() == at::kFloat &&
             x.device() == query.device();
    };
    const auto is_counter = [&](const Tensor& x) {
      return x.defined() && x.numel() == 1 && x.scalar_type() == at::kLong &&
             (x.is_cpu() || x.device() == query.device());
    };
    const Outcome outcome = call.judge(/*has_backward=*/true);
    if (outcome != Outcome::kTaken) return outcome;
    const bool is_usual = has(grad, call.result_sizes()) && has(out, call.result_sizes()) &&
                          has(log_sums, call.log_sum_sizes(true)) && !shares_storage &&
                          (!bias_requires_grad || call.bias.defined()) &&
                          (dropout_p == 0 || (is_counter(seed) && is_counter(offset)));
    return is_usual ? Outcome::kTaken : Outcome::kUnusual;
  };
  Tensor dq, dk, dv, dbias;
  const auto run = [&] {
    dq = at::empty(query.sizes(), query.options());
    dk = at::empty(key.sizes(), query.options());
    dv = at::empty(value.sizes(), query.options());
    if (bias_requires_grad) {
      std::array<int64_t, 4> padded = call.logit_sizes();
      padded[3] = round_up(key.size(1), kBiasGradientMultiple);
      dbias = at::empty(padded, query.options()).narrow(3, 0, key.size(1));
    }
    run_attention_backward(call.inputs(seed, offset), call.options(), heads_first(out),
                           log_sums.unsqueeze(3), heads_first(grad),
                           {heads_first(dq), heads_first(dk), heads_first(dv), dbias});
  };
  static Tally& tally = tally_of(std::string(kAttention) + "_backward");
  if (takes(tally, keys, judge, run)) return {dq, dk, dv, dbias};
  return at::_ops::_efficient_attention_backward::redispatch(
      keys, grad, query, key, value, bias, out, cu_seqlens_q, cu_seqlens_k, std::move(max_seqlen_q),
      std::move(max_seqlen_k), log_sums, dropout_p, seed, offset, mask_type, bias_requires_grad,
      scale, num_splits_key, window_size, shares_storage);
}

}  // namespace

void override_attention() {
  torch::Library& library = lasting_aten_library(c10::DispatchKey::BackendSelect);
  library.impl("_efficient_attention_forward", TORCH_FN(fused_forward));
  library.impl("_efficient_attention_backward", TORCH_FN(fused_backward));
}

}  // namespace sgemm
