#include "torch/common/reasons.h"

#include <atomic>
#include <cstdlib>

#include "plan/grouped.h"
#include "torch/common/backend.h"
#include "torch/common/enable.h"
#include "torch/common/torch_private.h"

namespace sgemm {
namespace {

constexpr Reason kUnknownSums = "the GPU's tensor cores add in a way that our bounds do not cover";
constexpr Reason kNoClearWin = "on this GPU only clear wins are taken, and none is predicted";
constexpr Reason kNoTiles = "all but decoding and short heads need another GPU, or a build for one";

}  // namespace

bool tf32_is_overridden() {
  static const char* const value = std::getenv("NVIDIA_TF32_OVERRIDE");
  static const bool is_zero = value && std::string_view(value) == "0";
  return is_zero;
}

bool user_allows_tf32() { return torch_private::cublas_allows_tf32() && !tf32_is_overridden(); }

Reason judge_tf32() {
  if (!user_allows_tf32()) return kTaken;
  static std::atomic<bool> warned{false};
  if (!warned.exchange(true)) {
    warn_in_python(
        "torch_sgemm.enable() leaves float32 products to torch while TF32 is allowed. To have them "
        "taken, leave torch.backends.cuda.matmul.allow_tf32 False (its fp32_precision 'ieee', or "
        "torch.set_float32_matmul_precision('highest')), and unset "
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE");
  }
  return kTf32;
}

Reason judge_code(c10::Device device) {
  const Device& facts = backend().facts(device);
  if (facts.code_capability > 0) return kTaken;
  static std::atomic<bool> warned{false};
  if (!warned.exchange(true)) {
    const std::string why = facts.capability == 0 ? "it was built without kernels"
                                                  : why_unusable(kernel_table().front(), facts);
    warn_in_python("torch_sgemm.enable() leaves this GPU's products to torch: " + why);
  }
  return kNoCode;
}

Reason judge_gpu(const Device& facts, const Needs& needs) {
  if (facts.code_capability == 0) return kNoCode;
  if (facts.meets(needs)) return kTaken;
  const bool has_mma = architecture_of(facts.code_capability).features & kFloat16Mma;
  return has_mma && facts.tensor_sums == TensorSums::kUnknown ? kUnknownSums : kOtherGpu;
}

Reason why_lost(Op op, const Device& facts, Reason reason) {
  return is_measured(op, facts) ? reason : kNoClearWin;
}

Reason judge_product(const Device& facts, c10::function_ref<bool()> is_clear_win) {
  if (const Reason reason = judge_gpu(facts)) return reason;  // or no estimate has a plan
  if (takes_every_product(facts) || backend().decide(Decision::kTakeProduct, is_clear_win())) {
    return kTaken;
  }
  if (const Reason reason = judge_gpu(facts, {kFloat16Mma})) return reason;
  return has_fast_tensor_cores(facts) ? kNoClearWin : kSlowTensorCores;
}

std::map<std::string, Reason> obstacles(const Device& facts, bool under_enable) {
  const auto unless = [](Reason reason, bool holds, Reason other = kSlowTensorCores) {
    return reason ? reason : holds ? kTaken : other;
  };
  const bool is_fast = has_fast_tensor_cores(facts), may_be_slow = !under_enable;
  return {{"products", may_be_slow || takes_every_product(facts)
                           ? judge_gpu(facts)
                           : unless(judge_gpu(facts, {kFloat16Mma}), is_fast)},
          {"grouped", unless(judge_gpu(facts, {kTf32Mma}), runs_groups(facts))},
          {"attention", unless(judge_gpu(facts), facts.meets(attention::kNeedsOfTiled), kNoTiles)},
          {"convolutions", unless(judge_gpu(facts, conv::kNeeds), is_fast || may_be_slow)},
          {"solvers", unless(judge_gpu(facts, linalg::kNeeds), is_fast)}};
}

}  // namespace sgemm
