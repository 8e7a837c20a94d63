// Why enable() leaves a call to torch, in the words of report(). These are the reasons that several
// ops give; an op's own stand in its folder.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <map>

#include "plan/costs/choices.h"

namespace sgemm {

// It lives as long as the process.
using Reason = const char*;

constexpr Reason kTaken = nullptr;
constexpr Reason kUnusual = "the arguments are invalid, or have named dimensions";
constexpr Reason kTf32 = "TF32 is allowed";
constexpr Reason kNoCode = "this build has no code for the GPU";
constexpr Reason kNeedsAuto = "only kernel='auto' takes this op";
constexpr Reason kNotFloat32 = "the dtype is not float32";
constexpr Reason kOtherDtype = "the dtype is not float32 or complex64";
constexpr Reason kOtherGpu = "the kernels need a newer GPU, or a build for one";
constexpr Reason kSlowTensorCores = "the GPU has no tensor cores that beat float32 FMA";
constexpr Reason kEmptyOrHuge = "a size is 0, or about 2^31 or more";
constexpr Reason kSmall = "torch is faster at these sizes";
constexpr Reason kNoWorkspace = "there is no memory for the workspace";

// NVIDIA_TF32_OVERRIDE=0, under which cuBLAS and cuDNN use none, whatever torch's flags say.
bool tf32_is_overridden();

// In cuBLAS.
bool user_allows_tf32();

// kTaken, or kTf32 and kNoCode. Each silences enable() for a whole program, so it warns once.
Reason judge_tf32();
Reason judge_code(c10::Device device);

// kTaken if the GPU has code, and meets these needs.
Reason judge_gpu(const Device& facts, const Needs& needs = {});

// For a call that lost its contest. `reason` is the op's own, which holds where that was measured.
Reason why_lost(Op op, const Device& facts, Reason reason = kSmall);

// Of real products. It asks for the estimate only on a GPU that does not take them all.
Reason judge_product(const Device& facts, c10::function_ref<bool()> is_clear_win);

// For each op of the tooling, kTaken if our kernels run it there.
std::map<std::string, Reason> obstacles(const Device& facts, bool under_enable);

}  // namespace sgemm
