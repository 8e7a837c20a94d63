// Turns a product of tensors into Problems, copying no operand.
#include "torch/product.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "core/reshape.h"
#include "torch/gpu.h"
#include "torch/hooks.h"
#include "torch/overlap.h"

namespace sgemm {
namespace {

thread_local const std::function<void(Problem)>* problem_handler = nullptr;

// `dim` counts from the end. A dimension that broadcasts has stride 0.
int64_t stride_of(const Tensor& x, int64_t dim) {
  return !x.defined() || dim < -x.dim() || x.size(dim) == 1 ? 0 : x.stride(dim);
}

template <class T>
View<T> matrix_at(T* data, const Tensor& x) {
  return {data, stride_of(x, -2), stride_of(x, -1), 0};
}

// The first matrix of the batch. A lazy negation becomes the sign of alpha or beta.
Problem first_problem(const Product& p, const Tensor& d) {
  const auto input = [](const Tensor& x) { return matrix_at(x.const_data_ptr<float>(), x); };
  const auto sign = [](const Tensor& x) { return x.is_neg() ? -1.f : 1.f; };
  return {1,
          d.size(-2),
          d.size(-1),
          p.a.size(-1),
          p.alpha.toFloat() * sign(p.a) * sign(p.b),
          p.c.defined() ? p.beta.toFloat() * sign(p.c) : 0,
          input(p.a),
          input(p.b),
          p.c.defined() ? input(p.c) : Input{},
          matrix_at(d.mutable_data_ptr<float>(), d)};
}

// A batch dimension, with its stride in each tensor.
struct Axis {
  int64_t size, a, b, c, d;
};

using Axes = c10::SmallVector<Axis, 4>;

// Neighbours become one axis where every tensor's strides allow it.
Axes batch_axes(const Product& p, const Tensor& d) {
  Axes axes;
  for (int64_t dim = -d.dim(); dim < -2; ++dim) {
    Axis axis{d.size(dim), stride_of(p.a, dim), stride_of(p.b, dim), stride_of(p.c, dim),
              stride_of(d, dim)};
    if (axis.size == 1) continue;
    const auto joins = [&](int64_t Axis::* stride) {
      return axes.back().*stride == axis.size * (axis.*stride);
    };
    if (!axes.empty() && joins(&Axis::a) && joins(&Axis::b) && joins(&Axis::c) && joins(&Axis::d)) {
      axis.size *= axes.pop_back_val().size;
    }
    axes.push_back(axis);
  }
  return axes;
}

Problem with_batch(Problem problem, const Axis& axis) {
  problem.batch = axis.size;
  problem.a.batch_stride = axis.a;
  problem.b.batch_stride = axis.b;
  problem.c.batch_stride = axis.c;
  problem.d.batch_stride = axis.d;
  return problem;
}

// Gives the problem as much of `axes` as its one batch stride can hold, and leaves the rest.
Problem take_batch(Problem problem, Axes& axes) {
  if (axes.size() > 1) {  // as in grouped-query attention, the last axis may fold into M
    const Problem folded = simplified(with_batch(problem, axes.back()));
    if (folded.batch == 1) {
      problem = folded;
      axes.pop_back();
    }
  }
  if (axes.empty()) return problem;
  const auto longest = std::max_element(
      axes.begin(), axes.end(), [](const Axis& x, const Axis& y) { return x.size < y.size; });
  problem = with_batch(problem, *longest);
  axes.erase(longest);
  return problem;
}

// A batch that shares an operand should fill tiles, however few rows each of its matrices has.
// `outer` are the axes that are left to loop over, whose strides must follow their operands.
Problem with_long_rows(Problem p, Axes& outer, Choice choice) {
  if (p.batch == 1) return p;
  const bool may_transpose = choice.policy == Policy::kAuto || choice.policy == Policy::kIeee;
  if (may_transpose && p.n == 1 && p.a.batch_stride == 0) {
    p = p.transposed();
    for (Axis& axis : outer) std::swap(axis.a, axis.b);
  }
  // Under one B, the batch and the rows are alike: if they do not fold, the longer becomes M.
  if (p.b.batch_stride == 0 && p.batch > p.m && p.a.col_stride == 1 && simplified(p).batch > 1) {
    std::swap(p.batch, p.m);
    std::swap(p.a.batch_stride, p.a.row_stride);
    std::swap(p.c.batch_stride, p.c.row_stride);
    std::swap(p.d.batch_stride, p.d.row_stride);
  }
  return p;
}

void run_along(c10::ArrayRef<Axis> axes, Problem problem, Choice choice, c10::Device device) {
  if (axes.empty()) {
    return problem_handler ? (*problem_handler)(problem) : run_on_gpu(problem, choice, device);
  }
  const Axis& axis = axes.front();
  for (int64_t index = 0; index < axis.size; ++index) {
    run_along(axes.slice(1), problem, choice, device);
    problem.a.data += axis.a;
    problem.b.data += axis.b;
    problem.c.data += axis.c;
    problem.d.data += axis.d;
  }
}

void multiply_real(const Product& product, const Tensor& d, Choice choice) {
  Axes axes = batch_axes(product, d);
  const Problem problem = with_long_rows(take_batch(first_problem(product, d), axes), axes, choice);
  run_along(axes, problem, choice, d.device());
}

// The calls that torch's own functions make, so that the bits are theirs.
Tensor multiply_in_aten(const Product& p, at::IntArrayRef sizes) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (!p.c.defined() && equals(p.alpha, 1)) return p.a.matmul(p.b).contiguous();
  const Tensor c = (p.c.defined() ? p.c : at::empty({}, p.a.options())).expand(sizes);
  const Scalar beta = p.c.defined() ? p.beta : 0;
  const auto stacked = [&](const Tensor& x) {
    std::vector<int64_t> full = sizes.vec();
    full.end()[-2] = full.end()[-1] = -1;
    return x.expand(full).flatten(0, -3);
  };
  const Tensor flat = p.b.dim() == 2
                          ? at::addmm(c.flatten(0, -2), p.a.flatten(0, -2), p.b, beta, p.alpha)
                          : at::baddbmm(stacked(c), stacked(p.a), stacked(p.b), beta, p.alpha);
  return flat.contiguous().view(sizes);
}

void run_our_kernels(const Product& product, const Tensor& d, Choice choice) {
  if (d.numel() == 0) return;
  d.is_complex() ? multiply_complex(product, d, choice) : multiply_real(product, d, choice);
}

bool is_same_view(const Tensor& c, const Tensor& d) {
  for (int64_t dim = -d.dim(); dim < 0; ++dim) {
    if (stride_of(c, dim) != stride_of(d, dim)) return false;
  }
  return c.const_data_ptr() == d.const_data_ptr();
}

}  // namespace

void intercept_problems(const std::function<void(Problem)>& handler,
                        const std::function<void()>& work) {
  struct Restore {
    decltype(problem_handler) outer;
    ~Restore() { problem_handler = outer; }
  } restore{std::exchange(problem_handler, &handler)};
  work();
}

bool runs_our_kernels(const Tensor& tensor) {
  return tensor.is_cuda() || (problem_handler && tensor.is_cpu());
}

Tensor multiply(const Product& product, at::IntArrayRef sizes, Choice choice) {
  if (!runs_our_kernels(product.a)) return multiply_in_aten(product, sizes);
  Tensor d = at::empty(sizes, product.a.options());
  run_our_kernels(product, d, choice);
  return d;
}

void multiply_into(const Product& product, const Tensor& d, Choice choice) {
  const Tensor& c = product.c;
  const bool overwrites_addend = c.defined() && !is_same_view(c, d) && overlap(c, d);
  if (!runs_our_kernels(d) || d.is_neg() || d.is_conj() || overwrites_addend) {
    d.copy_(multiply(product, d.sizes(), choice));
  } else {
    run_our_kernels(product, d, choice);
  }
}

}  // namespace sgemm
