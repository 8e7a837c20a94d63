// enable(): our kernels in front of aten's. They sit below autograd, autocast and every composite,
// so they see backward passes, checkpoints and compiled code too.
//
// They are registered for BackendSelect, the last dispatch key before the device's own, and pass a
// call on by dispatching it further. Replacing the CUDA kernel would mean holding on to the one
// before it, which torch or another library may remove at any time.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <mutex>

#include "torch/complex.h"
#include "torch/forms.h"
#include "torch/gpu.h"
#include "torch/hooks.h"
#include "torch/lowering.h"
#include "torch/outcomes.h"
#include "torch/scoped.h"
#include "torch/scratch.h"
#include "torch/switch.h"

namespace sgemm {
namespace {

using c10::DispatchKey;

// An op's arguments, before any out_dtype or out.
enum class Takes {
  kFactors,     // a, b
  kAddend,      // c, a, b, beta, alpha
  kActivation,  // c, a, b, beta, alpha, use_gelu
};

struct Target {
  const char *op, *form;
  Takes takes;
};

constexpr Target kTargets[] = {{"mm", "mm", Takes::kFactors},
                               {"bmm", "bmm", Takes::kFactors},
                               {"mv", "mv", Takes::kFactors},
                               {"addmm", "addmm", Takes::kAddend},
                               {"baddbmm", "baddbmm", Takes::kAddend},
                               {"addmv", "addmv", Takes::kAddend},
                               {"_addmm_activation", "addmm", Takes::kActivation}};

enum class Writes { kNewTensor, kOut, kSelf };

struct Overload {
  const char* suffix;
  Writes writes;
  bool has_out_dtype = false;  // which follows b
};

// No target has them all.
constexpr Overload kOverloads[] = {{"", Writes::kNewTensor},
                                   {".out", Writes::kOut},
                                   {"_", Writes::kSelf},
                                   {".dtype", Writes::kNewTensor, true},
                                   {".dtype_out", Writes::kOut, true}};

// Null for CPU tensors, unless a test has invented a GPU.
const Device* facts_for(const Tensor& x) {
  if (x.is_cuda()) return &gpu_facts(x.device());
  return current_interception()->device;
}

// The other choices promise certain bits or a certain kernel, and so does determinism.
bool torch_may_stand_in(Choice choice) {
  return (choice.policy == Policy::kAuto || choice.policy == Policy::kIeee) &&
         !at::globalContext().deterministicAlgorithms();
}

// kTaken, or why a valid call is better left to torch.
Outcome judge(const Call& call, Choice choice) {
  const Tensor& a = call.product().a;
  const Device* device = facts_for(a);
  if (device && device->code_capability == 0) {
    warn_of_no_code(*device);
    return Outcome::kNoCode;
  }
  if (user_allows_tf32()) {
    warn_of_tf32();
    return Outcome::kTf32;
  }
  if (choice.policy == Policy::kAuto && device && cublas_emulates_float32(*device))
    return Outcome::kEmulated;
  if (!a.is_complex()) return Outcome::kTaken;
  if (choice.policy == Policy::kAuto && device &&
      !complex_beats_torch(call.product(), call.entries(), *device)) {
    return Outcome::kSlowComplex;
  }
  const bool is_full =
      torch_may_stand_in(choice) && !may_have_room(kSmallestComplexPanel, a.device());
  return is_full ? Outcome::kNoRoomForCopies : Outcome::kTaken;
}

// Leaves the result in `result`, which is undefined if it is to be a new tensor.
Outcome run(const Call& call, Choice choice, Tensor& result) {
  const int64_t launched = problems_launched();
  try {
    if (result.defined()) {
      call.run_into(result, choice);
    } else {
      result = call.run(choice);
    }
    return Outcome::kTaken;
  } catch (const c10::OutOfMemoryError&) {
    const Tensor& c = call.product().c;
    const bool addend_is_lost =
        result.defined() && c.defined() && result.is_alias_of(c) && problems_launched() != launched;
    if (addend_is_lost || !torch_may_stand_in(choice)) throw;
    return Outcome::kNoRoomForCopies;
  }
}

class Override final : public c10::OperatorKernel {
 public:
  Override(const Target& target, const Overload& overload)
      : form_(find_form(target.form)),
        tally_(tally_of(target.op)),
        adds_(target.takes != Takes::kFactors),
        activates_(target.takes == Takes::kActivation),
        overload_(overload) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    keys = past_overrides(keys);
    // torch's mv calls addmv_, which is the same product.
    thread_local bool inside_torch = false;
    const std::optional<Choice> choice = inside_torch ? std::nullopt : Switch::choice_for(keys);
    if (!choice) return op.redispatchBoxed(keys, stack);

    const Outcome outcome = try_ours(*stack, *choice);
    count(tally_, outcome);
    if (outcome == Outcome::kTaken) return;
    const auto restore = set_for_scope(inside_torch, true);
    op.redispatchBoxed(keys, stack);
  }

 private:
  Outcome try_ours(torch::jit::Stack& stack, Choice choice) const {
    const Writes writes = overload_.writes;
    const size_t tensors = adds_ ? 3 : 2, first_scalar = tensors + overload_.has_out_dtype;
    const size_t size = first_scalar + (adds_ ? 2 : 0) + activates_ + (writes == Writes::kOut);
    const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, size);
    for (const c10::IValue& argument : arguments) {
      if (!argument.isTensor()) continue;
      const Tensor& x = argument.toTensor();
      if (!x.defined() || !runs_our_kernels(x) || has_names(x)) return Outcome::kUnusual;
      if (x.scalar_type() != at::kFloat && x.scalar_type() != at::kComplexFloat) {
        return Outcome::kDtype;
      }
    }
    const auto tensor = [&](size_t index) -> const Tensor& { return arguments[index].toTensor(); };
    const auto scalar = [&](size_t index) { return arguments[first_scalar + index].toScalar(); };
    if (overload_.has_out_dtype && arguments[tensors].toScalarType() != tensor(0).scalar_type()) {
      return Outcome::kDtype;
    }

    Product product = adds_ ? Product{tensor(1), tensor(2), tensor(0), scalar(1), scalar(0)}
                            : Product{tensor(0), tensor(1)};
    if (activates_) {
      if (product.a.is_complex()) return Outcome::kUnusual;
      const bool use_gelu = arguments[first_scalar + 2].toBool();
      product.activation = use_gelu ? Activation::kGelu : Activation::kRelu;
    }

    Tensor result;
    if (writes != Writes::kNewTensor) result = tensor(writes == Writes::kOut ? size - 1 : 0);
    std::optional<Call> call;
    try {
      call.emplace(form_, std::move(product));
      if (result.defined()) check_alike(form_.name, tensor(0), result);
    } catch (const c10::Error&) {
      return Outcome::kUnusual;  // torch refuses it in its own words
    }
    if (writes == Writes::kSelf && result.sym_sizes() != call->sizes()) return Outcome::kUnusual;

    Outcome outcome = judge(*call, choice);
    if (outcome == Outcome::kTaken) outcome = run(*call, choice, result);
    if (outcome == Outcome::kTaken) {
      torch::jit::drop(stack, size);
      stack.emplace_back(std::move(result));
    }
    return outcome;
  }

  const Form& form_;
  Tally& tally_;
  bool adds_, activates_;
  Overload overload_;
};

void register_overrides() {
  override_attention();
  override_grouped_queries();
  override_convolutions();
  override_solvers();
  override_grouped();
  torch::Library& library = lasting_aten_library(DispatchKey::BackendSelect);
  for (const Target& target : kTargets) {
    for (const Overload& overload : kOverloads) {
      const std::string name = std::string("aten::") + target.op + overload.suffix;
      if (!c10::Dispatcher::singleton().findSchema(torch::jit::parseName(name))) continue;
      library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                     std::make_unique<Override>(target, overload)));
    }
  }
}

}  // namespace

void override_aten(std::optional<Choice> choice, bool on_cpu) {
  if (!choice) return Switch::turn_off();
  static std::once_flag registered;
  std::call_once(registered, register_overrides);
  Switch::turn_on(*choice, on_cpu);
}

}  // namespace sgemm
