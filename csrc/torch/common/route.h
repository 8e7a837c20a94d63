// The one route of a call under enable(): it is judged, run or passed on to torch, and counted.
//
// Overrides are registered for BackendSelect, the last dispatch key before the device's own, and
// pass a call on by dispatching it further. So they sit below autograd, autocast and every
// composite, and see backward passes, checkpoints and compiled code too. Replacing the CUDA kernel
// would mean holding on to the one before it, which torch or another library may remove at any
// time.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "torch/common/reasons.h"
#include "torch/common/sample.h"
#include "torch/common/timeline.h"
#include "torch/common/workspace.h"

namespace sgemm {

// A line of report(). All overloads of an op share one, which lives as long as the process.
struct Line {
  const char* name;
  Reason unless_auto = kNeedsAuto;  // kTaken if every `kernel=` takes the op
  Reason when_full = kNoWorkspace;
  bool is_solver = false;  // see solve_by_name()
};

// Each registers the overrides of one kind of op. The first override_aten() calls them all.
void override_products();
void override_grouped();
void override_attention();
void override_convolutions();
void override_solvers();
void override_lu();
void override_qr();
void override_svd();

// A call that reaches our overrides while they are on.
struct Attempt {
  Choice choice;
  bool is_by_name = false;
  Sample* sample = nullptr;
  LabelScope* label = nullptr;  // lasts for as long as torch may compute the call

  // None while enable() is off, for other devices, and for sparse, nested and fake tensors. `keys`
  // are those past the overrides.
  static std::optional<Attempt> of(const Line& line, c10::DispatchKeySet keys);

  // Judges the call, runs it if judge() gives kTaken, counts it, and says whether it has run.
  // - judge() may raise on invalid arguments, which torch will refuse in its own words;
  // - run() may give a reason too, or find the GPU full. A call that `is_in_place` may have lost an
  //   operand after its first launch, so from then on that is an error.
  bool takes(const Line& line, c10::function_ref<Reason()> judge, c10::function_ref<Reason()> run,
             bool is_in_place = false) const;

  // The other choices promise certain bits or a certain kernel, and so does determinism.
  bool torch_may_stand_in() const;
};

// While it lives, the calls that this thread makes are our own, so report() does not list them.
class InsideOurOp {
 public:
  InsideOurOp();
  InsideOurOp(const InsideOurOp&) = delete;
  ~InsideOurOp();
};

// What an override gets before the op's own arguments.
template <class Result>
struct Route : Attempt {
  const Line& line;
  c10::DispatchKeySet keys;  // which reach torch's kernel
  c10::function_ref<Result()> pass_on;

  // Our result, or torch's.
  Result operator()(c10::function_ref<Reason()> judge, c10::function_ref<Result()> run,
                    bool is_in_place = false) const {
    struct Ours {
      Result result;  // which may be a reference
    };
    std::optional<Ours> ours;
    const auto keep = [&] { return ours.emplace(Ours{run()}), kTaken; };
    if (takes(line, judge, keep, is_in_place)) return std::forward<Result>(ours->result);
    return pass_on();
  }
};

inline c10::DispatchKeySet past_overrides(c10::DispatchKeySet keys) {
  return keys &
         c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
}

// Registers the kernel that make() gives for aten's op, such as "mm.out". It stays, and passes
// everything on, once switched off: the dispatcher would free a removed kernel under any thread
// that is still running it. If there is no such op or make() raises, it is among missing_ops().
void register_for_good(const std::string& op, c10::DispatchKey key,
                       c10::function_ref<torch::CppFunction(const c10::OperatorHandle&)> make);

// Puts `handler` in front of aten's op. After the Route, it takes what that op takes in C++.
template <class Result, class... Arguments>
void override_op(const std::string& op, const Line& line,
                 Result (*handler)(const Route<Result>&, Arguments...)) {
  register_for_good(op, c10::DispatchKey::BackendSelect, [&](const c10::OperatorHandle& handle) {
    const auto torchs = handle.typed<Result(Arguments...)>();
    return torch::CppFunction([=, &line](c10::DispatchKeySet keys, Arguments... values) -> Result {
      keys = past_overrides(keys);
      const auto pass_on = [&]() -> Result { return torchs.redispatch(keys, values...); };
      std::optional<Attempt> attempt = Attempt::of(line, keys);
      if (!attempt) return pass_on();
      const auto arguments = [&] { return c10::Stack{c10::IValue(values)...}; };
      Sample sample(torchs, arguments);
      LabelScope label;
      attempt->sample = &sample, attempt->label = &label;
      Result result = handler({*attempt, line, keys, pass_on}, values...);
      sample.check(result);
      return result;
    });
  });
}

}  // namespace sgemm
