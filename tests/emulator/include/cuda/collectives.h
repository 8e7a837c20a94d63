// Barriers, shuffles, votes and reductions.
#pragma once

#include "cuda/arithmetic.h"
#include "memory.h"
#include "scheduler.h"

inline void __syncthreads() { emulator::meet_block(false); }
inline int __syncthreads_count(int vote) { return emulator::meet_block(vote).yes; }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }

inline void __nanosleep(unsigned) {}

inline void __syncwarp(unsigned mask = ~0u) {
  emulator::meet_warp(mask, nullptr, [](void* const*) {});
}

namespace emulator {

// A lane that takes no part gives poison.
template <class T>
T shuffle(unsigned mask, T value, int source) {
  static_assert(sizeof(T) <= 8);
  struct Record {
    T sent, received;
    int source;
  } mine{value, value, source};
  meet_warp(mask, &mine, [](void* const* records) {
    for (int lane = 0; lane < warpSize; ++lane) {
      auto* to = static_cast<Record*>(records[lane]);
      if (!to) continue;
      if (const auto* from = static_cast<Record*>(records[to->source])) {
        to->received = from->sent;
      } else {
        std::memset(&to->received, kPoison, sizeof(T));
      }
    }
  });
  return mine.received;
}

inline unsigned union_of(unsigned a, unsigned b) { return a | b; }

template <class T, T (*kCombine)(T, T)>
T reduce(unsigned mask, T value) {
  meet_warp(mask, &value, [](void* const* records) {
    T* total = nullptr;
    for (int lane = 0; lane < warpSize; ++lane) {
      T* next = static_cast<T*>(records[lane]);
      if (next && total) *next = kCombine(*total, *next);
      if (next) total = next;
    }
    for (int lane = 0; lane < warpSize; ++lane) {
      if (records[lane]) *static_cast<T*>(records[lane]) = *total;
    }
  });
  return value;
}

}  // namespace emulator

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  return emulator::shuffle(mask, value,
                           (emulator::lane_number() & -width) | (source & (width - 1)));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize) {
  const int lane = emulator::lane_number(), source = lane ^ (bits % warpSize);
  return emulator::shuffle(mask, value, source / width > lane / width ? lane : source);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = warpSize) {
  const int lane = emulator::lane_number();
  return emulator::shuffle(mask, value, lane % width >= distance ? lane - distance : lane);
}

template <class T>
T __reduce_max_sync(unsigned mask, T value) {
  return emulator::reduce<T, max<T, T>>(mask, value);
}

template <class T>
T __reduce_min_sync(unsigned mask, T value) {
  return emulator::reduce<T, min<T, T>>(mask, value);
}

inline unsigned __reduce_or_sync(unsigned mask, unsigned value) {
  return emulator::reduce<unsigned, emulator::union_of>(mask, value);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return __reduce_or_sync(mask, vote ? 1u << emulator::lane_number() : 0);
}

inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
