#include "core/reshape.h"

namespace sgemm {
namespace {

// The stride of a dimension of size 1 is never used, so make it the one that reads best.
template <class T>
void settle_strides(View<T>& view, int64_t batch, int64_t rows, int64_t cols) {
  if (batch == 1) view.batch_stride = 0;
  if (cols == 1) view.col_stride = rows > 1 && view.row_stride == 1 ? 0 : 1;
  if (rows == 1) view.row_stride = view.col_stride == 1 ? 0 : 1;
}

template <class T>
bool stacks_rows(const View<T>& view, int64_t rows) {
  return view.batch_stride == rows * view.row_stride;
}

}  // namespace

Problem simplified(Problem p) {
  if (p.alpha == 0) p.k = 0;
  if (p.beta == 0) p.c = {};
  if (p.batch > 1 && p.b.batch_stride == 0) {
    if (p.m == 1) {
      p.a.row_stride = p.a.batch_stride;
      p.c.row_stride = p.c.batch_stride;
      p.d.row_stride = p.d.batch_stride;
    }
    if (stacks_rows(p.a, p.m) && stacks_rows(p.c, p.m) && stacks_rows(p.d, p.m)) {
      p.m *= p.batch;
      p.batch = 1;
    }
  }
  settle_strides(p.a, p.batch, p.m, p.k);
  settle_strides(p.b, p.batch, p.k, p.n);
  settle_strides(p.d, p.batch, p.m, p.n);
  if (p.beta != 0) settle_strides(p.c, p.batch, p.m, p.n);
  return p;
}

std::pair<Problem, Problem> parts_of(const Problem& p, Cut cut) {
  Problem first = p;
  (cut.is_of_rows ? first.m : first.n) = cut.at;
  return {first, cut.is_of_rows ? p.from(0, cut.at, 0) : p.from(0, 0, cut.at)};
}

Slices slices_of(int64_t k, int wanted) {
  const int64_t length = at_most(round_up(ceil_div(k, wanted), 64), k);
  return {static_cast<int>(ceil_div(k, length)), length};
}

Problem into_partials(Problem p, Slices slices, float* partials) {
  if (slices.count == 1) return p;
  return {p.batch, p.m, p.n, p.k, 1, 0, p.a, p.b, {}, {partials, p.n, 1, p.m * p.n}};
}

uint64_t partials_bytes(const Problem& p, Slices slices) {
  return slices.count > 1 ? round_up(p.batch * slices.count * p.m * p.n * sizeof(float), 256) : 0;
}

}  // namespace sgemm
