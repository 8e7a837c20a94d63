// What scaled_dot_product_attention accepts, and how a call becomes one of sgemm::_attention.
#pragma once

#include "attention/attention.h"
#include "torch/attention/ops.h"
#include "torch/common/reasons.h"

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
  c10::SmallVector<const Tensor*, 4> tensors() const;

  bool are_dense() const;
  bool need_gradients() const;
};

// kTaken, or why our kernels cannot compute it on any GPU.
Reason coverage_of(const Tensor& query, const Tensor& key, const Tensor& value);

// It also needs a GPU that has been probed.
Reason coverage_under_enable(const Tensor& query, const Tensor& key, const Tensor& value);

// kTaken if this GPU runs it, and faster than torch would.
Reason judge_speed(const attention::Problem& p, bool torch_fuses, c10::Device device);

class AttentionCall {
 public:
  // The tensors are dense. It raises on bad input.
  explicit AttentionCall(const AttentionArguments& arguments);

  // These need a call that is covered. Before sm_80, only some variants run.
  bool runs_on_its_device() const;
  bool beats_unfused_torch() const;  // no size may be dynamic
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
