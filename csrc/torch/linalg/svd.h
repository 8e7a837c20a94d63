// The SVD of float32 or complex64 matrices, from the eigenvectors of A^H A in float64.
//
// Squaring halves the digits of the small singular values. But half of float64's 53 bits is more
// than float32's 24, so each is still right to about one float32 rounding of the largest. U is the
// Q of A V, whose R is diagonal to that same accuracy, whatever the rank of A.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_eigh.h>
#include <ATen/ops/linalg_eigvalsh.h>
#include <ATen/ops/linalg_qr.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/real.h>
#include <ATen/ops/stack.h>

#include "torch/common/reasons.h"
#include "torch/common/tensors.h"
#include "torch/common/torch_private.h"

namespace sgemm::svd {

constexpr Reason kNotFinite = "a matrix has Inf or NaN, or is near an end of float32's range";
constexpr Reason kDiagonal =
    "a matrix is diagonal, or has exactly orthogonal columns or rows, so torch is fast and exact";
constexpr Reason kGraded =
    "the columns or rows differ so much in scale that torch's small singular values are better";
constexpr Reason kEighFailed = "torch's eigh failed on the Gram matrix";

constexpr double kRoundoff = 0x1p-24;

// A = U diag(S) V^H. Without vectors, U and V are undefined.
struct Factors {
  Tensor u, s, v;
};

// Of tall matrices with n columns, in float64.
struct Gram {
  Tensor matrix;
  Tensor lengths;  // [..., 2, n], descending: those of the columns, and of the n longest rows

  explicit Gram(const Tensor& a) {
    const Tensor x = a.to(c10::promoteTypes(a.scalar_type(), at::kDouble));
    matrix = x.mH().matmul(x);
    const auto longest = [&](const Tensor& all) { return std::get<0>(all.topk(a.size(-1))); };
    lengths = at::stack({longest(at::real(matrix.diagonal(0, -2, -1)).sqrt()),
                         longest(at::linalg_vector_norm(x, 2, -1))},
                        -2);
  }

  // kTaken, or why torch's Jacobi method is better on these values. It waits for the GPU.
  Reason judge(bool may_refine, bool& is_graded) const {
    constexpr double kRange = 0x1p100;  // so that A V can be scaled in float32
    const auto is_any = [](const Tensor& conditions) { return conditions.any().item<bool>(); };
    const Tensor nonzeros = matrix.count_nonzero(at::IntArrayRef{-2, -1}).cpu(),
                 all = lengths.cpu();
    const Tensor longest = all.slice(-1, 0, 1);
    if (is_any(nonzeros < 2 * matrix.size(-1))) return kDiagonal;
    if (is_any(~((longest > 1 / kRange) & (longest < kRange)))) return kNotFinite;
    const auto is_wider = [&](double spread) {
      return is_any((all > 0) & (all * spread < longest));
    };
    is_graded = is_wider(0x1p10);
    return is_graded && (!may_refine || is_wider(0x1p20)) ? kGraded : kTaken;
  }

  // Descending. Rounding makes some eigenvalues negative, and a zero in their place would make
  // cond() infinite. Only zero columns and rows give exact zeros.
  Tensor singular_values(const Tensor& eigenvalues) const {
    Tensor s = std::get<0>(eigenvalues.abs().sqrt_().to(at::kFloat).sort(-1, /*descending=*/true));
    return s.masked_fill_(lengths.amin(-2).eq(0), 0);
  }
};

// Where only the scales of the columns or rows differ, Jacobi's method finds even tiny singular
// values to a few roundings of themselves. A second Gram matrix, of the part of A in which they
// lie, gives 13 more bits of range. `values` ascend, and the large ones keep their places.
inline void refine_small(const Tensor& a, Tensor& values, Tensor& vectors) {
  const Tensor limit = values.slice(-1, -1) * 0x1p-26, is_small = values < limit;
  const Tensor part = a.to(vectors.scalar_type()).matmul(vectors * is_small.unsqueeze(-2));
  const Tensor gram = part.mH().matmul(part);
  const Tensor places = at::linspace(2, 3, values.size(-1), values.options());
  gram.diagonal(0, -2, -1).add_(~is_small * limit * places);
  const auto [small, rotation] = at::linalg_eigh(gram);
  values = small.where(is_small, values), vectors = vectors.matmul(rotation);
}

// The Q whose R has no negative diagonal entry. The columns of `w` are orthonormal, but for those
// of singular values near the rounding of A, which may be anything.
inline Tensor orthonormalised(const Tensor& w, bool is_full) {
  const int64_t n = w.size(-1);
  if (!is_full || w.size(-2) == n) {
    const Tensor gram = w.mH().matmul(w);
    // A product's long sum errs most where its terms are alike, as on the diagonal.
    gram.diagonal(0, -2, -1).copy_(at::linalg_vector_norm(w, 2, -2).square_());
    const Tensor gaps =
        at::linalg_vector_norm(gram - at::eye(n, w.options()), 2, at::IntArrayRef{-2, -1});
    if (gaps.max().item<float>() < 0.5) {  // so one pass of CholeskyQR is stable
      const Tensor r = std::get<0>(at::linalg_cholesky_ex(gram, /*upper=*/true));
      return at::linalg_solve_triangular(r, w, /*upper=*/true, /*left=*/false);
    }
  }
  const auto [q, r] = at::linalg_qr(w, is_full ? "complete" : "reduced");
  const Tensor is_negative = at::real(r.diagonal(0, -2, -1)).lt(0);  // Householder's is real
  q.slice(-1, 0, n).mul_(1 - 2 * is_negative.unsqueeze(-2));
  return q;
}

// `a` is valid and not empty. Gives kTaken, or why there are no factors.
inline Reason decompose(const Tensor& a, bool is_full, bool has_vectors, bool may_refine,
                        Factors& factors) {
  const at::AutoDispatchBelowADInplaceOrView no_views;
  const torch_private::NoAutocast no_autocast;
  const torch_private::NoTf32InCublas no_tf32;
  const bool is_wide = a.size(-2) < a.size(-1);
  const Tensor tall = is_wide ? a.mH() : a;
  auto& [u, s, v] = factors;
  try {
    const Gram gram(tall);
    bool is_graded;
    if (const Reason reason = gram.judge(may_refine, is_graded)) return reason;
    if (!has_vectors && !is_graded) {
      return s = gram.singular_values(at::linalg_eigvalsh(gram.matrix)), kTaken;
    }
    auto [eigenvalues, eigenvectors] = at::linalg_eigh(gram.matrix);
    if (is_graded) refine_small(tall, eigenvalues, eigenvectors);
    s = gram.singular_values(eigenvalues);
    if (!has_vectors) return kTaken;
    v = eigenvectors.to(a.scalar_type()).flip(-1);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {  // it may not converge, or refuse the order
    return kEighFailed;
  }
  const Tensor scaled = v / s.maximum(kRoundoff * s.slice(-1, 0, 1)).unsqueeze(-2);
  u = orthonormalised(scaled.mT().matmul(tall.mT()).mT(), is_full);  // by columns, as U must lie
  if (is_wide) std::swap(u, v);
  return kTaken;
}

}  // namespace sgemm::svd
