// The part of CUDA C++ that the kernels use, for g++.
#pragma once

#include "cuda/arithmetic.h"
#include "cuda/collectives.h"
#include "cuda/vectors.h"

#define __CUDA_ARCH__ 800
#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // blocks run one at a time

inline void __threadfence() {}

template <class T>
T __ldg(const T* from) {
  return *from;
}

// Threads never interleave within an atomic.
#define EMULATOR_ATOMIC(name, result)                                               \
  template <class T>                                                                \
  T name(T* at, std::common_type_t<T> value) {                                      \
    static_assert(std::is_integral_v<T>, "float atomics do not repeat their bits"); \
    const T old = *at;                                                              \
    *at = result;                                                                   \
    return old;                                                                     \
  }

EMULATOR_ATOMIC(atomicAdd, old + value)
EMULATOR_ATOMIC(atomicMax, max(old, value))
EMULATOR_ATOMIC(atomicMin, min(old, value))
EMULATOR_ATOMIC(atomicOr, old | value)
