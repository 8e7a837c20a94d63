// A filter of one tap can make each of a convolution's sums a plain product.
#pragma once

#include "torch/convolution/convolution.h"

namespace sgemm::pointwise {

// The input and the output as `count` matrices for each group, with a row for each pixel.
struct Matrices {
  int64_t count, rows, input_row_stride, output_row_stride;
};

// None unless the sum is one batch of products of the tensors as they lie, and that pays.
std::optional<Matrices> as_product(const conv::Problem& p, const Device& facts);

// That product, for estimates.
Problem sizes_of(const conv::Problem& p, const Matrices& matrices);

// False if the GPU has no room for it.
bool multiply(const Convolution& c, const Matrices& m, const Tensor& result);

}  // namespace sgemm::pointwise
