// float16 as storage, with conversions that round to nearest even.
#pragma once

#include <cuda_runtime.h>

struct __half {
  uint16_t bits;
};

struct alignas(4) __half2 {
  __half x, y;
};

inline __half __float2half_rn(float x) {
  const uint16_t sign = __float_as_uint(x) >> 16 & 0x8000;
  if (isnan(x)) return {0x7fff};
  if (fabsf(x) >= 65520) return {static_cast<uint16_t>(sign | 0x7c00)};
  const int exponent = max(static_cast<int>(__float_as_uint(x) >> 23 & 0xff) - 127, -14);
  const int units = lrintf(ldexpf(fabsf(x), 10 - exponent));  // a carry runs into the exponent
  return {static_cast<uint16_t>(sign | (((exponent + 14) << 10) + units))};
}

inline float __half2float(__half h) {
  const int exponent = h.bits >> 10 & 31, fraction = h.bits & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? ldexpf(fraction, -24)
                                     : ldexpf(fraction + 1024, exponent - 25);
  return h.bits >> 15 ? -size : size;
}

inline __half2 __floats2half2_rn(float x, float y) {
  return {__float2half_rn(x), __float2half_rn(y)};
}
inline float2 __half22float2(__half2 v) { return {__half2float(v.x), __half2float(v.y)}; }
