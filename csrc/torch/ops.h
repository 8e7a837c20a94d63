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

template <class Signature>
c10::TypedOperatorHandle<Signature> find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

inline std::optional<Tensor> if_defined(const Tensor& x) {
  return x.defined() ? std::optional(x) : std::nullopt;
}

// With `keys`, it goes on from below autograd.
template <class Op, class... Arguments>
auto dispatch(const Op& op, std::optional<c10::DispatchKeySet> keys, const Arguments&... values) {
  if (!keys) return op.call(values...);
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op.redispatch(*keys, values...);
}

inline const auto& gemm_op() {
  static const auto op =
      find_op<Tensor(const Tensor&, const Tensor&, const std::optional<Tensor>&, const Scalar&,
                     const Scalar&, std::string_view)>("sgemm::_gemm");
  return op;
}

inline Tensor gemm(const Product& p, std::string_view kernel) {
  const auto c = p.c.defined() ? std::optional(p.c) : std::nullopt;
  return gemm_op().call(p.a, p.b, c, p.alpha, p.beta, kernel);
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
