// The last step of every kernel: alpha, beta and the addend, then a functor, then the store.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "core/problem.h"

namespace sgemm {

struct Identity {
  __device__ __forceinline__ float operator()(const Problem&, float x) const { return x; }
};

// NaN stays NaN. Selected without a branch, so that the latencies of a thread's results overlap.
__device__ __forceinline__ float activated(Activation activation, float x) {
  // x (1 + tanh z) / 2 is x / (1 + exp(-2 z)), with z = sqrt(2 / pi) (x + 0.044715 x^3).
  const float gelu = __fdividef(x, 1 + __expf(x * fmaf(x * x, -0.07135481627f, -1.595769122f)));
  const float relu = (activation != Activation::kNone) & (x < 0) ? 0 : x;
  // One step of Newton's method, as in sqrtf(), but without its call for zeros and small numbers.
  const float inverse = rsqrtf(x), rough = x * inverse;
  const float root = fmaf(fmaf(-rough, rough, x), 0.5f * inverse, rough);
  const float other = (activation == Activation::kRoot) & (root == root) ? root : relu;
  return activation == Activation::kGelu ? gelu : other;
}

struct Activate {
  __device__ __forceinline__ float operator()(const Problem& p, float x) const {
    return activated(p.activation, x);
  }
};

// The functor on many results, which then pay only for the activation that they get. It skips those
// that `spared` has a bit for.
template <class Functor, class Results>
__device__ __forceinline__ void apply_to_all(const Problem& p, Results& results,
                                             uint64_t spared = 0) {
  auto& x = reinterpret_cast<float (&)[sizeof results / sizeof(float)]>(results);
  const auto apply_if = [&](Activation activation) {
    if (p.activation != activation) return;
#pragma unroll
    for (unsigned i = 0; i < sizeof x / sizeof(float); ++i)
      x[i] = spared >> i & 1 ? x[i] : activated(activation, x[i]);
  };
  if (!std::is_same_v<Functor, Identity>)
    apply_if(Activation::kRelu), apply_if(Activation::kGelu), apply_if(Activation::kRoot);
}

// Calls use(the problem's functor). A kernel that is compiled for each spares plain products the
// activation's code.
template <class Use>
void with_functor(const Problem& p, Use use) {
  p.activation == Activation::kNone ? use(Identity{}) : use(Activate{});
}

// Every path rounds alike, so a result's bits do not depend on which one stores it.
template <class Functor>
__device__ __forceinline__ float finish(const Problem& p, float product, float addend) {
  return Functor{}(p, fmaf(p.beta, addend, p.alpha * product));
}

template <class Functor>
__device__ __forceinline__ float4 finish(const Problem& p, float4 products, float4 addends) {
  return make_float4(
      finish<Functor>(p, products.x, addends.x), finish<Functor>(p, products.y, addends.y),
      finish<Functor>(p, products.z, addends.z), finish<Functor>(p, products.w, addends.w));
}

// Writes one entry, if it lies inside D.
template <class Functor = Identity>
__device__ __forceinline__ void store_result(const Problem& p, int64_t row, int64_t col,
                                             float product) {
  if (row >= p.m || col >= p.n) return;
  p.d(row, col) = finish<Functor>(p, product, p.beta == 0 ? 0.f : p.c(row, col));
}

}  // namespace sgemm
