// Turns attention on tensors into launches, copying no operand.
#pragma once

#include "attention/attention.h"
#include "torch/attention_ops.h"

namespace sgemm {

// The sizes and strides of the last four dimensions. The mask may be undefined.
attention::Problem problem_without_data(const Tensor& q, const Tensor& k, const Tensor& v,
                                        const Tensor& mask);

// `softmax` is undefined if no gradient can be needed.
void run_attention(const AttentionInputs& inputs, const AttentionOptions& options,
                   const Tensor& out, const Tensor& softmax);

// Fills those of `grads` that are defined.
void run_attention_backward(const AttentionInputs& inputs, const AttentionOptions& options,
                            const Tensor& out, const Tensor& softmax, const Tensor& grad,
                            const ForEachInput<Tensor>& grads);

void run_dropout_mask(const Tensor& seed, double dropout_p, const Tensor& kept);

}  // namespace sgemm
