// Reflectors are applied together: a panel at a time within their group, a group at a time within
// their block, and a block at a time elsewhere. Their product is I - V S^-T V^T (the UT transform;
// see QrPanel). So one product gives S, and a triangular solve stands in for LAPACK's T.
#include "plan/decompositions.h"

namespace sgemm::linalg {
namespace {

constexpr int64_t kGroup = 256;  // reflectors

// Products run faster with a longer K, which repays a larger S only in a large matrix.
int64_t block_for(int64_t cols, int64_t group) {
  return group * (cols >= 24 * group ? 4 : cols >= 8 * group ? 2 : 1);
}

// A Qr's scratch. Every matrix in it has aligned rows or columns, as it lies.
struct Scratch {
  Output triangles;     // S of each block, side by side
  Output coefficients;  // of the reflectors, in each column to which they are applied
  Output reflectors;    // a block's V, while Q takes its place
  Output diagonal;
  int64_t floats = 0;

  explicit Scratch(const Qr& f) {
    const auto take = [&](int64_t rows, int64_t cols) {
      const int64_t stride = round_up(rows, 4);
      const Output x{f.scratch ? f.scratch + floats : nullptr, 1, stride, stride * cols};
      floats += f.batch * x.batch_stride;
      return x;
    };
    const int64_t width = std::min(f.cols, block_for(f.cols, kGroup));
    triangles = take(width, f.cols);
    coefficients = take(std::max({f.cols, f.q_cols, f.other_cols}), width).transposed();
    reflectors = take(f.rows, f.q_cols ? width : 0);
    diagonal = take(width, 1);
  }
};

// As a column.
Output diagonal_of(Output x) { return {x.data, x.row_stride + x.col_stride, 0, x.batch_stride}; }

// Some reflectors, from the row of their first one down.
struct Reflectors {
  int64_t rows, count;
  Input v, triangle;
};

// What reflectors meet. The columns of Q and V have norms near 1, beside which tiny entries do not
// count. The data's rows may differ in scale, as in weighted least squares.
enum class Target { kBasis, kData };

class Factorisation {
 public:
  Factorisation(const Qr& f, const Steps& steps)
      : f_(f),
        steps_(steps),
        scratch_(f),
        group_(std::min(kGroup, 2 * steps.leaf_order)),
        block_(block_for(f.cols, group_)) {}

  void find_reflectors() const {
    steps_.copy({f_.batch, f_.cols, f_.cols, {}, f_.r.transposed(), Part::kAboveDiagonal});
    for (int64_t first = 0; first < f_.cols; first += block_) {
      const Range block = block_from(first);
      for (int64_t start = first; start < block.end; start += group_) {
        factor_group({start, std::min(start + group_, block.end)}, block);
      }
      if (block.end == f_.cols && !f_.other_cols && !f_.q_cols) return;
      join_triangles(block, block);
      reflect(reflectors(block, block), f_.matrix.from(0, first, block.end), f_.cols - block.end);
      reflect(reflectors(block, block), f_.others.from(0, first, 0), f_.other_cols);
    }
  }

  // From the last block to the first, so that each meets the identity in its own rows and columns.
  void form_q() const {
    const Output q = f_.matrix, w = scratch_.coefficients;
    if (f_.q_cols > f_.cols) {
      const Output rest = q.from(0, 0, f_.cols);
      fill_identity(rest, f_.rows, f_.q_cols - f_.cols, f_.cols, as_input(q));
    }
    for (int64_t first = (f_.cols - 1) / block_ * block_; first >= 0; first -= block_) {
      const Range block = block_from(first);
      Reflectors h = reflectors(block, block);
      steps_.copy({f_.batch, h.rows, h.count, h.v, scratch_.reflectors, Part::kAll});
      h.v = as_input(scratch_.reflectors);
      fill_identity(q.from(0, first, first), h.rows, h.count, 0, h.v);
      steps_.copy({f_.batch, h.count, h.count, h.v.transposed(), w, Part::kAll});
      if (block.end < f_.q_cols) {
        project(h.v.from(0, h.count, 0), h.rows - h.count, h.count, q.from(0, block.end, block.end),
                f_.q_cols - block.end, w.from(0, 0, h.count), Target::kBasis);
      }
      subtract(h, Target::kBasis, q.from(0, first, first), f_.q_cols - first);
    }
  }

 private:
  Range block_from(int64_t first) const { return {first, std::min(first + block_, f_.cols)}; }

  Output triangle(Range part, Range block) const {
    return scratch_.triangles.from(0, part.first - block.first, part.first);
  }

  Reflectors reflectors(Range part, Range block) const {
    return {f_.rows - part.first, part.size(), as_input(f_.matrix.from(0, part.first, part.first)),
            as_input(triangle(part, block))};
  }

  void factor_group(Range group, Range block) const {
    const int64_t start = group.first;
    if (start > 0) {  // a panel has too few threads to move all that lies above it
      const Output above = f_.matrix.from(0, 0, start);
      steps_.copy(
          {f_.batch, start, group.size(), as_input(above), f_.r.from(0, 0, start), Part::kAll});
      steps_.copy({f_.batch, start, group.size(), {}, above, Part::kAll});
    }
    for (int64_t first = start; first < group.end; first += panel_width()) {
      const Range panel{first, std::min(first + panel_width(), group.end)};
      steps_.factor_qr({f_.batch, f_.rows - start, first - start, panel.size(),
                        f_.matrix.from(0, start, start), f_.r.from(0, start, start),
                        f_.taus.from(0, 0, start), triangle(panel, block)});
      reflect(reflectors(panel, block), f_.matrix.from(0, first, panel.end), group.end - panel.end);
    }
    if (group.end == block.end) return;
    join_triangles(group, block);
    reflect(reflectors(group, block), f_.matrix.from(0, start, group.end), block.end - group.end);
  }

  int64_t panel_width() const { return std::min<int64_t>(kQrPanel, steps_.leaf_order); }

  void join_triangles(Range part, Range block) const {
    if (part.size() <= panel_width()) return;
    const Reflectors h = reflectors(part, block);
    const Output s = triangle(part, block);
    steps_.copy({f_.batch, h.count, 1, as_input(diagonal_of(s)), scratch_.diagonal, Part::kAll});
    project(h.v, h.rows, h.count, f_.matrix.from(0, part.first, part.first), h.count, s,
            Target::kBasis);
    steps_.copy({f_.batch, h.count, 1, as_input(scratch_.diagonal), diagonal_of(s), Part::kAll});
  }

  // Zeros, with ones on the diagonal that starts in this row. `one` begins with a 1.
  void fill_identity(Output x, int64_t rows, int64_t cols, int64_t row, Input one) const {
    steps_.copy({f_.batch, rows, cols, {}, x, Part::kAll});
    steps_.copy({f_.batch,
                 cols,
                 1,
                 {one.data, 0, 0, one.batch_stride},
                 diagonal_of(x.from(0, row, 0)),
                 Part::kAll});
  }

  void multiply(Problem p, Target target) const {
    p.is_normwise = target == Target::kBasis;
    steps_.multiply(p, Sums::kAny);
  }

  // to <- V^T x.
  void project(Input v, int64_t rows, int64_t count, Output x, int64_t columns, Output to,
               Target target) const {
    multiply({f_.batch, count, columns, rows, 1, 0, v.transposed(), as_input(x), {}, to}, target);
  }

  // Given V^T x in the coefficients, x <- H x for Q or H^T x for data, where H is the reflectors'
  // product.
  void subtract(const Reflectors& h, Target target, Output x, int64_t columns) const {
    const bool is_transposed = target == Target::kData;
    const Output w = scratch_.coefficients;
    const Input s = is_transposed ? h.triangle : h.triangle.transposed();
    solve({f_.batch, h.count, columns, s, w, !is_transposed, false}, steps_);
    multiply(subtraction(f_.batch, h.rows, columns, h.count, h.v, as_input(w), x), target);
  }

  // x <- H^T x.
  void reflect(const Reflectors& h, Output x, int64_t columns) const {
    if (columns == 0) return;
    project(h.v, h.rows, h.count, x, columns, scratch_.coefficients, Target::kData);
    subtract(h, Target::kData, x, columns);
  }

  const Qr& f_;
  const Steps& steps_;
  const Scratch scratch_;
  const int64_t group_;  // smaller than kGroup only for the tests' tiny leaves
  const int64_t block_;
};

}  // namespace

int64_t Qr::scratch_floats() const { return Scratch(*this).floats; }

void factor(const Qr& f, const Steps& steps) {
  const Factorisation work(f, steps);
  work.find_reflectors();
  if (f.q_cols) work.form_q();
}

}  // namespace sgemm::linalg
