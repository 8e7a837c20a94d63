// Cholesky and triangular solves by recursion, which leaves nearly all the arithmetic to products.
// They work in place, and every size is at least 1.
#pragma once

#include <functional>

#include "linalg/linalg.h"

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
};

void solve(const System& system, const Steps& steps);

// It leaves zeros above the diagonal, and NaN in the columns from a failed pivot on.
void factor(const Factoring& factoring, const Steps& steps);

// x <- (T T^T)^-1 x, where T is the system's triangle, which is lower.
void solve_factored(const System& system, const Steps& steps);

// The same where x is the identity. The result is exactly symmetric.
void invert_factored(const System& system, const Steps& steps);

}  // namespace sgemm::linalg
