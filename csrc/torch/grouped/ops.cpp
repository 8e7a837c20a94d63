// How the dispatcher reaches grouped products: as sgemm::_grouped_mm, and under enable() as aten's.
#include <ATen/ops/bmm.h>
#include <torch/library.h>

#include "plan/costs/choices.h"
#include "torch/common/define.h"
#include "torch/common/route.h"
#include "torch/common/torch_private.h"
#include "torch/grouped/grouped.h"

namespace sgemm {
namespace {

using namespace derivatives;
using c10::DispatchKey;

GroupedProduct checked(const Tensor& a, const Tensor& b, const OptionalTensor& offs) {
  GroupedProduct product{a, b, or_undefined(offs)};
  product.check();
  return product;
}

Tensor grouped_kernel(const Tensor& a, const Tensor& b, const OptionalTensor& offs) {
  return checked(a, b, offs).run();
}

Tensor grouped_meta(const Tensor& a, const Tensor& b, const OptionalTensor& offs) {
  return checked(a, b, offs).new_result();
}

const auto& grouped_op() {
  static const auto op = find_op<decltype(grouped_kernel)>("sgemm::_grouped_mm");
  return op;
}

// In every form, a gradient is another of the forms with the same offsets.
struct GroupedRule {
  static constexpr const char* kName = "SgemmGroupedBackward";
  static constexpr size_t kSaved = 3;
  bool a_is_column_major, b_is_column_major;

  Tensors operator()(const Tensors& of_result, const Tensors& saved, Wanted wanted) const {
    const Tensor &grad = of_result[0], &a = saved[0], &b = saved[1];
    const OptionalTensor offs = if_defined(saved[2]);
    // A gradient has its factor's layout, so that accumulating it needs no copy.
    const auto product = [&](const Tensor& x, const Tensor& y, bool column_major) {
      return column_major ? grouped_op().call(y.mT(), x.mT(), offs).mT()
                          : grouped_op().call(x, y, offs);
    };
    return {wanted[0] ? product(grad, b.mT(), a_is_column_major) : Tensor(),
            wanted[1] ? product(a.mT(), grad, b_is_column_major) : Tensor()};
  }

  void collect(CacheKey& args) const {
    args.collect(a_is_column_major);
    args.collect(b_is_column_major);
  }
};

Tensor grouped_autograd(c10::DispatchKeySet keys, const Tensor& a, const Tensor& b,
                        const OptionalTensor& offs) {
  Tensor d = below_autograd(grouped_op(), keys, a, b, offs);
  if (compute_requires_grad(a, b)) {
    const auto node = make_node(GroupedRule{lies_by_columns(a), lies_by_columns(b)}, a, b);
    node->save({node->should_compute_output(1) ? a : Tensor(),
                node->should_compute_output(0) ? b : Tensor(), or_undefined(offs)});
    set_history(d, node);
  }

  Tensor sum;
  if (const Tensor da = tangent(a); da.defined()) sum = grouped_op().call(da, primal(b), offs);
  if (const Tensor db = tangent(b); db.defined()) {
    sum = add_tangents(sum, grouped_op().call(primal(a), db, offs));
  }
  if (sum.defined()) set_tangent(d, sum);
  return d;
}

// torch's own derivative comes back here. A call that is passed on becomes a loop over mm, which
// the products' overrides take, count and warn of. Two batches need no grouped kernel.
Tensor grouped_override(const Route<Tensor>& route, const Tensor& a, const Tensor& b,
                        const OptionalTensor& offs, const OptionalTensor& bias,
                        std::optional<at::ScalarType> out_dtype) {
  const GroupedProduct product{a, b, or_undefined(offs)};
  const auto judge = [&] {
    if (bias || (out_dtype && *out_dtype != a.scalar_type())) return kUnusual;
    if (a.scalar_type() != at::kFloat) return kNotFloat32;
    product.check();
    if (user_allows_tf32()) return kTf32;
    if (product.offs.defined()) return product.judge();
    const Device& facts = backend().facts(a.device());
    return judge_product(facts, [&] {
      return is_clear_win(dense_problem(a.size(0), a.size(1), b.size(2), a.size(2)), facts);
    });
  };
  return route(judge, [&]() -> Tensor {
    if (product.offs.defined()) return product.run();
    Tensor d = product.new_result();
    return at::bmm_out(d, a, b);
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sgemm, library) {
  library.def("_grouped_mm(Tensor a, Tensor b, Tensor? offs) -> Tensor",
              {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  library.impl("_grouped_mm", DispatchKey::CompositeExplicitAutograd, TORCH_FN(grouped_kernel));
  library.impl("_grouped_mm", DispatchKey::Meta, TORCH_FN(grouped_meta));
  library.impl("_grouped_mm", DispatchKey::Autograd, TORCH_FN(grouped_autograd));
}

void override_grouped() {
  static const Line line{"grouped_mm", "only kernel='auto' takes all groups at once"};
  override_op("_grouped_mm", line, grouped_override);
}

}  // namespace sgemm
