// What scaled_dot_product_attention accepts, and how a call becomes one of sgemm::_attention.
#pragma once

#include "torch/attention_ops.h"
#include "torch/outcomes.h"

namespace sgemm {

// torch's arguments.
struct AttentionArguments {
  const Tensor &query, &key, &value;
  const OptionalTensor& mask;
  double dropout_p;
  bool is_causal;
  std::optional<double> scale;
  bool enable_gqa;

  template <class Function>
  auto pass_to(Function function) const {
    return function(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa);
  }

  // The mask last, if there is one.
  c10::SmallVector<Tensor, 4> tensors() const;

  bool are_dense() const;
  bool need_gradients() const;
};

constexpr const char* kAttention = "scaled_dot_product_attention";  // in report()

// kTaken, or why our kernels cannot compute it.
Outcome coverage_of(const Tensor& query, const Tensor& key, const Tensor& value);

class AttentionCall {
 public:
  // The tensors are dense. It raises on bad input.
  explicit AttentionCall(const AttentionArguments& arguments);

  // These two need a call that is covered, and the first one whose sizes are not dynamic.
  bool beats_unfused_torch() const;
  Tensor run(bool tokens_first) const;

 private:
  void check_tensors() const;
  void find_sizes();
  void check_mask() const;
  AttentionInputs broadcast_inputs() const;

  const AttentionArguments& arguments_;
  c10::SymDimVector batch_sizes_;  // before the heads; at least one
  c10::SymInt heads_, kv_heads_;
  int64_t rank_;  // of the result
};

}  // namespace sgemm
