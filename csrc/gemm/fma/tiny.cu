#include "gemm/fma/tiny.h"

#include "gemm/fma/staged_product.cuh"

namespace sgemm {

void launch_tiny(const Problem& p, const Context& context) {
  launch_staged<kTinyShapes>(p, context);
}

}  // namespace sgemm
