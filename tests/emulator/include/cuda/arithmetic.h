#pragma once

#include <math.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

template <class T, class U>
constexpr std::common_type_t<T, U> min(T a, U b) {
  return b < a || a != a ? b : a;
}

template <class T, class U>
constexpr std::common_type_t<T, U> max(T a, U b) {
  return b > a || a != a ? b : a;
}

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

inline float __fmul_rn(float a, float b) {
  const volatile float product = a * b;  // never fused with a later sum
  return product;
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }

inline float __saturatef(float x) { return x > 0 ? fminf(x, 1) : 0; }
#define __expf expf  // glibc declares that name itself
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
