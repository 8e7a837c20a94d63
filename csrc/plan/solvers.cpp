#include "plan/solvers.h"

#include <algorithm>

namespace sgemm::linalg {
namespace {

// A wider panel's update would not fit the workspace of one product, and would be split repeatedly.
constexpr int64_t kMostLeavesInPanel = 16;
// For a narrower update, a second product costs more than computing both triangles.
constexpr int64_t kMostLeavesInOneUpdate = 4;

// With `lower_only`, x is square, and what lies above its diagonal leaves is left as it is. That
// suits a lower x under a lower triangle, and any x whose lower half alone is wanted under an
// upper.
void solve_rows(const System& s, Range rows, bool lower_only, const Steps& steps) {
  if (rows.size() <= steps.leaf_order) {
    System leaf = s;
    leaf.order = rows.size(), leaf.columns = lower_only ? rows.end : s.columns;
    leaf.triangle = s.triangle.from(0, rows.first, rows.first), leaf.x = s.x.from(0, rows.first, 0);
    return steps.substitute(leaf);
  }
  const int64_t middle = rows.middle(steps.leaf_order);
  Range earlier{rows.first, middle}, later{middle, rows.end};
  if (s.is_upper) std::swap(earlier, later);
  solve_rows(s, earlier, lower_only, steps);
  steps.multiply(subtraction(s.batch, later.size(), lower_only ? middle : s.columns, earlier.size(),
                             s.triangle.from(0, later.first, earlier.first),
                             as_input(s.x.from(0, earlier.first, 0)), s.x.from(0, later.first, 0)),
                 Sums::kAny);
  solve_rows(s, later, lower_only, steps);
}

// Subtracts what the factor's columns `done` contribute to these rows and columns.
void update(const Factoring& f, Range rows, Range cols, Range done, const Steps& steps) {
  if (rows.size() == 0) return;
  const Input factor = as_input(f.matrix);
  Problem p = subtraction(f.batch, rows.size(), cols.size(), done.size(),
                          factor.from(0, rows.first, done.first),
                          factor.from(0, cols.first, done.first).transposed(),
                          f.matrix.from(0, rows.first, cols.first));
  if (rows.first == cols.first && rows.end == cols.end) p.needed = Triangle::kLower;
  p.is_normwise = true;  // as the factor's contract is
  steps.multiply(p, Sums::kShort);
}

// Factors these columns down to the last row, so that each leaf takes one substitution.
void factor_columns(const Factoring& f, Range cols, const Steps& steps) {
  const int64_t leaf = steps.leaf_order;
  if (cols.size() <= leaf) {
    const Output diagonal = f.matrix.from(0, cols.first, cols.first);
    steps.factor({f.batch, cols.size(), diagonal, f.info, f.first_row + cols.first});
    if (cols.end == f.order) return;
    return steps.substitute({f.batch, cols.size(), f.order - cols.end, as_input(diagonal),
                             f.matrix.from(0, cols.end, cols.first).transposed(), false, false});
  }
  const int64_t middle = std::min(cols.middle(leaf), cols.first + kMostLeavesInPanel * leaf);
  const Range left{cols.first, middle}, right{middle, cols.end};
  factor_columns(f, left, steps);
  const int64_t cut = right.size() <= kMostLeavesInOneUpdate * leaf ? f.order : right.end;
  update(f, {middle, cut}, right, left, steps);
  update(f, {cut, f.order}, right, left, steps);
  factor_columns(f, right, steps);
}

System transposed(System s) {
  s.triangle = s.triangle.transposed(), s.is_upper = !s.is_upper;
  return s;
}

}  // namespace

void solve(const System& s, const Steps& steps) { solve_rows(s, {0, s.order}, false, steps); }

void factor(const Factoring& f, const Steps& steps) {
  Copy clear{f.batch, f.order, f.order, {}, f.matrix, Part::kAboveDiagonal};
  steps.copy(clear);  // updates read there, and it may never have been written
  factor_columns(f, {0, f.order}, steps);
  clear.info = f.info;
  steps.copy(clear);
}

void solve_factored(const System& s, const Steps& steps) {
  solve(s, steps);
  solve(transposed(s), steps);
}

void invert_factored(const System& s, const Steps& steps) {
  solve_rows(s, {0, s.order}, true, steps);
  solve_rows(transposed(s), {0, s.order}, true, steps);
  steps.copy({s.batch, s.order, s.order, as_input(s.x).transposed(), s.x, Part::kAboveDiagonal});
}

}  // namespace sgemm::linalg
