#include "torch/grouped/grouped.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/segment_reduce.h>

#include <algorithm>
#include <limits>

#include "torch/common/route.h"
#include "torch/products/forms.h"

namespace sgemm {
namespace {

constexpr const char* kGroupedGot = "sgemm.grouped_mm: got ";

template <class T>
View<T> view_of(T* data, const Tensor& x) {
  return {data, x.stride(-2), x.stride(-1), x.dim() == 3 ? x.stride(0) : 0};
}

GroupedProblem problem_of(const Tensor& a, const Tensor& b, const Tensor& ends, Output d) {
  GroupedProblem p{a.dim() == b.dim() ? GroupedAxis::kDepth : GroupedAxis::kRows,
                   ends.size(0),
                   a.size(-2),
                   b.size(-1),
                   a.size(-1),
                   ends.const_data_ptr<int32_t>(),
                   view_of(a.const_data_ptr<float>(), a),
                   view_of(b.const_data_ptr<float>(), b),
                   d};
  if (a.dim() == 3) {  // groups of columns are the transposed product's groups of rows
    std::swap(p.m, p.n);
    p.a = std::exchange(p.b, p.a.transposed()).transposed();
    p.d = p.d.transposed();
  }
  return p;
}

void multiply_groups(const Tensor& a, const Tensor& b, const Tensor& ends, const Tensor& d) {
  const GroupedProblem problem = problem_of(a, b, ends, view_of(d.mutable_data_ptr<float>(), d));
  Stream stream({&a, &b, &ends, &d});
  GroupedPlan plan = plan_groups(problem, stream.context().device, scratch_left());
  if (!stream.reserve(plan.workspace_bytes)) {
    plan = plan_groups(problem, stream.context().device, 0);
    stream.reserve(plan.workspace_bytes, Need::kAnyway);
  }
  stream.launch(GroupedLaunch{problem, plan});
}

// Cuts the groups of K at each multiple of `length` too, and adds up each group's slices in order.
// Returns false if there is no room for them.
bool multiply_in_slices(const Tensor& a, const Tensor& b, const Tensor& given_ends, int64_t length,
                        const Tensor& d) {
  const int64_t k = a.size(1), groups = d.size(0), slices = groups + k / length;
  const size_t bytes = (slices + groups) * d[0].nbytes();
  Tensor partials;
  const HeldCopies held(bytes, d.device(), Need::kIfThereIsRoom,
                        [&] { partials = at::empty({slices, d.size(1), d.size(2)}, d.options()); });
  if (!held) return false;

  const Tensor ends = std::get<0>(given_ends.clamp(0, k).cummax(0));
  const Tensor cuts = at::arange(length, k + 1, length, ends.options()).minimum(ends[-1]);
  multiply_groups(a, b, std::get<0>(at::cat({ends, cuts}).sort()), partials);
  Tensor firsts = at::arange(groups + 1, ends.options());
  firsts.slice(0, 1).add_(ends.floor_divide(length));
  d.copy_(at::segment_reduce(partials, "sum", {}, {}, firsts, 0, /*unsafe=*/true));
  return true;
}

// torch's route: the offsets on the host, and its mm for each group. Its own op would refuse most
// strides, and leave what lies past the last group uninitialised.
void multiply_each_group(const GroupedProduct& p, const Tensor& d) {
  const InsideOurOp inside;
  const Tensor ends = p.offs.cpu().contiguous();
  d.zero_();
  int64_t begin = 0;
  for (int64_t group = 0; group < ends.size(0); ++group) {
    const int64_t end = std::max<int64_t>(begin, ends.const_data_ptr<int32_t>()[group]);
    const auto part = [&](const Tensor& x, int64_t dim) {
      return x.dim() == 3 ? x[group] : x.slice(dim, begin, end);
    };
    const bool cuts_k = d.dim() == 3;
    Tensor out = part(d, p.a.dim() == 3);
    at::mm_out(out, part(p.a, cuts_k), part(p.b, !cuts_k));
    begin = end;
  }
}

}  // namespace

void GroupedProduct::check() const {
  for (const Tensor* x : {&a, &b}) {
    TORCH_CHECK(x->defined() && x->scalar_type() == at::kFloat, kGroupedGot, "a matrix of dtype ",
                x->scalar_type(), ", but takes two of one dtype, such as torch.float32");
    check_operand("grouped_mm", *x);
  }
  check_alike("grouped_mm", a, b);

  const auto require = [&](bool holds, const char* what) {
    TORCH_CHECK(holds, kGroupedGot, "shapes ", a.sym_sizes(), " and ", b.sym_sizes(),
                ", but takes ", what);
  };
  require(std::min(a.dim(), b.dim()) >= 2 && std::max(a.dim(), b.dim()) <= 3, "2-D or 3-D tensors");
  require(expect_equal(a.sym_size(-1), b.sym_size(-2)), "equal inner sizes");
  if (a.dim() == 3 && b.dim() == 3) {
    require(expect_equal(a.sym_size(0), b.sym_size(0)), "equal batch sizes");
    return require(!offs.defined(), "no offs with two 3-D tensors");
  }
  require(offs.defined(), "a 2-D tensor only with offs");
  TORCH_CHECK(offs.scalar_type() == at::kInt, kGroupedGot, "offs of dtype ", offs.scalar_type(),
              ", but takes torch.int32");
  TORCH_CHECK(offs.dim() == 1, kGroupedGot, "offs of shape ", offs.sym_sizes(),
              ", but takes a 1-D tensor");
  for (const Tensor* x : {&a, &b}) {
    TORCH_CHECK(x->dim() == 2 || expect_equal(x->sym_size(0), offs.sym_size(0)), kGroupedGot,
                offs.sym_size(0), " offsets for ", x->sym_size(0),
                " matrices, but takes one for each");
  }
}

Tensor GroupedProduct::new_result() const {
  const c10::SymInt m = a.sym_size(-2), n = b.sym_size(-1);
  const c10::SymInt row = (n + 3) / 4 * 4;  // torch pads rows to 16 bytes
  if (a.dim() != b.dim()) return at::empty_strided_symint({m, n}, {row, 1}, a.options());
  const c10::SymInt groups = (offs.defined() ? offs : a).sym_size(0);
  return at::empty_strided_symint({groups, m, n}, {m * row, row, 1}, a.options());
}

Reason GroupedProduct::coverage() const {
  if (!is_served(a.device())) return kSlowTensorCores;
  const Device& facts = backend().facts(a.device());
  if (const Reason reason = judge_gpu(facts, {kTf32Mma})) return reason;
  if (!runs_groups(facts)) return kSlowTensorCores;
  const int64_t largest = std::max({a.size(-2), a.size(-1), b.size(-1), offs.numel()});
  return largest > std::numeric_limits<int>::max() ? kEmptyOrHuge : kTaken;
}

Reason GroupedProduct::judge() const {
  if (const Reason reason = coverage()) return reason;
  const Device& facts = backend().facts(a.device());
  return judge_product(facts, [&] {
    if (a.numel() == 0 || b.numel() == 0 || offs.numel() == 0) return false;
    const int64_t row = round_up(b.size(-1), 4), matrix = a.dim() == b.dim() ? a.size(-2) * row : 0;
    return is_clear_win(problem_of(a, b, offs, {nullptr, row, 1, matrix}), facts);
  });
}

Tensor GroupedProduct::run() const {
  Tensor d = new_result();
  if (d.numel() == 0) return d;
  if (!offs.defined()) {
    multiply_into({a, b}, d, Choice{Policy::kAuto, nullptr});
  } else if (a.size(-1) == 0 || offs.numel() == 0) {
    d.zero_();
  } else if (coverage() != kTaken) {
    multiply_each_group(*this, d);
  } else {
    const Tensor ends = (offs.device() == a.device() ? offs : offs.to(a.device())).contiguous();
    const int64_t slice = slice_length(problem_of(a, b, ends, {}), backend().facts(a.device()));
    if (slice == 0 || !multiply_in_slices(a, b, ends, slice, d)) multiply_groups(a, b, ends, d);
  }
  return d;
}

}  // namespace sgemm
