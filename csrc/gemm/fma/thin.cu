#include "gemm/fma/thin.h"

#include "gemm/fma/staged_product.cuh"

namespace sgemm {

void launch_thin(const Problem& p, const Context& context) {
  launch_staged<kThinShapes>(p, context);
}

}  // namespace sgemm
