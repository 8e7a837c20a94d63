#include "plan/decompositions.h"

namespace sgemm::linalg {
namespace {

void swap_rows(const Lu& f, Range done, Range cols, const Steps& steps) {
  if (cols.size() == 0) return;
  steps.swap_rows({f.batch, f.rows, cols.size(), f.matrix.from(0, 0, cols.first), f.pivots,
                   done.first, done.end});
}

// Takes later columns, whose rows are swapped already, through the elimination of those `done`.
void update(const Lu& f, Range done, Range cols, const Steps& steps) {
  if (cols.size() == 0) return;
  const Input lower = as_input(f.matrix.from(0, done.first, done.first));
  const Output upper = f.matrix.from(0, done.first, cols.first);
  solve({f.batch, done.size(), cols.size(), lower, upper, false, true}, steps);
  if (done.end == f.rows) return;
  steps.multiply(
      subtraction(f.batch, f.rows - done.end, cols.size(), done.size(),
                  lower.from(0, done.size(), 0), as_input(upper), upper.from(0, done.size(), 0)),
      Sums::kAny);
}

// An update leaves only a few ulps of a matrix that is nearly singular, and a few such columns are
// often exactly singular. So the last part keeps at least half a panel.
int64_t with_room_after(int64_t cut, Range cols, int64_t width) {
  return cut >= cols.end ? cols.end : cols.end - cut < width / 2 ? cut - width / 2 : cut;
}

// Halving leaves most of the arithmetic to large products. Near the end, going panel by panel
// takes fewer launches.
void factor_columns(const Lu& f, Range cols, const Steps& steps) {
  const int64_t width = std::min<int64_t>(kLuPanel, steps.leaf_order);
  if (cols.size() <= steps.leaf_order) {
    for (Range panel{0, cols.first}; panel.end < cols.end;) {
      panel = {panel.end, with_room_after(panel.end + width, cols, width)};
      steps.factor_lu({f.batch, f.rows, panel.first, panel.size(), f.matrix, f.pivots, f.info});
      swap_rows(f, panel, cols, steps);
      update(f, panel, {panel.end, cols.end}, steps);
    }
    return;
  }
  const Range left{cols.first, with_room_after(cols.middle(steps.leaf_order), cols, width)},
      right{left.end, cols.end};
  factor_columns(f, left, steps);
  swap_rows(f, left, right, steps);
  update(f, left, right, steps);
  factor_columns(f, right, steps);
  swap_rows(f, right, left, steps);
}

}  // namespace

void factor(const Lu& f, const Steps& steps) {
  const Range square{0, std::min(f.rows, f.cols)}, rest{square.end, f.cols};
  factor_columns(f, square, steps);
  swap_rows(f, square, rest, steps);
  update(f, square, rest, steps);
}

void solve_lu(System s, Pivots pivots, bool is_transposed, const Steps& steps) {
  const RowSwaps swaps{s.batch, s.order, s.columns, s.x, pivots, 0, s.order, is_transposed};
  if (is_transposed) {
    s.triangle = s.triangle.transposed();
  } else {
    steps.swap_rows(swaps);
  }
  for (const bool is_upper : {false, true}) {
    s.is_upper = is_upper, s.has_unit_diagonal = is_upper == is_transposed;
    solve(s, steps);
  }
  if (is_transposed) steps.swap_rows(swaps);
}

}  // namespace sgemm::linalg
