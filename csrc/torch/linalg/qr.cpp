// QR and least squares in front of aten's. The functional geqrf and lstsq call their out forms.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sum.h>

#include "plan/decompositions.h"
#include "torch/common/torch_private.h"
#include "torch/linalg/calls.h"

namespace sgemm {
namespace linalg {
namespace {

Tensor new_matrices(const Tensor& like, int64_t rows, int64_t cols) {
  return ResultShape::matrices(like, rows, cols).allocate(like);
}

Tensor first_rows(const Tensor& x, int64_t count) { return x.narrow(-2, 0, count); }
Tensor first_columns(const Tensor& x, int64_t count) { return x.narrow(-1, 0, count); }

// The tensors of a Qr, and what it first copies into them. The last three may be left out.
struct Householder {
  Tensor a, matrix, r;
  bool forms_q;
  Tensor b = {}, others = {}, taus = {};
};

// It takes as many matrices at a time as there is scratch for.
void factor(const Householder& h) {
  const bool has_others = h.b.defined() && h.b.numel() > 0;
  Qr qr{1, h.a.size(-2), h.a.size(-1)};
  qr.q_cols = h.forms_q ? h.matrix.size(-1) : 0, qr.other_cols = has_others ? h.b.size(-1) : 0;
  const int64_t batch = count_matrices(h.a), floats = qr.scratch_floats();
  const int64_t most = std::clamp<int64_t>(room_for_copies() / sizeof(float) / floats, 1, batch);
  Tensor scratch;
  const HeldCopies held(most * floats * sizeof(float), h.a.device(),
                        must_be_deterministic() ? Need::kAnyway : Need::kIfThereIsRoom,
                        [&] { scratch = at::empty({most * floats}, h.a.options()); });
  TORCH_CHECK_WITH(OutOfMemoryError, held, "torch_sgemm: there is no room for the scratch of QR");
  const Tensor taus = h.taus.defined() ? h.taus.unsqueeze(-2) : new_matrices(h.a, 1, qr.cols);
  copy_part(h.a, first_columns(h.matrix, qr.cols), Part::kAll);
  if (has_others) copy_part(h.b, h.others, Part::kAll);
  qr.scratch = scratch.mutable_data_ptr<float>();
  for (int64_t first = 0; first < batch; first += most) {
    const auto from_first = [&](const Tensor& x) { return view_of(x).from(first, 0, 0); };
    qr.batch = std::min(most, batch - first);
    qr.matrix = from_first(h.matrix), qr.r = from_first(h.r), qr.taus = from_first(taus);
    if (has_others) qr.others = from_first(h.others);
    linalg::factor(qr, steps_on({&h.matrix, &h.r, &taus, &h.others, &scratch}));
  }
}

// d <- a b.
void multiply(const Tensor& a, const Tensor& b, const Tensor& d) {
  launch_problem({count_matrices(d), d.size(-2), d.size(-1), a.size(-1), 1, 0, as_input(view_of(a)),
                  as_input(view_of(b)), Input{}, view_of(d)},
                 {}, {&a, &b, &d});
}

int64_t most_rows_for(const Tensor& a) { return most_qr_rows(Stream({&a}).context().device); }

// With so few columns, the stack of factor_tall() is shorter than the matrix.
bool fits_in_chunks(int64_t rows, int64_t cols, const Device& share) {
  return rows <= most_qr_rows(share) || cols <= most_qr_rows(share) / 4;
}

// The reduced QR of any number of rows, of which `q` may be undefined. Householder's R does not
// change when the rows below the square are multiplied by an orthogonal matrix. So chunks of those
// rows are first reduced to their own R, which keeps LAPACK's signs.
void factor_tall(const Tensor& a, const Tensor& q, const Tensor& r) {
  const int64_t rows = a.size(-2), cols = a.size(-1), most = most_rows_for(a);
  if (rows <= most) {
    return factor({a, q.defined() ? q : new_matrices(a, rows, cols), r, q.defined()});
  }
  const int64_t chunks = ceil_div(rows - cols, most);
  const Tensor stack = new_matrices(a, (chunks + 1) * cols, cols);
  const auto square = [&](int64_t i) { return stack.narrow(-2, (i + 1) * cols, cols); };
  const auto chunk = [&](const Tensor& x, int64_t i) {
    const auto edge = [&](int64_t j) { return cols + (rows - cols) * j / chunks / 4 * 4; };
    return x.defined() ? x.slice(-2, edge(i), i + 1 < chunks ? edge(i + 1) : rows) : x;
  };
  copy_part(first_rows(a, cols), first_rows(stack, cols), Part::kAll);
  for (int64_t i = 0; i < chunks; ++i) factor_tall(chunk(a, i), chunk(q, i), square(i));
  factor_tall(stack, q.defined() ? stack : q, r);
  if (!q.defined()) return;
  copy_part(first_rows(stack, cols), first_rows(q, cols), Part::kAll);
  for (int64_t i = 0; i < chunks; ++i) {
    const Tensor part = chunk(q, i), own = new_matrices(a, part.size(-2), cols);
    copy_part(part, own, Part::kAll);
    multiply(own, square(i), part);
  }
}

template <class Result, class... Outs>
Result qr(const Route<Result>& route, const Tensor& a, std::string_view mode, Outs&... outs) {
  const bool forms_q = mode != "r", is_complete = mode == "complete";
  if (a.dim() < 2 || (forms_q && !is_complete && mode != "reduced")) return route.pass_on();
  const int64_t rows = a.size(-2), cols = a.size(-1), order = std::min(rows, cols);
  const int64_t inner = is_complete ? rows : order;
  const auto fits = [&](const Device& share) {
    return fits_in_chunks(rows, is_complete ? rows : cols, share);
  };
  const auto work = [&](const Tensor& q, const Tensor& r) {
    if (inner == cols) return factor_tall(a, forms_q ? q : Tensor(), r);
    factor({first_columns(a, order), forms_q ? q : new_matrices(a, rows, order), r, forms_q,
            a.slice(-1, order), r.slice(-1, order)});
    if (inner > order) r.slice(-2, order).zero_();
  };
  return route_results(
      route, {a},
      {forms_q ? ResultShape::matrices(a, rows, inner) : ResultShape{{0}},
       ResultShape::matrices(a, inner, cols)},
      [&] { return judge(Decomposition::kQr, a, fits); }, work, outs...);
}

using TwoOuts = std::tuple<Tensor&, Tensor&>;

TwoOuts geqrf(const Route<TwoOuts>& route, const Tensor& a, Tensor& out, Tensor& out_taus) {
  if (a.dim() < 2) return route.pass_on();
  const int64_t rows = a.size(-2), cols = a.size(-1), order = std::min(rows, cols);
  const auto fits = [&](const Device& share) { return rows <= most_qr_rows(share); };
  const auto work = [&](const Tensor& both, const Tensor& taus) {
    const Tensor v = first_columns(both, order), r = new_matrices(a, order, order);
    factor({first_columns(a, order), v, r, false, a.slice(-1, order), both.slice(-1, order), taus});
    copy_part(r.mT(), first_rows(v, order).mT(), Part::kLower);
  };
  return route_results(
      route, {a}, {ResultShape::matrices(a, rows, cols), ResultShape::like(a, {order})},
      [&] { return judge(Decomposition::kReflectors, a, fits); }, work, out, out_taus);
}

// x has b's shape. Its first rows get the solution, and the rows that are returned have the norms
// of the residuals.
Tensor solve_overdetermined(const Tensor& a, const Tensor& b, const Tensor& x, bool checks_rank) {
  const int64_t rows = a.size(-2), cols = a.size(-1);
  if (rows > most_rows_for(a)) {  // the R of both is a small problem with the same answers
    const int64_t order = cols + b.size(-1);
    const Tensor r = new_matrices(a, order, order);
    factor_tall(at::cat({a, b}, -1), {}, r);
    return solve_overdetermined(first_columns(r, cols), r.slice(-1, cols), first_rows(x, order),
                                checks_rank);
  }
  const Tensor r = new_matrices(a, cols, cols);
  factor({a, new_matrices(a, rows, cols), r, false, b, x});
  if (checks_rank) {
    const auto [is_zero, first] = r.diagonal(0, -2, -1).eq(0).max(-1);
    torch_private::raise_if_failed(first.add(1).mul_(is_zero).to(at::kInt).flatten(),
                                   "torch.linalg.lstsq", false);
  }
  run(solve, r, first_rows(x, cols), true, false);
  return x.slice(-2, cols);
}

using FourOuts = std::tuple<Tensor&, Tensor&, Tensor&, Tensor&>;

// The driver "gels", which is CUDA's only one, gives neither a rank nor singular values.
FourOuts lstsq(const Route<FourOuts>& route, const Tensor& a, const Tensor& b,
               std::optional<double>, std::optional<std::string_view> driver, Tensor& solution,
               Tensor& residuals, Tensor& rank, Tensor& values) {
  if (a.dim() < 2 || b.dim() < 1) return route.pass_on();
  const int64_t rows = a.size(-2), cols = a.size(-1);
  const bool is_vector = b.sizes() == a.sizes().slice(0, a.dim() - 1);
  const int64_t sides = is_vector ? 1 : b.size(-1);
  const c10::DimVector b_sizes = ResultShape::like(a, {rows, sides}).sizes;
  const auto judge_call = [&]() -> Reason {
    const ResultShape none{{0}};
    const c10::Device device = a.device();
    if (a.scalar_type() != at::kFloat || b.scalar_type() != at::kFloat) return kNotFloat32;
    if (driver.value_or(a.is_cuda() ? "gels" : "") != "gels") return "the driver is not 'gels'";
    if (!is_vector && (b.dim() != a.dim() || !at::is_expandable_to(b.sizes(), b_sizes))) {
      return "the right-hand sides have another batch than the matrices";
    }
    const ResultShape x =
        is_vector ? ResultShape::like(a, {cols}) : ResultShape::like(a, {cols, sides});
    if (b.device() != device || b.size(is_vector ? -1 : -2) != rows || !x.suits(solution, device) ||
        !(rows > cols ? ResultShape::like(a, {sides}) : none).suits(residuals, device) ||
        !ResultShape{{0}, at::kLong}.suits(rank, device) || !none.suits(values, device)) {
      return kUnusual;
    }
    if (sides == 0 || sides > INT32_MAX) return kEmptyOrHuge;
    // On ill-conditioned input, torch's solution is nearer to the shortest than one from our QR.
    if (rows < cols) return "the system has more unknowns than equations";
    return judge(Decomposition::kLeastSquares, a,
                 [&](const Device& share) { return fits_in_chunks(rows, cols + sides, share); });
  };
  const auto work = [&] {
    const Tensor all_b = (is_vector ? b.unsqueeze(-1) : b).expand(b_sizes);
    const Tensor room = new_matrices(a, rows, sides);  // as in torch
    const bool torch_checks = Matrices{count_matrices(a), rows, cols}.suits_cublas();
    const Tensor rest = solve_overdetermined(a, all_b, room, torch_checks);
    if (rows > cols) at::sum_out(residuals, rest.square_(), -2);
    const Tensor x = is_vector ? first_rows(room, cols).squeeze(-1) : first_rows(room, cols);
    solution.numel() > 0 ? solution.copy_(x) : solution.set_(x);
    return FourOuts(solution, residuals, rank, values);
  };
  return route(judge_call, work, is_any_alias({solution, residuals}, {a, b}));
}

}  // namespace
}  // namespace linalg

void override_qr() {
  static const Line factors{"qr"}, reflectors{"geqrf"}, solutions{"lstsq"};
  override_op("linalg_qr", factors, linalg::qr<std::tuple<Tensor, Tensor>>);
  override_op("linalg_qr.out", factors, linalg::qr<linalg::TwoOuts, Tensor, Tensor>);
  override_op("geqrf.a", reflectors, linalg::geqrf);
  override_op("linalg_lstsq.out", solutions, linalg::lstsq);
}

}  // namespace sgemm
