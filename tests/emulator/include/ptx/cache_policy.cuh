#pragma once

#include "ptx/async_copy.cuh"

namespace sgemm {

inline void prefetch(const float* from) { [[maybe_unused]] volatile float checked = *from; }

struct CachePolicy {
  explicit CachePolicy(bool) {}

  template <int kFloats>
  void read(float (&to)[kFloats], const float* from) const {
    if constexpr (kFloats == 4) {
      const float4 run = *reinterpret_cast<const float4*>(from);  // so that alignment is checked
      to[0] = run.x, to[1] = run.y, to[2] = run.z, to[3] = run.w;
    } else {
      to[0] = *from;
    }
  }

  template <int kFloats>
  void copy(float* to, const float* from, int valid_floats) const {
    copy_async<kFloats>(to, from, valid_floats);
  }
};

}  // namespace sgemm
