// A checkpoint must recompute attention as it first computed it: our op saves other tensors than
// torch's, and drops other weights. Its backward pass may come after the end of the enable() block.
#pragma once

#include <c10/core/Device.h>

namespace sgemm {

// At the first enable(), before which no call of attention comes our way.
void begin_following_checkpoints();

// Whether to treat a call as if enable() were on. That is `is_on`, unless a checkpoint is
// recomputing. A reentrant one with dropout then gets what that very call found at first. Any other
// gets the opposite of `is_on` if the checkpoints since the previous backward pass all found that.
bool follow_checkpoints(bool is_on, bool has_dropout, c10::Device device);

}  // namespace sgemm
