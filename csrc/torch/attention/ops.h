// Handles of attention's ops. A call through one passes autograd, vmap and tracing.
#pragma once

#include <array>

#include "torch/common/tensors.h"

namespace sgemm {

// All but the seed and the offset have one rank, of 4 or more: batch dimensions, heads, rows and
// columns. Q, K and V agree in the batch dimensions, and K and V in the heads, which divide Q's.
// The mask broadcasts.
struct AttentionInputs {
  Tensor q, k, v;
  Tensor mask, seed, offset;  // each may be undefined; our own ops have no offset
  // Of packed sequences, which torch's fused ops alone have. The batch is then one entry.
  Tensor query_starts, key_starts;
};

struct AttentionOptions {
  double dropout_p;  // under 1
  bool is_causal;
  std::optional<double> scale;
  bool aligns_ends = false;  // as in attention::Packing
};

struct ForwardOptions {
  bool tokens_first;    // the result lies in memory as (..., tokens, heads, size)
  bool keeps_log_sums;  // for backward; autograd sets it
};

// Something for each of Q, K, V and the mask.
template <class T>
using ForEachInput = std::array<T, 4>;

// The result, and the log-sum-exp of each query if it is kept. With an autograd kernel's `keys`,
// this and the next go on from below that.
std::tuple<Tensor, Tensor> call_attention(const AttentionInputs& inputs,
                                          const AttentionOptions& options, ForwardOptions forward,
                                          std::optional<c10::DispatchKeySet> keys = {});

// Gradients that are not wanted are empty.
ForEachInput<Tensor> call_attention_backward(const Tensor& grad, const Tensor& out,
                                             const Tensor& log_sums, const AttentionInputs& inputs,
                                             const AttentionOptions& options,
                                             ForEachInput<bool> wanted,
                                             std::optional<c10::DispatchKeySet> keys = {});

// Saved graphs and saved-tensor hooks may give an op anything, and the kernels trust their input.
bool fit_together(const AttentionInputs& inputs);

// True for the weights that dropout keeps.
Tensor call_dropout_mask(const Tensor& seed, c10::SymIntArrayRef sizes, double dropout_p);

// Each head of K or V as often as makes `heads`.
Tensor repeat_heads(const Tensor& x, const c10::SymInt& heads);

}  // namespace sgemm
