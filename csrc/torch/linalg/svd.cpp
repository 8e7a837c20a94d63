// Our SVD in front of aten's, which serves svd, svdvals, pinv, matrix_rank and the matrix norms.
#include "torch/linalg/svd.h"

#include <ATen/ops/empty.h>

#include "torch/linalg/calls.h"

namespace sgemm::svd {
namespace {

constexpr Reason kDriver = "a driver is named";
constexpr Reason kCaptured = "a CUDA graph is being captured";
constexpr Reason kSlowFloat64 = "the GPU's float64 is slow";

// With the second eigh of a graded matrix, an H100 runs at 0.6x at order 128, and 2.4x at 1024.
constexpr int64_t kLeastOrderToRefine = 512;

using Driver = std::optional<std::string_view>;
using Results = std::tuple<Tensor, Tensor, Tensor>;

struct Call {
  const Tensor& a;
  bool is_full, has_vectors;
  Driver driver;
  c10::ArrayRef<Tensor> outs = {};  // none, or U, S and V^H

  int64_t order() const { return std::min(a.size(-2), a.size(-1)); }
  int64_t length() const { return std::max(a.size(-2), a.size(-1)); }
  int64_t batch() const { return a.numel() / (order() * length()); }

  std::array<ResultShape, 3> shapes() const {
    const ResultShape s = ResultShape::like(a, {order()}), none{{0}, a.scalar_type()};
    if (!has_vectors) return {none, s, none};
    const int64_t rows = a.size(-2), cols = a.size(-1);
    return {ResultShape::like(a, {rows, is_full ? rows : order()}, a.scalar_type()), s,
            ResultShape::like(a, {is_full ? cols : order(), cols}, a.scalar_type())};
  }

  // The results and all that is needed beside them, at the most.
  size_t bytes() const {
    const int64_t full = is_full && has_vectors ? length() * length() : 0;
    return (3 * a.numel() + batch() * (full + 10 * order() * order())) * a.element_size();
  }
};

// kTaken, or why the call is left to torch, which refuses an invalid one in its own words.
Reason judge(const Call& call) {
  const Tensor& a = call.a;
  if (a.scalar_type() != at::kFloat && a.scalar_type() != at::kComplexFloat) return kOtherDtype;
  if (a.dim() < 2 || torch_private::has_names(a)) return kUnusual;
  for (size_t i = 0; i < call.outs.size(); ++i) {
    if (!call.shapes()[i].suits(call.outs[i], a.device())) return kUnusual;
  }
  if (call.driver) return kDriver;
  if (a.numel() == 0 || call.length() > INT32_MAX) return kEmptyOrHuge;
  if (is_being_captured(a.device())) return kCaptured;
  const Device& facts = backend().facts(a.device());
  if (const Reason reason = judge_gpu(facts)) return reason;
  const bool is_won = beats_torch({call.batch(), call.order(), call.length()}, facts);
  if (!backend().decide(Decision::kTake, is_won)) {
    return suits(facts) ? why_lost(Op::kSolver, facts) : kSlowFloat64;
  }
  return may_have_room(call.bytes(), a.device()) ? kTaken : kNoWorkspace;
}

Tensor column_major(const Tensor& x) { return x.mT().contiguous().mT(); }

// cuSOLVER gives V by columns, of which torch makes a view. MAGMA and LAPACK give V^H by columns.
Results as_in_torch(const Factors& factors, const Tensor& a) {
  const at::AutoDispatchBelowADInplaceOrView no_views;
  const auto& [u, s, v] = factors;
  if (!u.defined()) return {at::empty({0}, a.options()), s, at::empty({0}, a.options())};
  const bool is_view =
      a.is_cuda() && at::globalContext().linalgPreferredBackend() != at::LinalgBackend::Magma;
  return {column_major(u), s, is_view ? column_major(v).mH() : column_major(v.mH()).resolve_conj()};
}

// An empty one gets the strides of the result.
Tensor& written(Tensor& out, const Tensor& result) {
  if (out.sizes() != result.sizes()) {
    out.resize_(result.sizes()).as_strided_(result.sizes(), result.strides());
  }
  return out.copy_(result);
}

// Unlike the ops of route_results(), it may find only midway that the call is torch's, and so must
// not touch `outs` before.
template <class Result, class... Outs>
Result svd(const Route<Result>& route, const Tensor& a, bool is_full, bool has_vectors,
           Driver driver, Outs&... outs) {
  Results results;
  const auto judge_call = [&] { return judge({a, is_full, has_vectors, driver, {outs...}}); };
  const auto run = [&] {
    Factors factors;
    const bool pays = std::min(a.size(-2), a.size(-1)) >= kLeastOrderToRefine;
    const Reason reason =
        decompose(a, is_full, has_vectors, backend().decide(Decision::kTake, pays), factors);
    if (reason == kTaken) results = as_in_torch(factors, a);
    return reason;
  };
  if (!route.takes(route.line, judge_call, run)) return route.pass_on();
  if constexpr (sizeof...(outs) == 0) {
    return results;
  } else {
    return std::apply([&](auto&... ours) { return Result(written(outs, ours)...); }, results);
  }
}

}  // namespace
}  // namespace sgemm::svd

void sgemm::override_svd() {
  using T = Tensor;
  static const Line line{"svd"};
  override_op("_linalg_svd", line, svd::svd<svd::Results>);
  override_op("_linalg_svd.U", line, svd::svd<std::tuple<T&, T&, T&>, T, T, T>);
}
