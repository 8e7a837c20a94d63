// A complex64 product as one real product of the same 4 M N K multiplications.
//
// The larger operand, A below, is read where it lies, as a real matrix with its parts interleaved.
// Each real and imaginary part of the result is the textbook sum, so it has the real kernels'
// error and their Inf and NaN. Gauss's three-product form has neither.
#include "torch/products/complex.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/add.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>

#include "plan/costs/choices.h"
#include "torch/common/workspace.h"
#include "torch/products/launch.h"
#include "torch/products/panels.h"

namespace sgemm {
namespace {

bool has_contiguous_rows(const Tensor& x) { return x.size(-1) <= 1 || x.stride(-1) == 1; }

bool has_contiguous_columns(const Tensor& x) { return x.size(-2) <= 1 || x.stride(-2) == 1; }

// [..., 2]: the numbers in memory, whatever the conjugate bit says.
Tensor stored_parts(const Tensor& x) { return at::view_as_real(x.is_conj() ? x.conj() : x); }

// Rows x columns complex as rows x 2 columns real. A view, if the rows are contiguous.
Tensor interleaved(const Tensor& x) { return stored_parts(x).flatten(-2); }

Tensor without_repeats(Tensor x) {
  for (int64_t dim = 0; dim < x.dim() - 2; ++dim) {
    if (x.stride(dim) == 0) x = x.slice(dim, 0, 1);
  }
  return x;
}

bool is_one_run(const Tensor& x) { return batch_stride_of(x, x.sizes()).has_value(); }

// Room for a block of 2 x 2 floats in the place of each entry.
Tensor empty_blocks(const Tensor& x) {
  at::DimVector sizes(x.sizes());
  sizes.end()[-2] *= 2, sizes.end()[-1] *= 2;
  return at::empty(sizes, x.options().dtype(at::kFloat));
}

void convert(const Tensor& x, const Tensor& blocks, float c, float t, bool makes_blocks) {
  if (x.numel() == 0 || is_listing_problems()) return;
  const int64_t rows = x.size(-2), cols = x.size(-1);
  void* data = makes_blocks ? const_cast<void*>(x.const_data_ptr()) : x.mutable_data_ptr();
  const Output entries{static_cast<float*>(data), 2 * x.stride(-2), 2 * x.stride(-1),
                       2 * *batch_stride_of(x, x.sizes())};
  Stream({&x, &blocks})
      .launch(ComplexBlocks{x.numel() / (rows * cols), rows, cols, entries,
                            blocks.mutable_data_ptr<float>(), c, t, makes_blocks});
}

// 2K x 2N real, laid out as B is: each entry x + iy becomes the block [x y; -y x]. Conjugating A
// negates the imaginary parts, which meet the second row.
Tensor as_blocks(const Tensor& b, bool conjugate_a) {
  const bool by_rows = has_contiguous_rows(b) || !has_contiguous_columns(b);
  Tensor lines = (by_rows ? b : conjugate_a ? b.mT() : b.mH()).resolve_neg();
  if (!is_one_run(lines)) lines = lines.contiguous();
  const Tensor blocks = empty_blocks(lines);
  convert(lines, blocks, lines.is_conj() ? -1 : 1, conjugate_a ? -1 : 1, /*makes_blocks=*/true);
  return by_rows ? blocks : blocks.mT();
}

// The real product, and what then makes D of its result. All of their memory is already allocated.
struct RealForm {
  Product product;
  Tensor result;
  std::function<void()> finish;
};

// A's parts alternate along K: (M x 2K) (2K x 2N) is the result, interleaved.
RealForm with_blocks(const Product& p, const Tensor& d) {
  const Tensor target = has_contiguous_rows(d) ? d : at::empty(d.sizes(), d.options());
  const Tensor c = p.c.defined() ? interleaved(p.c) : Tensor();
  return {{interleaved(p.a), as_blocks(p.b, p.a.is_conj()), c, p.alpha, p.beta},
          interleaved(target),
          [=] {
            if (!target.is_same(d)) d.copy_(target);
          }};
}

// A's parts alternate along M: (2M x K) (K x 2N) holds the four real products, which are then
// added.
RealForm with_four_products(const Product& p, const Tensor& d) {
  const Tensor a = interleaved(p.a.mT()).mT(), b = interleaved(p.b.resolve_conj());
  const bool by_rows = has_contiguous_rows(d) && d.size(-1) > 1;
  const auto as_lines = [=](const Tensor& x) { return by_rows ? x : x.mT(); };
  const Tensor lines = as_lines(d), four = empty_blocks(lines);
  const bool is_direct = !p.c.defined() && is_one_run(d);
  const Tensor sum = is_direct ? lines : at::empty(lines.sizes(), d.options());

  const auto combine = [=] {
    const float sign = p.a.is_conj() ? -1 : 1;
    convert(sum, four, by_rows ? 1 : sign, -sign, /*makes_blocks=*/false);
    if (Tensor result = stored_parts(d); p.c.defined()) {
      at::add_out(result, stored_parts(as_lines(sum)), stored_parts(p.c), p.beta);
    } else if (!is_direct) {
      lines.copy_(sum);
    }
  };
  return {{a, b, {}, p.alpha}, as_lines(four), combine};
}

bool is_real(const Scalar& scalar) { return scalar.toComplexDouble().imag() == 0; }

// Leaves `scalar` real. An imaginary part goes into `x`, together with the real one.
void make_real(Scalar& scalar, Tensor& x) {
  if (!is_real(scalar)) x = x.mul(scalar);
  scalar = is_real(scalar) ? scalar.toComplexDouble().real() : 1;
}

bool reads_addend(const Product& p) { return p.c.defined() && !equals(p.beta, 0); }

// What the choice of a route looks at.
struct Matrices {
  int64_t entries;  // without the matrices that a batch repeats
  bool contiguous_rows, contiguous_columns, is_conj = false;

  Matrices transposed() const { return {entries, contiguous_columns, contiguous_rows, is_conj}; }
};

Matrices matrices_of(const Tensor& x) {
  int64_t entries = x.size(-2) * x.size(-1);
  for (int64_t dim = 0; dim < x.dim() - 2; ++dim) entries *= x.stride(dim) == 0 ? 1 : x.size(dim);
  return {entries, has_contiguous_rows(x), has_contiguous_columns(x), x.is_conj()};
}

constexpr size_t kEntryBytes = sizeof(c10::complex<float>);

struct ComplexRoute {
  bool transposed;     // so that A is the larger operand
  bool four_products;  // and not blocks
  size_t copied_bytes;
};

ComplexRoute route_for(const Product& p, Matrices d, Choice choice) {
  Matrices a = matrices_of(p.a), b = matrices_of(p.b);
  // "invariant" must not choose by M.
  const bool may_choose = choice.policy != Policy::kInvariant;
  const bool transposed = may_choose && b.entries > a.entries + d.entries;
  if (transposed) {
    a = std::exchange(b, a.transposed()).transposed();
    d = d.transposed();
  }
  // Four products spare a copy of A, and cost passes over twice the result.
  const bool four_products =
      may_choose && !a.contiguous_rows && a.contiguous_columns && 2 * a.entries >= d.entries;

  const bool adds = reads_addend(p);
  int64_t copied = is_real(p.alpha) ? 0 : b.entries;
  if (adds && (p.c.is_conj() || !is_real(p.beta))) copied += p.c.numel();
  if (four_products) {
    copied += (b.is_conj + !b.contiguous_rows) * b.entries + (2 + adds) * d.entries;
  } else {
    const bool copies_c = adds && stride_of(p.c, transposed ? -2 : -1) != 1;
    copied += 2 * b.entries + !a.contiguous_rows * a.entries +
              (!d.contiguous_rows + copies_c) * d.entries;
  }
  return {transposed, four_products, copied * kEntryBytes};
}

RealForm real_form(Product p, Tensor d, const ComplexRoute& route) {
  p.a = without_repeats(p.a);
  p.b = without_repeats(p.b);
  if (reads_addend(p)) {
    make_real(p.beta, p.c);
    p.c = p.c.resolve_conj().expand(d.sizes());
  } else {
    p.c = Tensor();
  }
  if (route.transposed) {
    p = {p.b.mT(), p.a.mT(), p.c.defined() ? p.c.mT() : p.c, p.alpha, p.beta};
    d = d.mT();
  }
  make_real(p.alpha, p.b);
  return route.four_products ? with_four_products(p, d) : with_blocks(p, d);
}

}  // namespace

void multiply_complex(const Product& product, const Tensor& d, Choice choice) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  const torch_private::ResolveLazyViews lazy_views;
  const auto route_of = [&](const Part& part) {
    return route_for(part.product, matrices_of(part.d), choice);
  };
  const auto run = [&](const Part& part, Need need) {
    const ComplexRoute route = route_of(part);
    std::optional<RealForm> form;
    const HeldCopies held(route.copied_bytes, d.device(), need,
                          [&] { form = real_form(part.product, part.d, route); });
    if (!held) return false;
    multiply_into(form->product, form->result, choice);
    form->finish();
    return true;
  };
  run_in_parts(Part{product, d}, run, [&](const Part& whole) {
    const auto copied_bytes = [&](const Part& part) { return route_of(part).copied_bytes; };
    const Cuts cuts = choice.policy == Policy::kInvariant ? Cuts::kAllButK : Cuts::kAll;
    const bool may_cut = copied_bytes(whole) > std::min(room_for_copies(), kSmallestComplexPanel);
    return may_cut ? halves(whole, cuts, copied_bytes) : std::nullopt;
  });
}

bool is_worth_taking(const Product& p, int64_t result_entries, const Device& device) {
  const int64_t entries = matrices_of(p.a).entries + matrices_of(p.b).entries + result_entries;
  const ComplexRoute route = route_for(p, {result_entries, true, p.b.size(-1) == 1}, Choice{});
  const double terms = 1.0 * result_entries * p.a.size(-1);
  return backend().decide(Decision::kTake,
                          complex_beats_torch({terms, entries, route.copied_bytes}, device));
}

}  // namespace sgemm
