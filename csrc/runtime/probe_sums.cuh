// Sums whose results tell how the tensor cores add.
#pragma once

#include <cuda_fp16.h>

#include <cstring>

#include "ptx/mma.cuh"
#include "runtime/probe.h"

namespace sgemm {

constexpr uint32_t kTwoHalfOnes = 0x3c003c00;

// start + term(0) + ... + term(15), by one instruction.
template <class Term>
__device__ __forceinline__ float tensor_sum(float start, Term term) {
  uint32_t pairs[2];
  for (int i = 0; i < 2; ++i) {
    const int k = 8 * i + threadIdx.x % 4 * 2;
    const __half2 halves = __floats2half2_rn(term(k), term(k + 1));
    memcpy(&pairs[i], &halves, sizeof halves);
  }
  float d[4] = {start, start, start, start};
  mma_fp16(d, {pairs[0], pairs[0], pairs[1], pairs[1]}, {kTwoHalfOnes, kTwoHalfOnes});
  return d[0];
}

// A whole warp calls it.
__device__ __forceinline__ SumsReading read_sums() {
  constexpr float kTop = 0x1p13f, kUlp = kTop * 0x1p-23f, kLost = kTop * 0x1p-27f;
  // The top cancels, and shows what was left of a small term in its step.
  const auto beside_top = [](float small, int place) {
    return tensor_sum(kTop, [=](int k) { return k == 0 ? -0x1p13f : k == place ? small : 0; });
  };
  const auto add_one = [](float start, float x) {
    return tensor_sum(start, [=](int k) { return k == 0 ? x : 0; });
  };
  SumsReading reading{0, 1, true};
#pragma unroll 1
  for (float small = kTop / 2; small >= kLost; small /= 2) {
    reading.fraction_bits += beside_top(small, 1) == small;
  }
#pragma unroll 1
  for (int place = 1; place < 16; ++place) reading.step += beside_top(kLost, place) == 0;
#pragma unroll 1
  for (float sign = -1; sign <= 1; sign += 2) {
    const float odd = sign * (kTop + kUlp);  // to nearest, a tie would round away from it
    reading.truncates &= add_one(odd, sign * kUlp / 2) == odd;
    reading.truncates &= beside_top(sign * 3 * kLost, 1) == 0;
    reading.truncates &= add_one(0, sign * 0x1p-24f) == sign * 0x1p-24f;
  }
  return reading;
}

}  // namespace sgemm
