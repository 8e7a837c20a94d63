#include "torch/products/forms.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include "torch/common/overlap.h"

// Every message has one shape: "sgemm.mm: got ..., but takes ...".
#define SGEMM_CHECK(condition, op, ...) TORCH_CHECK(condition, "sgemm.", op, ": got ", __VA_ARGS__)

namespace sgemm {
namespace {

constexpr Form kForms[] = {{"linear", Shapes::kLinear},   {"matmul", Shapes::kAny},
                           {"mm", Shapes::kTwoMatrices},  {"addmm", Shapes::kTwoMatrices},
                           {"bmm", Shapes::kTwoBatches},  {"baddbmm", Shapes::kTwoBatches},
                           {"mv", Shapes::kMatrixVector}, {"addmv", Shapes::kMatrixVector}};

bool is_one(const c10::SymInt& size) { return known_equal(size, 1); }

// What the form takes, if these are not it; otherwise null.
const char* wanted_ranks(Shapes shapes, int64_t a, int64_t b) {
  switch (shapes) {
    case Shapes::kMatrices:
      return a >= 2 && b >= 2 ? nullptr : "tensors of at least 2 dimensions";
    case Shapes::kTwoMatrices:
      return a == 2 && b == 2 ? nullptr : "two 2-D tensors";
    case Shapes::kTwoBatches:
      return a == 3 && b == 3 ? nullptr : "two 3-D tensors";
    case Shapes::kMatrixVector:
      return a == 2 && b == 1 ? nullptr : "a 2-D and a 1-D tensor";
    case Shapes::kLinear:
      return a >= 1 && (b == 1 || b == 2) ? nullptr
                                          : "an input of at least 1-D and a 1-D or 2-D weight";
    default:
      return a >= 1 && b >= 1 ? nullptr : "tensors of at least 1 dimension";
  }
}

c10::SymDimVector result_sizes(const Form& form, const Tensor& a, const Tensor& b) {
  const c10::SymIntArrayRef x = a.sym_sizes(), y = b.sym_sizes();
  const auto require = [&](bool holds, const char* wanted) {
    SGEMM_CHECK(holds, form.name, "shapes ", x, " and ", y, ", but takes ", wanted);
  };
  const char* ranks = wanted_ranks(form.shapes, a.dim(), b.dim());
  require(!ranks, ranks);
  const bool k_is_last = form.shapes == Shapes::kLinear || b.dim() == 1;
  require(expect_equal(x.back(), y.end()[k_is_last ? -1 : -2]), "equal inner sizes");
  if (form.shapes == Shapes::kTwoBatches) require(expect_equal(x[0], y[0]), "equal batch sizes");

  c10::SymDimVector sizes;
  for (int64_t dim = -std::max(a.dim(), b.dim()); dim < -2; ++dim) {
    const c10::SymInt in_a = dim < -a.dim() ? 1 : x.end()[dim];
    const c10::SymInt in_b = dim < -b.dim() ? 1 : y.end()[dim];
    require(is_one(in_a) || is_one(in_b) || expect_equal(in_a, in_b), "batch sizes that broadcast");
    sizes.push_back(is_one(in_a) ? in_b : in_a);
  }
  if (a.dim() > 1) sizes.push_back(x.end()[-2]);
  if (b.dim() > 1) sizes.push_back(y.end()[k_is_last ? -2 : -1]);
  return sizes;
}

bool broadcasts_to(c10::SymIntArrayRef from, c10::SymIntArrayRef to) {
  return from.size() <= to.size() &&
         std::equal(from.rbegin(), from.rend(), to.rbegin(),
                    [](const auto& x, const auto& y) { return is_one(x) || expect_equal(x, y); });
}

std::string dtype_name(const Tensor& x) {
  return "torch." + std::string(c10::getDtypeNames(x.scalar_type()).first);
}

// What `out` will cover of the storage that it has now.
Tensor reach_when_resized(const Tensor& out, int64_t entries) {
  const int64_t stored = out.storage().nbytes() / out.element_size();
  return out.as_strided({std::clamp<int64_t>(stored - out.storage_offset(), 0, entries)}, {1});
}

}  // namespace

const Form& find_form(std::string_view name) {
  for (const Form& form : kForms) {
    if (form.name == name) return form;
  }
  TORCH_CHECK_VALUE(false, "sgemm has no product named '", name, "'");
}

Choice parse_kernel(const Form& form, std::string_view kernel) {
  const std::optional<Choice> choice = parse_choice(kernel);
  TORCH_CHECK_VALUE(choice, "sgemm.", form.name, ": got kernel='", kernel,
                    "', but takes one of: ", choice_names());
  return *choice;
}

void check_operand(std::string_view op, const Tensor& x) {
  SGEMM_CHECK(x.defined(), op, "None, but takes a tensor");
  SGEMM_CHECK(!x.is_nested(), op, "a nested tensor, but takes dense ones");
  SGEMM_CHECK(x.layout() == at::kStrided, op, "a tensor of layout ", x.layout(),
              ", but takes dense (strided) ones");
  SGEMM_CHECK(x.scalar_type() == at::kFloat || x.scalar_type() == at::kComplexFloat, op,
              dtype_name(x), ", but takes torch.float32 or torch.complex64");
}

void check_alike(std::string_view op, const Tensor& x, const Tensor& y) {
  check_operand(op, y);
  SGEMM_CHECK(x.scalar_type() == y.scalar_type(), op, dtype_name(x), " and ", dtype_name(y),
              ", but takes tensors of one dtype");
  SGEMM_CHECK(x.device() == y.device(), op, "tensors on ", x.device(), " and ", y.device(),
              ", but takes tensors on one device");
}

Call::Call(const Form& form, Product operands, Unsqueeze* unsqueeze)
    : form_(form), product_(std::move(operands)), unsqueeze_(unsqueeze) {
  auto& [a, b, c, alpha, beta, activation] = product_;
  check_operand(form.name, a);
  check_alike(form.name, a, b);
  sizes_ = result_sizes(form, a, b);
  if (c.defined()) {
    check_alike(form.name, a, c);
    SGEMM_CHECK(broadcasts_to(c.sym_sizes(), sizes_), form.name, "an addend of shape ",
                c.sym_sizes(), ", but takes one that broadcasts to ", sizes());
  }
  SGEMM_CHECK(a.is_complex() || !(alpha.isComplex() || beta.isComplex()), form.name,
              "a complex alpha or beta, but takes real ones with real tensors");

  a_is_vector_ = a.dim() == 1;
  b_is_vector_ = b.dim() == 1;
  if (a_is_vector_) a = unsqueeze(a, 0);
  if (b_is_vector_) {
    b = unsqueeze(b, 1);
    if (c.defined()) c = unsqueeze(c, -1);
  } else if (form.shapes == Shapes::kLinear) {
    b = b.t();
  }
}

int64_t Call::entries() const { return c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(sizes())); }

// As in torch.matmul, the caller gets a tensor of its own and not a view.
Tensor Call::without_vector_dims(Tensor matrices) const {
  return a_is_vector_ || b_is_vector_ ? torch_private::reshape_as_new(matrices, sizes_) : matrices;
}

Tensor Call::with_vector_dims(Tensor result) const {
  if (b_is_vector_) result = unsqueeze_(result, -1);
  return a_is_vector_ ? unsqueeze_(result, -2) : result;
}

Tensor Call::run(Choice choice) const {
  if (!a_is_vector_ && !b_is_vector_ && !product_.a.is_meta()) {
    return multiply(product_, C10_AS_INTARRAYREF_SLOW(sizes()), choice);
  }
  Tensor result = at::empty_symint(sizes_, product_.a.options());
  if (!result.is_meta()) multiply_into(product_, with_vector_dims(result), choice);
  return result;
}

void Call::check_no_overlap(const Tensor& out) const {
  SGEMM_CHECK(!overlap(out, product_.a) && !overlap(out, product_.b), form_.name,
              "an output that overlaps a factor of the product, but takes one with memory of its "
              "own (it may be the addend)");
}

void Call::run_into(const Tensor& out, Choice choice) const {
  const at::AutoDispatchBelowADInplaceOrView guard;
  check_alike(form_.name, product_.a, out);
  if (out.is_meta()) {
    out.resize__symint(sizes_);
    return;
  }
  stop_sharing(out);
  if (out.sym_sizes() == sizes()) {
    check_no_overlap(out);
    SGEMM_CHECK(!overlaps_itself(out), form_.name, "an output with strides ", out.strides(),
                ", whose elements overlap, but takes one with an address for each");
    return multiply_into(product_, with_vector_dims(out), choice);
  }
  SGEMM_CHECK(!out.is_same(product_.a) && !out.is_same(product_.b), form_.name,
              "an output that is a factor too, but takes one that overlaps neither");
  check_no_overlap(reach_when_resized(out, entries()));
  if (out.numel() > 0) {
    TORCH_WARN("An output with one or more elements was resized from ", out.sizes(), " to ",
               sizes(), ". torch deprecates this; resize it to zero elements first.");
  }
  Product product = product_;
  if (product.c.defined() && out.is_alias_of(product.c)) product.c = product.c.clone();
  multiply_into(product, with_vector_dims(out.resize__symint(sizes_)), choice);
}

}  // namespace sgemm
