// The temporary memory of a call: the kernels' workspace, and copies of operands. Together they
// stay under kWorkspaceCap, and a call does without them when the GPU is full.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

namespace sgemm {

// What the copies that this thread holds leave of the cap.
size_t scratch_left();

// The other half stays for the workspace of the product that reads the copies.
inline size_t room_for_copies() { return scratch_left() / 2; }

// Counts copies against the cap while it lives.
class HeldCopies {
 public:
  explicit HeldCopies(size_t bytes);
  HeldCopies(const HeldCopies&) = delete;
  ~HeldCopies();

 private:
  size_t bytes_;
};

// False if the program has needed that room at its peak, or if an allocation has failed with as
// much memory to spare. A failure is slow: torch first waits for the GPU and empties its cache.
bool may_have_room(size_t bytes, c10::Device device);

// Calls `allocate`, which takes about `bytes`, and says whether there was room. Doing without
// changes the last bits, so where torch is to be deterministic its error is passed up.
bool try_allocating(size_t bytes, c10::Device device, c10::function_ref<void()> allocate);

}  // namespace sgemm
