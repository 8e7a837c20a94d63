#include "gemm/fma/small.h"

#include "gemm/fma/staged_product.cuh"

namespace sgemm {

void launch_small(const Problem& p, const Context& context) {
  launch_staged<kSmallShapes>(p, context);
}

}  // namespace sgemm
