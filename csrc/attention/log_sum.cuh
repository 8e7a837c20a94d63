// The one number that forward keeps of a query's softmax: its log-sum-exp, as torch's fused kernel
// keeps it, so that either backward pass can follow either forward one.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

#include "attention/attention.h"

namespace sgemm::attention {

// `sum` is that of exp(logit - peak). torch counts a query as wholly masked if its logits overflow
// in base 2, as finfo.min does. Its backward pass gives such a query no gradient if it finds 0.
__device__ __forceinline__ float log_sum_of(float peak, float sum) {
  return sum == 0 || peak * 1.442695f == -INFINITY ? 0 : peak + logf(sum);
}

// Whether exp(logit - log_sum) might be far from the weights, or out of range.
__device__ __forceinline__ bool is_coarse(float log_sum) {
  return log_sum == 0 || (fabsf(log_sum) >= 0x1p22f && log_sum < INFINITY);
}

// For any query: those in the padding get Inf.
__device__ __forceinline__ void keep_log_sum(const Problem& p, Output of_head, int query,
                                             int queries, float peak, float sum) {
  if (query < p.kept_log_sums)
    of_head(query, 0) = query < queries ? log_sum_of(peak, sum) : INFINITY;
}

}  // namespace sgemm::attention
