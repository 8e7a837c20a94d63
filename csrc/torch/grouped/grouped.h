// What grouped_mm accepts, and how it becomes a GroupedProblem.
#pragma once

#include "torch/common/reasons.h"
#include "torch/products/product.h"

namespace sgemm {

// torch's four forms. The offsets cut the axis that only the 2-D operands have:
//   (M, K) x (G, K, N) -> (M, N)       M
//   (G, M, K) x (K, N) -> (M, N)       N
//   (M, K) x (K, N) -> (G, M, N)       K
//   (G, M, K) x (G, K, N) -> (G, M, N) none; `offs` is undefined
struct GroupedProduct {
  Tensor a, b, offs;

  // Raises on bad input. The others need a product that has passed.
  void check() const;

  // Uninitialised, with torch's strides.
  Tensor new_result() const;

  // kTaken, or why the grouped kernels cannot compute it.
  Reason coverage() const;
  // The same, or why enable() leaves them to torch though they could.
  Reason judge() const;

  Tensor run() const;
};

}  // namespace sgemm
