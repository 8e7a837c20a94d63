// A checkpoint must recompute attention as it first computed it: our op saves other tensors than
// torch's, and drops other weights. Its backward pass may come after the end of the enable() block.
#pragma once

namespace sgemm {

// Whether to treat a call as if enable() were on. That is `is_on`, unless a checkpoint is
// recomputing, and the checkpoints since the previous backward pass all found the opposite.
bool follow_checkpoints(bool is_on, bool has_dropout);

}  // namespace sgemm
