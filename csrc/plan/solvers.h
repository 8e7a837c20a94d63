// Cholesky and triangular solves by recursion, which leaves nearly all the arithmetic to products.
// They work in place, and every size is at least 1.
#pragma once

#include <functional>

#include "linalg/linalg.h"
#include "linalg/panels.h"

namespace sgemm::linalg {

constexpr Needs kNeeds{0, kSharedBytesOfHalfLeaf};  // of the leaves

inline int64_t largest_leaf(const Device& device) {
  return device.shared_per_block < kMostSharedBytes ? kLeafOrder / 2 : kLeafOrder;
}

// A long chain of FMAs is accurate enough for a solve, but not for the factor of a kernel matrix,
// whose many small terms each join a sum near 1.
enum class Sums { kAny, kShort };

// What the recursion is made of.
struct Steps {
  std::function<void(Problem, Sums)> multiply;
  std::function<void(System)> substitute;
  std::function<void(Factoring)> factor;
  std::function<void(Copy)> copy;
  int64_t leaf_order = kLeafOrder;
  std::function<void(LuPanel)> factor_lu;
  std::function<void(RowSwaps)> swap_rows;
  std::function<void(QrPanel)> factor_qr;
};

inline Input as_input(Output x) { return {x.data, x.row_stride, x.col_stride, x.batch_stride}; }

// d -= a b.
inline Problem subtraction(int64_t batch, int64_t m, int64_t n, int64_t k, Input a, Input b,
                           Output d) {
  return {batch, m, n, k, -1, 1, a, b, as_input(d), d};
}

// Rows or columns.
struct Range {
  int64_t first, end;

  int64_t size() const { return end - first; }
  // Only the very last leaf is ragged.
  int64_t middle(int64_t leaf) const { return first + round_up(ceil_div(size(), 2), leaf); }
};

void solve(const System& system, const Steps& steps);

// It leaves zeros above the diagonal, and NaN in the columns from a failed pivot on.
void factor(const Factoring& factoring, const Steps& steps);

// x <- (T T^T)^-1 x, where T is the system's triangle, which is lower.
void solve_factored(const System& system, const Steps& steps);

// The same where x is the identity. The result is exactly symmetric.
void invert_factored(const System& system, const Steps& steps);

}  // namespace sgemm::linalg
