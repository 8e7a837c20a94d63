// Cholesky and triangular solves by recursion, which leaves nearly all the arithmetic to products.
// They work in place, and every size is at least 1.
#pragma once

#include <functional>

#include "linalg/linalg.h"

namespace sgemm::linalg {

// What the recursion is made of.
struct Steps {
  std::function<void(Problem)> multiply;
  std::function<void(System)> substitute;
  std::function<void(Factoring)> factor;
  std::function<void(Copy)> copy;
  int64_t leaf_order = kLeafOrder;
};

void solve(const System& system, const Steps& steps);

// It leaves zeros above the diagonal.
void factor(const Factoring& factoring, const Steps& steps);

// x <- (T T^T)^-1 x, where T is the system's triangle, which is lower.
void solve_factored(const System& system, const Steps& steps);

// The same where x is the identity. The result is exactly symmetric.
void invert_factored(const System& system, const Steps& steps);

enum class Solver { kCholesky, kTriangular, kFactored, kInverse };

// No solver beats torch's on a smaller matrix.
constexpr int64_t kSmallestOrder = 512;

// `columns` counts the right-hand sides of each matrix.
bool beats_torch(Solver solver, int64_t batch, int64_t order, int64_t columns);

}  // namespace sgemm::linalg
