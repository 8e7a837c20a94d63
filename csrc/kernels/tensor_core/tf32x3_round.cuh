// A block of tf32x3 works through its tiles in rounds, and most blocks need just one.
//
// A repair needs the shared memory that the loaders are filling, and there is no workspace in which
// failures could wait. So a failure ends the round: the tiles already begun are finished, the
// multipliers repair them, and the next round fills the stages again.
#pragma once

#include <type_traits>

#include "device/tiling.cuh"
#include "kernels/tensor_core/repair.cuh"
#include "kernels/tensor_core/tf32x3.h"

namespace sgemm::tf32x3 {

constexpr int kBand = 8;

// Every thread keeps its own, and all come to the same end.
template <class S>
class Round {
  using Log = FailureLog<S>;

 public:
  __device__ __forceinline__ explicit Round(unsigned first_tile) : tile_(first_tile) {}

  __device__ __forceinline__ unsigned tile() const { return tile_; }
  __device__ __forceinline__ int slot() const { return done_ % Log::kSlots; }
  __device__ __forceinline__ void advance() { tile_ += gridDim.x, ++done_; }

  // It looks at the latest tile that every warp has logged, even from a loader's point of view.
  __device__ __forceinline__ bool goes_on(const Log& log, unsigned tiles) const {
    return tile_ < tiles && !(done_ >= Log::kLag && any_failed(log, slot_of_earlier(Log::kLag)));
  }

  // The multipliers call it once all have ended the round. Each warpgroup takes its own 64 rows.
  __device__ __forceinline__ void repair(Storage<S>& shared, const Problem& whole) const {
    using GroupRepair = Repair < S::kN<64 ? 32 : 64>;
    using Room = typename GroupRepair::Storage;
    static_assert(S::kM / 64 * sizeof(Room) <= sizeof(shared.operands));
    const Log& log = shared.failures;
    const int group = (threadIdx.x - kLoaders) / Warpgroup::kThreads, first_row = 64 * group;
    GroupRepair repair(reinterpret_cast<Room*>(&shared.operands)[group]);
#pragma unroll 1
    for (int age = at_most(done_, Log::kLag); age > 0; --age) {
      const int slot = slot_of_earlier(age);
      if (!any_failed(log, slot)) continue;
      const Problem tile = tile_of<S::kM, S::kN, kBand>(whole, tile_ - age * gridDim.x);
#pragma unroll 1
      for (int first_word = 0; first_word < Log::kWords; first_word += GroupRepair::kWords) {
        repair.run(tile.part(0, first_row, 32 * first_word), [&](int row, int word) {
          row += first_row;
          return log.warp_failed[slot][row / 16] ? log.masks[slot][row][first_word + word] : 0;
        });
      }
    }
  }

 private:
  __device__ __forceinline__ int slot_of_earlier(int age) const {
    return (done_ - age) % Log::kSlots;
  }

  static __device__ __forceinline__ bool any_failed(const Log& log, int slot) {
    using AllWarps = std::conditional_t<Log::kWarps == 8, uint64_t, uint32_t>;
    static_assert(sizeof(AllWarps) == sizeof(log.warp_failed[0]));
    return *reinterpret_cast<const AllWarps*>(log.warp_failed[slot]);
  }

  unsigned tile_, done_ = 0;
};

}  // namespace sgemm::tf32x3
