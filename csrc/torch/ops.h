// Handles of the differentiable ops. A call through one passes autograd, vmap and tracing.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "torch/product.h"

// Its header, ATen/autocast_mode.h, includes all of ATen.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
}

namespace sgemm {

// A composite op has a kernel for each of these.
constexpr c10::DispatchKey kCompositeKeys[] = {c10::DispatchKey::CompositeImplicitAutograd,
                                               c10::DispatchKey::FuncTorchBatchedDecomposition};
constexpr c10::DispatchKey kAutocastKeys[] = {
    c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA, c10::DispatchKey::AutocastMPS,
    c10::DispatchKey::AutocastXPU};

inline bool autocasts_to_float32(const Tensor& x) {
  return at::autocast::get_autocast_dtype(x.device().type()) == at::kFloat;
}

// What autocast to float32 makes of a tensor.
inline Tensor widened(const Tensor& x) {
  return x.defined() && c10::isReducedFloatingType(x.scalar_type()) ? x.to(at::kFloat) : x;
}

template <class Signature>
c10::TypedOperatorHandle<Signature> find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

// For an op's autograd kernel, which was given these keys: the op without its derivatives.
template <class Op, class... Arguments>
auto below_autograd(const Op& op, c10::DispatchKeySet keys, const Arguments&... values) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op.redispatch(keys & c10::after_autograd_keyset, values...);
}

// Without such keys, it is a call from the top.
template <class Op, class... Arguments>
auto dispatch(const Op& op, std::optional<c10::DispatchKeySet> keys, const Arguments&... values) {
  return keys ? below_autograd(op, *keys, values...) : op.call(values...);
}

inline const auto& gemm_op() {
  static const auto op =
      find_op<Tensor(const Tensor&, const Tensor&, const OptionalTensor&, const Scalar&,
                     const Scalar&, std::string_view)>("sgemm::_gemm");
  return op;
}

inline Tensor gemm(const Product& p, std::string_view kernel) {
  return gemm_op().call(p.a, p.b, if_defined(p.c), p.alpha, p.beta, kernel);
}

inline const auto& transpose_op() {
  static const auto op = find_op<Tensor(const Tensor&)>("sgemm::transpose");
  return op;
}

inline const auto& add_op() {
  static const auto op = find_op<Tensor(const Tensor&, const Tensor&)>("sgemm::add");
  return op;
}

}  // namespace sgemm
