// How one instruction of the tensor cores adds, by the models in docs/accuracy.md.
#pragma once

#include <cuda_runtime.h>

namespace emulator {

// Turing, Ampere and Ada add an instruction's terms in two halves, and keep one bit fewer than
// Hopper.
inline bool adds_as_ampere = false;
// In code for sm_75, each half is an instruction of its own.
inline bool has_half_instructions = false;

// Of as many sums, side by side so that the compiler vectorises them.
template <int kSums>
struct Factors {
  double value[kSums];
  int exponent[kSums];  // a subnormal has its format's smallest, and a zero has none

  void set(int index, float x, int smallest_exponent) {
    const int own = int(__float_as_uint(x) >> 23 & 255) - 127;
    value[index] = x;
    exponent[index] = x == 0 ? -400 : max(own, smallest_exponent);
  }
};

using Factor = Factors<1>;

template <class Sum, class T = Sum>
struct MmaFragments {
  Sum* d;
  const T *a, *b;
};
template <class Sum, class T>
MmaFragments(Sum*, const T*, const T*) -> MmaFragments<Sum, T>;

struct CoreMatrixRow {
  uint32_t* to;
  uint4 halves;
  bool is_transposed;
};

struct Descriptor {
  const char* start;
  int along_k, across;  // bytes between core matrices
};

struct WgmmaOperands {
  float (*d)[4];
  int groups;
  const uint32_t* a_in_registers;
  Descriptor a, b;
  bool accumulate, b_is_transposed;
};

// For meet_warp(), with each lane's MmaFragments, CoreMatrixRow or WgmmaOperands.
void resolve_mma(void* const* records);
void resolve_float64_mma(void* const* records);
void resolve_fp16_mma(void* const* records);
void resolve_core_matrices(void* const* records);
void resolve_wgmma(void* const* records);

}  // namespace emulator
