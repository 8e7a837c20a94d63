// Small products, where latency is all: tiles small enough to occupy every SM, threads that share
// K, and enough stages to have all loads in flight at once.
#pragma once

#include "gemm/fma/staged_shape.h"

namespace sgemm {

inline constexpr StagedShape kSmallShapes[] = {
    {{8, 8, 64}, 64, 5, 12, false},
    {{16, 32, 64}, 256, 5, 3, false},
};

inline std::vector<Variant> small_variants() { return staged_variants(kSmallShapes); }

}  // namespace sgemm
