// Products with a short K, whose time goes into writing the result: a block takes a long strip.
#pragma once

#include "gemm/fma/staged_shape.h"

namespace sgemm {

inline constexpr StagedShape kThinShapes[] = {
    {{512, 4, 4}, 128, 2, 7}, {{256, 8, 8}, 128, 2, 7},  {{16, 128, 16}, 128, 3, 7},
    {{64, 32, 8}, 128, 3, 7}, {{32, 128, 8}, 128, 3, 5},
};

inline std::vector<Variant> thin_variants() { return staged_variants(kThinShapes); }

}  // namespace sgemm
