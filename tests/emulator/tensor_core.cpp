// Compiled without sanitizers, since most of the emulator's time would go to them here.
#include "tensor_core.h"

#include <cuda_fp16.h>

#include <algorithm>
#include <array>

namespace emulator {
namespace {

constexpr int kSmallestOfFloat = -126, kSmallestOfHalf = -14;

float toward_zero(double x) {
  const float nearest = static_cast<float>(x);
  const bool too_far = (std::fabs(nearest) > std::fabs(x)) & (std::fabs(x) < 0x1p128);
  return __uint_as_float(__float_as_uint(nearest) - too_far);
}

double power_of_two(int exponent) {
  return __builtin_bit_cast(double, static_cast<uint64_t>(1023 + exponent) << 52);
}

// Each term is cut to whole units, which then add exactly. Inf and NaN pass through.
template <int kTerms, int kFractionBits, int kSums, class Columns>
[[gnu::noinline]] void add_to(float (&sums)[kSums], const Factor* a, const Columns* b) {
  Factors<kSums> top;
  for (int i = 0; i < kSums; ++i) top.set(i, sums[i], kSmallestOfFloat);
  for (int k = 0; k < kTerms; ++k) {
#pragma omp simd
    for (int i = 0; i < kSums; ++i) {
      top.exponent[i] = max(top.exponent[i], *a[k].exponent + b[k].exponent[i]);
    }
  }
  double per_unit[kSums], units[kSums];
  for (int i = 0; i < kSums; ++i) {
    per_unit[i] = power_of_two(kFractionBits - top.exponent[i]);
    units[i] = std::trunc(top.value[i] * per_unit[i]) + 0.0;  // no sum is a negative zero
  }
  for (int k = 0; k < kTerms; ++k) {
#pragma omp simd
    for (int i = 0; i < kSums; ++i) {
      units[i] += std::trunc(*a[k].value * b[k].value[i] * per_unit[i]);
    }
  }
  for (int i = 0; i < kSums; ++i) {
    sums[i] = toward_zero(units[i] * power_of_two(top.exponent[i] - kFractionBits));
  }
}

// A 16 x 8 block of the result, of which `entries(lane)` gives a lane's four.
template <int kTerms, class Entries>
void add_to_block(Entries entries, const Factor (&a)[16][kTerms], const Factors<8> (&b)[kTerms]) {
  float sums[16][8];
  const auto pair = [&](int lane, int i) { return &sums[lane / 4 + i * 4][lane % 4 * 2]; };
  for (int lane = 0; lane < warpSize; ++lane) {
    for (int i : {0, 2}) std::memcpy(pair(lane, i), entries(lane) + i, 2 * sizeof(float));
  }
  for (int row = 0; row < 16; ++row) {
    if (adds_as_ampere) {
      for (int k : {0, kTerms / 2}) add_to<kTerms / 2, 24>(sums[row], a[row] + k, b + k);
    } else if (has_half_instructions) {
      for (int k : {0, kTerms / 2}) add_to<kTerms / 2, 25>(sums[row], a[row] + k, b + k);
    } else {
      add_to<kTerms, 25>(sums[row], a[row], b);
    }
  }
  for (int lane = 0; lane < warpSize; ++lane) {
    for (int i : {0, 2}) std::memcpy(entries(lane) + i, pair(lane, i), 2 * sizeof(float));
  }
}

float as_tf32(float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000u); }

const auto kHalves = [] {
  std::array<float, 1 << 16> values;
  for (int bits = 0; bits < 1 << 16; ++bits) values[bits] = __half2float({uint16_t(bits)});
  return values;
}();

uint16_t half_at(const Descriptor& from, unsigned row, unsigned k, bool transposed) {
  const char* core_matrix = from.start + int(k / 8) * from.along_k + int(row / 8) * from.across;
  return reinterpret_cast<const uint16_t*>(
      core_matrix)[transposed ? k % 8 * 8 + row % 8 : row % 8 * 8 + k % 8];
}

// Of some halves. Most tiles of a small test are padding, whose products need not be formed.
struct Largest {
  uint16_t bits = 0;

  void add(uint16_t x) { bits = std::max<uint16_t>(bits, x & 0x7fff); }
  bool adds_nothing_with(Largest other) const {
    return std::min(bits, other.bits) == 0 && std::max(bits, other.bits) < 0x7c00;
  }
};

Largest largest_of_eight_rows(const Descriptor& from, int eight) {
  Largest largest;
  for (int k : {0, 1}) {
    const auto* halves =
        reinterpret_cast<const uint16_t*>(from.start + k * from.along_k + eight * from.across);
    for (int i = 0; i < 64; ++i) largest.add(halves[i]);
  }
  return largest;
}

}  // namespace

void resolve_mma(void* const* records) {
  const auto of_lane = [&](int lane) { return static_cast<MmaFragments<float>*>(records[lane]); };
  Factor a[16][8];
  Factors<8> b[8];
  for (int lane = 0; lane < warpSize; ++lane) {
    const auto* mine = of_lane(lane);
    if (!mine) fault("mma.sync needs every lane of the warp");
    for (int i = 0; i < 4; ++i) {
      a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4].set(0, as_tf32(mine->a[i]), kSmallestOfFloat);
    }
    for (int i = 0; i < 2; ++i) {
      b[lane % 4 + i * 4].set(lane / 4, as_tf32(mine->b[i]), kSmallestOfFloat);
    }
  }
  add_to_block([&](int lane) { return of_lane(lane)->d; }, a, b);
}

void resolve_float64_mma(void* const* records) {
  const auto of_lane = [&](int lane) { return static_cast<MmaFragments<double>*>(records[lane]); };
  double a[16][8], b[8][8];
  for (int lane = 0; lane < warpSize; ++lane) {
    const auto* mine = of_lane(lane);
    if (!mine) fault("mma.sync needs every lane of the warp");
    for (int i = 0; i < 4; ++i) a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = mine->a[i];
    for (int i = 0; i < 2; ++i) b[lane % 4 + i * 4][lane / 4] = mine->b[i];
  }
  for (int i = 0; i < 4 * warpSize; ++i) {
    const int lane = i / 4, row = lane / 4 + i % 4 / 2 * 8, col = lane % 4 * 2 + i % 2;
    double& sum = of_lane(lane)->d[i % 4];
    for (int k = 0; k < 8; ++k) sum += a[row][k] * b[k][col];
  }
}

void resolve_fp16_mma(void* const* records) {
  using Fragments = MmaFragments<float, uint32_t>;
  const auto of_lane = [&](int lane) { return static_cast<Fragments*>(records[lane]); };
  Largest of_a, of_b;
  for (int lane = 0; lane < warpSize; ++lane) {
    const Fragments* mine = of_lane(lane);
    if (!mine) fault("mma.sync needs every lane of the warp");
    for (int i = 0; i < 8; ++i) of_a.add(mine->a[i / 2] >> i % 2 * 16);
    for (int i = 0; i < 4; ++i) of_b.add(mine->b[i / 2] >> i % 2 * 16);
  }
  if (of_a.adds_nothing_with(of_b)) return;
  Factor a[16][16];
  Factors<8> b[16];
  for (int lane = 0; lane < warpSize; ++lane) {
    const auto half = [](const uint32_t* x, int i) {
      return kHalves[uint16_t(x[i / 2] >> i % 2 * 16)];
    };
    for (int i = 0; i < 8; ++i) {
      a[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2].set(
          0, half(of_lane(lane)->a, i), kSmallestOfHalf);
    }
    for (int i = 0; i < 4; ++i) {
      b[i / 2 * 8 + lane % 4 * 2 + i % 2].set(lane / 4, half(of_lane(lane)->b, i), kSmallestOfHalf);
    }
  }
  add_to_block([&](int lane) { return of_lane(lane)->d; }, a, b);
}

void resolve_core_matrices(void* const* records) {
  const auto of_lane = [&](int lane) { return static_cast<CoreMatrixRow*>(records[lane]); };
  uint16_t matrices[4][8][8];
  for (int lane = 0; lane < warpSize; ++lane) {
    if (!of_lane(lane)) fault("ldmatrix needs every lane of the warp");
    std::memcpy(matrices[lane / 8][lane % 8], &of_lane(lane)->halves, 16);
  }
  for (int lane = 0; lane < warpSize; ++lane) {
    const int g = lane / 4, t = lane % 4 * 2;
    for (int i = 0; i < 4; ++i) {
      const auto& x = matrices[i];
      of_lane(lane)->to[i] = of_lane(lane)->is_transposed ? x[t][g] | unsigned{x[t + 1][g]} << 16
                                                          : x[g][t] | unsigned{x[g][t + 1]} << 16;
    }
  }
}

void resolve_wgmma(void* const* records) {
  const auto of_lane = [&](int lane) { return static_cast<WgmmaOperands*>(records[lane]); };
  for (int lane = 0; lane < warpSize; ++lane) {
    const WgmmaOperands* mine = of_lane(lane);
    if (!mine) fault("wgmma needs every lane of the warp");
    if (!mine->accumulate) std::memset(mine->d, 0, mine->groups * sizeof *mine->d);
  }
  const WgmmaOperands& first = *of_lane(0);
  const int first_row = thread_number() % 128 / 32 * 16;
  Factor a[16][16];
  Largest of_a;
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      const uint32_t* pairs = of_lane(row % 8 * 4 + k % 8 / 2)->a_in_registers;
      const uint16_t bits = pairs ? pairs[k / 8 * 2 + row / 8] >> k % 2 * 16
                                  : half_at(first.a, first_row + row, k, false);
      a[row][k].set(0, kHalves[bits], kSmallestOfHalf);
      of_a.add(bits);
    }
  }
  for (int group = 0; group < first.groups; ++group) {
    if (of_a.adds_nothing_with(largest_of_eight_rows(first.b, group))) continue;
    Factors<8> b[16];
    for (int k = 0; k < 16; ++k) {
      for (int col = 0; col < 8; ++col) {
        const uint16_t bits = half_at(first.b, 8 * group + col, k, first.b_is_transposed);
        b[k].set(col, kHalves[bits], kSmallestOfHalf);
      }
    }
    add_to_block([&](int lane) { return of_lane(lane)->d[group]; }, a, b);
  }
}

}  // namespace emulator
