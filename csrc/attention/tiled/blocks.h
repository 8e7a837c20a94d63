// How each pass of tiled attention makes up its blocks. Plain C++, for the cost model too.
#pragma once

#include "attention/workspace.h"

namespace sgemm::attention {

enum class Mainloop { kWgmma, kMmaSync };

inline Mainloop mainloop_of(const Device& device) {
  return device.has(kWgmma | kTma) ? Mainloop::kWgmma : Mainloop::kMmaSync;
}

// What a pass adds up. That of the keys takes V's gradient too, if registers hold both totals.
enum class Yields { kResult, kQueryGradient, kKeyGradient, kValueGradient };

struct Blocks {
  int groups = 0;    // of four warps, each of which owns a tile; 0 if there is no such pass
  int slots = 0;     // for passing tiles
  int resident = 0;  // on an SM, as far as registers go
  // Or else shared memory has no room for the own tiles, and each step reads them through the
  // caches. They are a small part of what a warp reads.
  bool copies_own = true;
};

// All of mma.sync's fit in 99 KiB.
constexpr Blocks blocks_of(Mainloop mainloop, Yields yields, int padded_size) {
  // clang-format off
  constexpr Blocks kTable[2][4][4] = {
      // 32         64         128               256
      {{{1, 4, 4}, {1, 2, 4}, {3, 4, 1},        {1, 2, 1}},
       {{1, 4, 3}, {1, 2, 3}, {2, 3, 1},        {1, 1, 1}},
       {{1, 4, 3}, {1, 4, 2}, {2, 3, 1},        {1, 1, 1}},
       {{},        {},        {},               {1, 2, 1}}},
      {{{1, 2, 4}, {1, 2, 3}, {2, 2, 1, false}, {1, 1, 2, false}},
       {{1, 2, 3}, {1, 2, 2}, {2, 2, 1, false}, {1, 1, 2, false}},
       {{1, 2, 3}, {1, 2, 2}, {2, 2, 1, false}, {1, 1, 2, false}},
       {{},        {},        {},               {1, 1, 2, false}}}};
  // clang-format on
  return kTable[int(mainloop)][int(yields)][padded_size / 64 - padded_size / 256];
}

template <Mainloop kMainloop, Yields kYields, int kPaddedSize>
struct Shape {
  static constexpr Blocks kBlocks = blocks_of(kMainloop, kYields, kPaddedSize);
  static constexpr Owns kOwns = kYields < Yields::kKeyGradient ? Owns::kQueries : Owns::kKeys;
  // In backward: the gradient of Q or K, whichever it owns, and that of V.
  static constexpr bool kSumsOwn = kYields != Yields::kValueGradient;
  static constexpr bool kSumsValues =
      kOwns == Owns::kKeys &&
      (!kSumsOwn || blocks_of(kMainloop, Yields::kValueGradient, kPaddedSize).groups == 0);
  static constexpr int kSize = kPaddedSize, kGroups = kBlocks.groups, kSlots = kBlocks.slots;
  static constexpr int kThreads = 128 * kGroups, kResident = kBlocks.resident;
  static constexpr bool kUsesWgmma = kMainloop == Mainloop::kWgmma, kCopiesOwn = kBlocks.copies_own;

  using OfValues = Shape<kMainloop, Yields::kValueGradient, kSize>;

  // Each GPU's code has one mainloop, and the other's kernels are empty. The emulator has both.
#if !defined(__CUDACC__)
  static constexpr bool kIsCompiled = true;
#elif defined(__CUDA_ARCH_FEAT_SM90_ALL)
  static constexpr bool kIsCompiled = kUsesWgmma;
#elif __CUDA_ARCH__ >= 800
  static constexpr bool kIsCompiled = !kUsesWgmma;
#else
  static constexpr bool kIsCompiled = false;
#endif
};

// Calls work(the pass's Shape).
template <Yields kYields, class Work>
void with_shape(const Problem& p, const Device& device, Work work) {
  with_padded_size(p, [&](auto size) {
    if (mainloop_of(device) == Mainloop::kWgmma)
      return work(Shape<Mainloop::kWgmma, kYields, size>{});
    work(Shape<Mainloop::kMmaSync, kYields, size>{});
  });
}

}  // namespace sgemm::attention
