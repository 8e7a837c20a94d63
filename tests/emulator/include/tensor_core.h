// How one instruction of Hopper's tensor cores adds, by the model in docs/accuracy.md.
#pragma once

#include <cuda_runtime.h>

#define EMULATOR_UNSANITIZED __attribute__((no_sanitize("address", "alignment")))

namespace emulator {

struct Factor {
  float value;
  int exponent;  // a subnormal has its format's smallest, and a zero has none

  Factor() = default;
  EMULATOR_UNSANITIZED Factor(float x, int smallest_exponent)
      : value(x),
        exponent(x == 0 ? -400
                        : max(int(__float_as_uint(x) >> 23 & 255) - 127, smallest_exponent)) {}
};

inline float toward_zero(double x) {
  const float nearest = static_cast<float>(x);
  const bool too_far = std::fabs(nearest) > std::fabs(x) && std::fabs(x) < 0x1p128;
  return __uint_as_float(__float_as_uint(nearest) - too_far);
}

template <int kTerms>
EMULATOR_UNSANITIZED float add_products(float sum, const Factor* a, const Factor* b) {
  int top = Factor(sum, -126).exponent;
  double terms[kTerms], exact = sum;
  for (int k = 0; k < kTerms; ++k) {
    exact += terms[k] = double{a[k].value} * b[k].value;
    top = std::max(top, a[k].exponent + b[k].exponent);
  }
  if (!std::isfinite(exact)) return exact;
  const double per_unit = __builtin_bit_cast(double, int64_t{1023 + 25 - top} << 52);
  int64_t units = sum * per_unit;
  for (const double term : terms) units += static_cast<int64_t>(term * per_unit);
  return toward_zero(units / per_unit);
}

}  // namespace emulator
