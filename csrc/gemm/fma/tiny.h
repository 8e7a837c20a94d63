// Batches of tiny products: a block takes as many as give each thread 4x4 results.
#pragma once

#include "gemm/fma/staged_shape.h"

namespace sgemm {

inline constexpr StagedShape kTinyShapes[] = {
    {{4, 4, 4, 128}, 128, 2, 6},
    {{8, 8, 8, 32}, 128, 2, 6},
    {{16, 16, 16, 8}, 128, 2, 6},
    {{32, 32, 32, 2}, 128, 2, 6},
};

inline std::vector<Variant> tiny_variants() { return staged_variants(kTinyShapes); }

}  // namespace sgemm
