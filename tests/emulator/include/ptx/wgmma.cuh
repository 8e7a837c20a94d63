// wgmma on float16. Each warp computes its 16 rows at once, so a missing wait does not show.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "tensor_core.h"

namespace emulator {

struct Descriptor {
  const char* start;
  int along_k, across;  // bytes between core matrices

  EMULATOR_UNSANITIZED __half at(int row, int k, bool transposed) const {
    const char* core_matrix = start + k / 8 * along_k + row / 8 * across;
    return reinterpret_cast<const __half*>(
        core_matrix)[transposed ? k % 8 * 8 + row % 8 : row % 8 * 8 + k % 8];
  }
};

struct WgmmaOperands {
  float (*d)[4];
  int groups;
  const uint32_t* a_in_registers;  // b is then transposed
  Descriptor a, b;
  bool accumulate;
};

EMULATOR_UNSANITIZED inline Factor as_factor(__half x) {
  static const auto* table = [] {
    auto* factors = new Factor[1 << 16];
    for (int bits = 0; bits < 1 << 16; ++bits)
      factors[bits] = {__half2float({uint16_t(bits)}), -14};
    return factors;
  }();
  return table[x.bits];
}

EMULATOR_UNSANITIZED inline void resolve_wgmma(void* const* records) {
  const auto of_lane = [&](int lane) -> WgmmaOperands& {
    if (!records[lane]) fault("wgmma needs every lane of the warp");
    return *static_cast<WgmmaOperands*>(records[lane]);
  };
  const WgmmaOperands& first = of_lane(0);
  Factor a[16][16], b[128][16];
  for (int k = 0; k < 16; ++k) {
    for (int row = 0; row < 16; ++row) {
      const uint32_t* pairs = of_lane(row % 8 * 4 + k % 8 / 2).a_in_registers;
      a[row][k] = as_factor(pairs ? __half{uint16_t(pairs[k / 8 * 2 + row / 8] >> k % 2 * 16)}
                                  : first.a.at(thread_number() % 128 / 32 * 16 + row, k, false));
    }
    for (int col = 0; col < 8 * first.groups; ++col) {
      b[col][k] = as_factor(first.b.at(col, k, first.a_in_registers));
    }
  }
  for (int lane = 0; lane < warpSize; ++lane) {
    float (*d)[4] = of_lane(lane).d;
    for (int i = 0; i < 4 * first.groups; ++i) {
      float& sum = d[i / 4][i % 4];
      sum = add_products<16>(first.accumulate ? sum : 0, a[lane / 4 + i % 4 / 2 * 8],
                             b[i / 4 * 8 + lane % 4 * 2 + i % 2]);
    }
  }
}

}  // namespace emulator

namespace sgemm {

template <int kEightRowsBytes>
class CoreMatrices {
 public:
  explicit CoreMatrices(const void* first_row) : start_(static_cast<const char*>(first_row)) {}
  CoreMatrices after(unsigned bytes) const { return CoreMatrices(start_ + bytes); }
  emulator::Descriptor pair(int index, int gap = 1) const {
    return {start_ + 128 * index, 128 * gap, kEightRowsBytes};
  }

 private:
  const char* start_;
};

inline void wgmma_fence() {}
inline void wgmma_commit() {}
inline void fence_shared_for_wgmma() {}

template <int kPending>
void wgmma_wait() {}

template <int kGroups>
void pin_registers(float (&)[kGroups][4]) {}

template <int kGroups>
void forget_registers(float (&values)[kGroups][4]) {
  std::memset(values, emulator::kPoison, sizeof values);
}

template <int kGroups>
void wgmma_fp16(float (&d)[kGroups][4], emulator::Descriptor a, emulator::Descriptor b,
                bool accumulate) {
  emulator::WgmmaOperands mine{d, kGroups, nullptr, a, b, accumulate};
  emulator::meet_warp(~0u, &mine, emulator::resolve_wgmma);
}

template <int kGroups>
void wgmma_fp16_transposed(float (&d)[kGroups][4], const uint32_t (&a)[4], emulator::Descriptor b,
                           bool accumulate) {
  emulator::WgmmaOperands mine{d, kGroups, a, {}, b, accumulate};
  emulator::meet_warp(~0u, &mine, emulator::resolve_wgmma);
}

}  // namespace sgemm
