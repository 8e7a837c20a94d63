// What became of each call under enable(): the counts behind report(), and its warnings.
#pragma once

#include <c10/util/FunctionRef.h>

#include <string_view>

#include "core/device.h"

namespace sgemm {

// A call is taken, or left to torch for one of these reasons.
enum class Outcome {
  kTaken,
  // Of several ops.
  kUnusual,
  kTf32,
  kNoCode,
  kNeedsAuto,
  kNotFloat32,
  kNoWgmma,
  kEmptyOrHuge,
  kSmall,
  kNoWorkspace,
  // Products' own.
  kDtype,
  kEmulated,
  kSlowComplex,
  kNoRoomForCopies,
  // Attention's own.
  kHeadSize,
  kOtherMask,
  kOtherDropout,
  // Grouped products' own.
  kGroupsNeedAuto,
  kNoTensorCores,
  // Convolutions' own.
  kCudnnTf32,
  kDepthwise,
  kThinOrSmall,
  kCount
};

// The counts of one op.
struct Tally;

// The same one for the same name. It lives as long as the process.
Tally& tally_of(std::string_view op);

void count(Tally& tally, Outcome outcome);

// kTaken, or kNoWorkspace if run() finds no room. Doing without changes the last bits, so where
// torch is to be deterministic its error is passed up.
Outcome run_if_there_is_room(c10::function_ref<void()> run);

// NVIDIA_TF32_OVERRIDE=0, under which cuBLAS and cuDNN use none, whatever torch's flags say.
bool tf32_is_overridden();

// In cuBLAS.
bool user_allows_tf32();

// Whether cuBLAS emulates float32 on this GPU's bfloat16 tensor cores, as the user has asked.
bool cublas_emulates_float32(const Device& device);

// These two reasons silence enable() for a whole program, so each warns once.
void warn_of_tf32();
void warn_of_no_code(const Device& device);

}  // namespace sgemm
