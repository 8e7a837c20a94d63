#include "torch/convolution/pointwise.h"

#include <ATen/ops/sum.h>

#include "plan/costs/choices.h"
#include "torch/common/workspace.h"
#include "torch/products/product.h"

namespace sgemm::pointwise {
namespace {

using torch_private::quick_view;

Tensor transposed(const Tensor& x) {
  return quick_view(x, {x.size(0), x.size(2), x.size(1)}, {x.stride(0), x.stride(2), x.stride(1)});
}

bool pairs_pixels(const conv::Axis& x) {
  return x.taps == 1 && x.padding == 0 && x.inputs == x.outputs && (x.stride == 1 || x.inputs == 1);
}

// None unless the pixels of an image, or of the whole batch, are evenly spaced in both tensors.
std::optional<Matrices> as_matrices(const conv::Problem& p, bool joins_batch) {
  Matrices m{joins_batch ? 1 : p.batch, 1, 1, 1};
  const auto join = [&](int64_t size, int64_t input_stride, int64_t output_stride) {
    if (size == 1) return true;
    if (m.rows == 1) m.input_row_stride = input_stride, m.output_row_stride = output_stride;
    const int64_t inner = std::exchange(m.rows, m.rows * size);
    return input_stride == inner * m.input_row_stride &&
           output_stride == inner * m.output_row_stride;
  };
  for (int axis = conv::kAxes - 1; axis >= 0; --axis) {
    if (!join(p.axes[axis].inputs, p.input.strides[axis], p.output.strides[axis])) return {};
  }
  if (joins_batch && !join(p.batch, p.input.outer_stride, p.output.outer_stride)) return {};
  return m;
}

}  // namespace

std::optional<Matrices> as_product(const conv::Problem& p, const Device& facts) {
  if (!std::all_of(std::begin(p.axes), std::end(p.axes), pairs_pixels)) return {};
  if (const auto whole_batch = as_matrices(p, /*joins_batch=*/true)) return whole_batch;
  const auto by_image = as_matrices(p, /*joins_batch=*/false);
  if (!by_image || p.groups > 1) return {};

  // Small images go to the convolution kernels, whose tiles span images.
  const int64_t weights = p.in_channels * p.out_channels;
  const int64_t image = by_image->rows * (p.in_channels + p.out_channels);
  const bool is_of_weight = p.result == Result::kWeight;
  const bool is_large = product_for_each_image_pays(image, weights, is_of_weight);
  const bool pays =
      is_of_weight ? is_large && p.batch * weights * sizeof(float) <= room_for_copies()
                   : is_large || !backend().decide(Decision::kSpanImages, beats_cudnn(p, facts));
  return pays ? by_image : std::nullopt;
}

Problem sizes_of(const conv::Problem& p, const Matrices& m) {
  int64_t rows = m.rows, cols = p.out_channels, depth = p.in_channels;
  if (p.result == Result::kInput) std::swap(cols, depth);
  if (p.result == Result::kWeight) std::swap(rows, depth);
  return dense_problem(m.count * p.groups, rows, cols, depth);
}

bool multiply(const Convolution& c, const Matrices& m, const Tensor& result) {
  const int64_t groups = c.geometry.groups;
  const auto tensor = [&](Result which) { return which == c.result() ? result : c[which]; };
  const auto by_pixel = [&](const Tensor& x, int64_t row_stride) {
    const int64_t channels = x.size(1) / groups;
    return quick_view(
        x, {m.count * groups, m.rows, channels},
        {m.count > 1 ? x.stride(0) : channels * x.stride(1), row_stride, x.stride(1)});
  };
  const Tensor input = by_pixel(tensor(Result::kInput), m.input_row_stride);
  const Tensor output = by_pixel(tensor(Result::kOutput), m.output_row_stride);
  const Tensor filters = tensor(Result::kWeight);
  Tensor weight =
      quick_view(filters, {groups, output.size(2), input.size(2)},
                 {output.size(2) * filters.stride(0), filters.stride(0), filters.stride(1)});
  Tensor bias;
  if (c.bias.defined()) {
    const int64_t channels = c.bias.size(0) / groups, step = c.bias.stride(0);
    bias = quick_view(c.bias, {groups, 1, channels}, {channels * step, 0, step});
  }
  const Choice choice{Policy::kAuto, nullptr};
  if (c.result() == Result::kOutput) {
    multiply_into({input, transposed(weight), bias}, output, choice);
  } else if (c.result() == Result::kInput) {
    multiply_into({output, weight, bias}, input, choice);
  } else if (m.count == 1) {
    multiply_into({transposed(output), input}, weight, choice);
  } else {
    Tensor of_images;
    const HeldCopies held(m.count * weight.nbytes(), result.device(), Need::kIfThereIsRoom, [&] {
      of_images = weight.new_empty({m.count, weight.size(1), weight.size(2)});
    });
    if (!held) return false;
    multiply_into({transposed(output), input}, of_images, choice);
    at::sum_out(weight, of_images, at::IntArrayRef{0}, /*keepdim=*/true);
  }
  return true;
}

}  // namespace sgemm::pointwise
