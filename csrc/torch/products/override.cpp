// enable(): our products in front of aten's.
#include <ATen/ops/empty.h>

#include "torch/common/overlap.h"
#include "torch/common/route.h"
#include "torch/common/scoped.h"
#include "torch/products/complex.h"
#include "torch/products/forms.h"

namespace sgemm {
namespace {

constexpr Reason kEmulated = "fp32_precision is 'bfx9', which is faster on this GPU";
constexpr Reason kSlowVector = "torch is as fast on a vector times the rows of a large matrix";
constexpr Reason kSlowComplex =
    "torch is faster on a complex product that is small or bound by memory";
constexpr Reason kNoRoomForCopies = "there is no memory for copies of the operands";

// A call of any of aten's products.
struct AtenProduct {
  const Tensor &a, &b;
  const Tensor* c = nullptr;
  Scalar alpha = 1, beta = 1;
  std::optional<at::ScalarType> out_dtype = {};
  Activation activation = Activation::kNone;
  bool may_resize = true;  // its output, which addmm_ may not
};

Reason judge_tensors(const AtenProduct& p, const Tensor* out) {
  for (const Tensor* x : {p.c, &p.a, &p.b, out}) {
    if (!x) continue;
    if (!x->defined() || !is_served(x->device()) || torch_private::has_names(*x)) return kUnusual;
    if (x->scalar_type() != at::kFloat && x->scalar_type() != at::kComplexFloat) return kOtherDtype;
  }
  const at::ScalarType dtype = (p.c ? *p.c : p.a).scalar_type();
  if (p.out_dtype.value_or(dtype) != dtype) return kOtherDtype;
  return p.activation != Activation::kNone && p.a.is_complex() ? kUnusual : kTaken;
}

// aten's products have at most one batch dimension.
Problem problem_for_estimates(const Product& p) {
  const auto view = [](const Tensor& x) {
    return Input{x.const_data_ptr<float>(), stride_of(x, -2), stride_of(x, -1), stride_of(x, -3)};
  };
  Problem problem =
      dense_problem(p.a.dim() > 2 ? p.a.size(0) : 1, p.a.size(-2), p.b.size(-1), p.a.size(-1));
  problem.a = view(p.a), problem.b = view(p.b);
  return problem;
}

// Only "auto" asks whether a product is worth taking.
Reason judge_gain(const Call& call, const Device& facts) {
  const Product& p = call.product();
  if (facts.architecture().cublas_emulates && torch_private::cublas_is_asked_to_emulate()) {
    return kEmulated;
  }
  if (!p.a.is_complex()) {
    const Problem problem = problem_for_estimates(p);
    if (is_cublas_faster(problem, facts) && !backend().decide(Decision::kTake, false))
      return kSlowVector;
    return judge_product(facts, [&] { return is_clear_win(problem, facts); });
  }
  const bool is_won = is_worth_taking(p, call.entries(), facts);
  return is_won ? kTaken : why_lost(Op::kComplexProduct, facts, kSlowComplex);
}

// kTaken, or why a valid call is better left to torch.
Reason judge(const Call& call, const Attempt& attempt) {
  const Tensor& a = call.product().a;
  if (const Reason reason = judge_code(a.device())) return reason;
  if (const Reason reason = judge_tf32()) return reason;
  if (attempt.choice.policy == Policy::kAuto) {
    if (const Reason reason = judge_gain(call, backend().facts(a.device()))) return reason;
  }
  const bool is_full = a.is_complex() && attempt.torch_may_stand_in() &&
                       !may_have_room(kSmallestComplexPanel, a.device());
  return is_full ? kNoRoomForCopies : kTaken;
}

// torch's mv calls addmv_, which is the same product.
thread_local bool is_inside_a_product = false;

// `out` is null for an op that gives a new tensor.
template <class Result>
Result route_product(const Route<Result>& route, const AtenProduct& p, Tensor* out = nullptr) {
  if (is_inside_a_product) return route.pass_on();
  const auto restore = set_for_scope(is_inside_a_product, true);
  std::optional<Call> call;
  const auto check_and_judge = [&] {
    if (const Reason reason = judge_tensors(p, out)) return reason;
    const Form& form = find_form(p.activation == Activation::kNone ? route.line.name : "addmm");
    call.emplace(form, Product{p.a, p.b, p.c ? *p.c : Tensor(), p.alpha, p.beta, p.activation},
                 torch_private::quick_unsqueeze);
    if (out) {
      check_alike(form.name, p.a, *out);
      const bool torch_may_complain = out->sym_sizes() == call->sizes()
                                          ? overlaps_itself(*out)
                                          : !p.may_resize || out->numel() > 0;
      if (torch_may_complain) return kUnusual;
    }
    return judge(*call, route);
  };
  const auto run = [&]() -> Result {
    if constexpr (std::is_reference_v<Result>) {
      call->run_into(*out, route.choice);
      return *out;
    } else {
      return call->run(route.choice);
    }
  };
  return route(check_and_judge, run, /*is_in_place=*/out && p.c && out->is_alias_of(*p.c));
}

// The signatures of aten's ops. `Dtype` is their out_dtype, if they have one.
template <class... Dtype>
struct Factors {
  static Tensor to_new(const Route<Tensor>& route, const Tensor& a, const Tensor& b,
                       Dtype... dtype) {
    return route_product(route, {a, b, nullptr, 1, 1, {dtype...}});
  }
  static Tensor& to_out(const Route<Tensor&>& route, const Tensor& a, const Tensor& b,
                        Dtype... dtype, Tensor& out) {
    return route_product(route, {a, b, nullptr, 1, 1, {dtype...}}, &out);
  }
};

template <class... Dtype>
struct Addend {
  static Tensor to_new(const Route<Tensor>& route, const Tensor& c, const Tensor& a,
                       const Tensor& b, Dtype... dtype, const Scalar& beta, const Scalar& alpha) {
    return route_product(route, {a, b, &c, alpha, beta, {dtype...}});
  }
  static Tensor& to_out(const Route<Tensor&>& route, const Tensor& c, const Tensor& a,
                        const Tensor& b, Dtype... dtype, const Scalar& beta, const Scalar& alpha,
                        Tensor& out) {
    return route_product(route, {a, b, &c, alpha, beta, {dtype...}}, &out);
  }
};

Tensor& add_in_place(const Route<Tensor&>& route, Tensor& c, const Tensor& a, const Tensor& b,
                     const Scalar& beta, const Scalar& alpha) {
  return route_product(route, {a, b, &c, alpha, beta, {}, Activation::kNone, false}, &c);
}

Activation activation_of(bool use_gelu) { return use_gelu ? Activation::kGelu : Activation::kRelu; }

Tensor activate(const Route<Tensor>& route, const Tensor& c, const Tensor& a, const Tensor& b,
                const Scalar& beta, const Scalar& alpha, bool use_gelu) {
  return route_product(route, {a, b, &c, alpha, beta, {}, activation_of(use_gelu)});
}

Tensor& activate_out(const Route<Tensor&>& route, const Tensor& c, const Tensor& a, const Tensor& b,
                     const Scalar& beta, const Scalar& alpha, bool use_gelu, Tensor& out) {
  return route_product(route, {a, b, &c, alpha, beta, {}, activation_of(use_gelu)}, &out);
}

Tensor lifted(const Tensor& x, bool is_left) {
  const Tensor points = batch_stride_of(x, x.sizes()) ? x : x.contiguous();
  at::DimVector sizes(x.sizes());
  const int64_t rows = x.size(-2), cols = std::exchange(sizes.back(), Lift::width(x.size(-1)));
  const Tensor result = at::empty(sizes, x.options());
  const Input from{points.const_data_ptr<float>(), points.stride(-2), points.stride(-1),
                   *batch_stride_of(points, x.sizes())};
  Stream({&points, &result})
      .launch(Lift{x.numel() / (rows * cols), rows, cols, from, result.mutable_data_ptr<float>(),
                   is_left});
  return result;
}

// The very product that torch forms for cdist, without its passes before and after. A call that is
// passed on still comes to our mm.
Tensor distances(const Route<Tensor>& route, const Tensor& x, const Tensor& y) {
  constexpr int64_t kMostCoordinates = 1 << 13;  // one warp lifts a whole point
  std::optional<Call> call;
  const auto check_and_judge = [&] {
    if (x.scalar_type() != at::kFloat || y.scalar_type() != at::kFloat) return kNotFloat32;
    if (judge_tensors({x, y}, nullptr) || std::min(x.dim(), y.dim()) < 2) return kUnusual;
    call.emplace(find_form("matmul"), Product{x, y.mT()});
    if (x.numel() == 0 || y.numel() == 0) return kEmptyOrHuge;
    return x.size(-1) > kMostCoordinates ? kSmall : judge(*call, route);
  };
  return route(check_and_judge, [&] {
    const Product product{lifted(x, true), lifted(y, false).mT(), {}, 1, 0, Activation::kRoot};
    return multiply(product, C10_AS_INTARRAYREF_SLOW(call->sizes()), route.choice);
  });
}

}  // namespace

void override_products() {
  using at::ScalarType;
  const auto line_of = [](const char* op) -> Line& {
    return *new Line{op, kTaken, kNoRoomForCopies};
  };
  for (const char* name : {"mm", "bmm", "mv"}) {
    const std::string op = name;
    const Line& line = line_of(name);
    override_op(op, line, &Factors<>::to_new);
    override_op(op + ".out", line, &Factors<>::to_out);
    if (op == "mv") continue;
    override_op(op + ".dtype", line, &Factors<ScalarType>::to_new);
    override_op(op + ".dtype_out", line, &Factors<ScalarType>::to_out);
  }
  for (const char* name : {"addmm", "baddbmm", "addmv"}) {
    const std::string op = name;
    const Line& line = line_of(name);
    override_op(op, line, &Addend<>::to_new);
    override_op(op + ".out", line, &Addend<>::to_out);
    override_op(op + "_", line, &add_in_place);
    if (op == "addmv") continue;
    override_op(op + ".dtype", line, &Addend<ScalarType>::to_new);
    override_op(op + ".dtype_out", line, &Addend<ScalarType>::to_out);
  }
  const Line& line = line_of("_addmm_activation");
  override_op("_addmm_activation", line, &activate);
  override_op("_addmm_activation.out", line, &activate_out);
  override_op("_euclidean_dist", *new Line{"cdist", kNeedsAuto, kNoRoomForCopies}, &distances);
}

}  // namespace sgemm
