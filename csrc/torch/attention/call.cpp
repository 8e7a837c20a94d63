#include "torch/attention/call.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/randint.h>

#include <limits>

#include "plan/costs/choices.h"
#include "torch/attention/lowering.h"
#include "torch/attention/unfused.h"
#include "torch/common/backend.h"
#include "torch/common/torch_private.h"

namespace sgemm {
namespace {

using c10::SymInt;

constexpr const char* kGot = "sgemm.scaled_dot_product_attention: got ";
constexpr Reason kHeadSize = "a head size is over 256";
// The kernels round sizes up to whole tiles in an int.
constexpr int kLargestSize = std::numeric_limits<int>::max() - (1 << 16);

// `dim` counts from the end.
SymInt sym_size_of(const Tensor& x, int64_t dim) { return dim < -x.dim() ? 1 : x.sym_size(dim); }

std::optional<SymInt> broadcast(const SymInt& x, const SymInt& y) {
  if (known_equal(x, 1)) return y;
  return known_equal(y, 1) || expect_equal(x, y) ? std::optional(x) : std::nullopt;
}

bool divides(const SymInt& part, const SymInt& whole) {
  return known_equal(part, whole) || (!known_equal(part, 0) && known_equal(whole % part, 0));
}

Tensor with_rank(Tensor x, int64_t rank) {
  while (x.dim() < rank) x = x.unsqueeze(0);
  return x;
}

// A view, unless it has several heads and needs more.
Tensor with_sizes(const Tensor& operand, c10::SymDimVector sizes, const SymInt& heads) {
  Tensor x = with_rank(operand, sizes.size() + 3);
  if (!known_equal(x.sym_size(-3), 1)) x = repeat_heads(x, heads);
  sizes.append({heads, x.sym_size(-2), x.sym_size(-1)});
  const bool has_them = std::equal(sizes.begin(), sizes.end(), x.sym_sizes().begin(), known_equal);
  return has_them ? x : x.expand_symint(sizes);
}

bool has_static_sizes(const AttentionInputs& x) {
  using torch_private::has_static_sizes;
  return has_static_sizes(x.q) && has_static_sizes(x.k) && has_static_sizes(x.v) &&
         has_static_sizes(x.mask);
}

// A launch takes one batch dimension. Where the others would make many launches, this joins them,
// unless that would repeat a mask that is larger than its operands.
void fold_batch(AttentionInputs& x) {
  const at::DimVector batch(x.q.sizes().slice(0, x.q.dim() - 3));
  const int64_t entries = c10::multiply_integers(batch);
  const int64_t launches = entries / *std::max_element(batch.begin(), batch.end());
  if (!folding_batch_pays(launches, /*repeated_logits=*/0)) return;
  if (x.mask.defined()) {
    at::DimVector sizes(x.mask.sizes());
    const int64_t masks = c10::multiply_integers(sizes.begin(), sizes.end() - 3);
    const bool repeats = masks > 1 && masks < entries;
    if (repeats && !folding_batch_pays(launches, x.mask.size(-2) * x.mask.size(-1))) return;
    if (repeats) std::copy(batch.begin(), batch.end(), sizes.begin());
    x.mask = x.mask.expand(sizes).flatten(0, -4);
  }
  for (Tensor* operand : {&x.q, &x.k, &x.v}) *operand = operand->flatten(0, -4);
}

}  // namespace

c10::SmallVector<const Tensor*, 4> AttentionArguments::tensors() const {
  c10::SmallVector<const Tensor*, 4> all{&query, &key, &value};
  if (mask) all.push_back(&*mask);
  return all;
}

bool AttentionArguments::are_dense() const {
  const auto all = tensors();
  return std::all_of(all.begin(), all.end(), [](const Tensor* x) {
    return x->defined() && !x->is_nested() && x->layout() == at::kStrided;
  });
}

bool AttentionArguments::need_gradients() const {
  const auto all = tensors();
  return at::GradMode::is_enabled() &&
         std::any_of(all.begin(), all.end(), std::mem_fn(&Tensor::requires_grad));
}

AttentionCall::AttentionCall(const AttentionArguments& arguments) : arguments_(arguments) {
  const double p = arguments.dropout_p;
  TORCH_CHECK(p >= 0 && p <= 1, kGot, "dropout_p=", p, ", but takes a probability from 0 to 1");
  check_tensors();
  find_sizes();
  if (arguments.mask) check_mask();
}

void AttentionCall::check_tensors() const {
  const Tensor &q = arguments_.query, &k = arguments_.key, &v = arguments_.value;
  TORCH_CHECK(q.dtype() == k.dtype() && q.dtype() == v.dtype() && q.is_floating_point(), kGot,
              "a query, key and value of dtypes ", q.dtype(), ", ", k.dtype(), " and ", v.dtype(),
              ", but takes one floating-point dtype");
  for (const Tensor* x : arguments_.tensors()) {
    TORCH_CHECK(x->device() == q.device(), kGot, "tensors on ", q.device(), " and ", x->device(),
                ", but takes them on one device");
  }
}

void AttentionCall::find_sizes() {
  const Tensor &q = arguments_.query, &k = arguments_.key, &v = arguments_.value;
  const auto require = [&](bool holds, const char* what) {
    TORCH_CHECK(holds, kGot, "a query, key and value of shapes ", q.sym_sizes(), ", ",
                k.sym_sizes(), " and ", v.sym_sizes(), ", but takes ", what);
  };
  const auto [least_rank, most_rank] = std::minmax({q.dim(), k.dim(), v.dim()});
  rank_ = most_rank;
  require(least_rank >= 2, "at least 2 dimensions");
  require(expect_equal(q.sym_size(-1), k.sym_size(-1)), "a query and a key of one head size");
  require(expect_equal(k.sym_size(-2), v.sym_size(-2)), "a key and a value of one length");

  const auto common_size = [&](int64_t dim, const char* what) {
    std::optional<SymInt> size = broadcast(sym_size_of(q, dim), sym_size_of(k, dim));
    if (size) size = broadcast(*size, sym_size_of(v, dim));
    require(size.has_value(), what);
    return *size;
  };
  for (int64_t dim = -std::max<int64_t>(rank_, 4); dim < -3; ++dim) {
    batch_sizes_.push_back(common_size(dim, "batch dimensions that broadcast"));
  }
  const SymInt k_heads = sym_size_of(k, -3), v_heads = sym_size_of(v, -3);
  if (arguments_.enable_gqa) {
    require(least_rank >= 3, "a dimension of heads with enable_gqa=True");
    heads_ = q.sym_size(-3);
    require(divides(k_heads, heads_) && divides(v_heads, heads_),
            "numbers of key and value heads that divide the query's");
  } else {
    heads_ = common_size(-3, "numbers of heads that broadcast, unless enable_gqa=True");
  }
  kv_heads_ = divides(v_heads, k_heads) ? k_heads : divides(k_heads, v_heads) ? v_heads : heads_;
}

void AttentionCall::check_mask() const {
  const Tensor &q = arguments_.query, &k = arguments_.key, &mask = *arguments_.mask;
  const at::ScalarType dtype = mask.scalar_type();
  TORCH_CHECK(dtype == at::kBool || dtype == at::kFloat || dtype == q.scalar_type(), kGot,
              "an attn_mask of dtype ", mask.dtype(), ", but takes bool, float32 or the query's");
  c10::SymDimVector logits;
  for (int64_t dim = -std::max(q.dim(), k.dim()); dim < -2; ++dim) {
    logits.push_back(known_equal(sym_size_of(q, dim), 1) ? sym_size_of(k, dim)
                                                         : sym_size_of(q, dim));
  }
  logits.append({q.sym_size(-2), k.sym_size(-2)});
  bool fits = mask.dim() <= static_cast<int64_t>(logits.size());
  for (int64_t dim = -mask.dim(); fits && dim < 0; ++dim) {
    fits =
        known_equal(mask.sym_size(dim), 1) || expect_equal(mask.sym_size(dim), logits.end()[dim]);
  }
  TORCH_CHECK(fits, kGot, "an attn_mask of shape ", mask.sym_sizes(),
              ", but takes one that broadcasts to ", c10::SymIntArrayRef(logits));
}

Reason coverage_of(const Tensor& q, const Tensor& k, const Tensor& v) {
  if (q.scalar_type() != at::kFloat) return kNotFloat32;
  for (const Tensor* x : {&q, &k, &v}) {
    if (!TORCH_GUARD_OR_FALSE(x->sym_size(-1).sym_le(attention::kMostHeadSize))) {
      return kHeadSize;
    }
    if (known_equal(x->sym_numel(), 0)) return kEmptyOrHuge;
  }
  // A guard on a dynamic length would narrow the range that the user has declared.
  for (const SymInt& size :
       {sym_size_of(q, -3), sym_size_of(k, -3), q.sym_size(-2), k.sym_size(-2)}) {
    if (size.maybe_as_int() > kLargestSize) return kEmptyOrHuge;
  }
  return kTaken;
}

Reason coverage_under_enable(const Tensor& q, const Tensor& k, const Tensor& v) {
  if (q.scalar_type() != at::kFloat) return kNotFloat32;
  if (!is_served(q.device())) return kOtherGpu;
  const Reason reason = judge_gpu(backend().facts(q.device()));
  return reason ? reason : coverage_of(q, k, v);
}

Reason judge_speed(const attention::Problem& p, bool torch_fuses, c10::Device device) {
  const Device& facts = backend().facts(device);
  if (const Reason reason = judge_gpu(facts, needs_of(p, facts))) return reason;
  const bool wins = backend().decide(Decision::kTake, beats_torch(p, torch_fuses, facts));
  return wins ? kTaken : why_lost(Op::kAttention, facts);
}

AttentionInputs AttentionCall::broadcast_inputs() const {
  const AttentionArguments& a = arguments_;
  AttentionInputs inputs{with_sizes(a.query, batch_sizes_, heads_),
                         with_sizes(a.key, batch_sizes_, kv_heads_),
                         with_sizes(a.value, batch_sizes_, kv_heads_)};
  if (a.mask) inputs.mask = with_rank(*a.mask, inputs.q.dim());
  return inputs;
}

bool AttentionCall::runs_on_its_device() const {
  const AttentionArguments& a = arguments_;
  const c10::Device device = a.query.device();
  if (can_run(attention::kNeedsOfTiled, device)) return true;
  if (!is_served(device)) return false;
  if (!has_static_sizes({a.query, a.key, a.value, or_undefined(a.mask)})) {
    // torch cannot trace a length that depends on data, but run() can, with products.
    const bool has_lengths = a.query.sym_size(-2).has_hint() && a.key.sym_size(-2).has_hint();
    return !has_lengths && can_run({}, device);
  }
  // A transform or a traced graph may ask for gradients later.
  bool has_backward = a.need_gradients();
  for (const Tensor* x : a.tensors()) has_backward |= !torch_private::is_eager(*x);
  const AttentionOptions options{a.dropout_p, a.is_causal};
  const attention::Problem p = problem_for_estimates(broadcast_inputs(), options, has_backward);
  return can_run(needs_of(p, backend().facts(device)), device);
}

bool AttentionCall::beats_unfused_torch() const {
  const AttentionArguments& a = arguments_;
  const attention::Problem p =
      problem_for_estimates(broadcast_inputs(), {a.dropout_p, a.is_causal}, a.need_gradients());
  return judge_speed(p, /*torch_fuses=*/false, a.query.device()) == kTaken;
}

Tensor AttentionCall::run(bool tokens_first) const {
  const AttentionArguments& a = arguments_;
  AttentionInputs inputs = broadcast_inputs();
  AttentionOptions options{0, a.is_causal, a.scale};
  const bool drops_all = static_cast<float>(a.dropout_p) == 1;
  if (a.dropout_p > 0 && !drops_all) {
    // As a tensor from torch's generator, it is right under checkpoints, compilers and graphs.
    constexpr int64_t kSeeds = int64_t{1} << 62;
    inputs.seed = at::randint(kSeeds, {1}, a.query.options().dtype(at::kLong));
    options.dropout_p = a.dropout_p;
  }
  bool is_unfused = !can_run(attention::kNeedsOfTiled, a.query.device());  // if sizes are unknown
  if (has_static_sizes(inputs)) {
    fold_batch(inputs);
    const attention::Problem p = problem_for_estimates(inputs, options, a.need_gradients());
    is_unfused = backend().decide(
        Decision::kUnfuse, attention::is_faster_unfused(p, backend().facts(a.query.device())));
  }
  Tensor out = is_unfused ? unfused_attention(inputs, options)
                          : std::get<0>(call_attention(inputs, options, {tokens_first, false}));
  if (is_unfused && tokens_first) out = out.transpose(-3, -2).contiguous().transpose(-3, -2);
  if (out.dim() < rank_) out = out.unflatten_symint(0, batch_sizes_);
  while (out.dim() > rank_) out = out.squeeze(0);
  return drops_all ? out.mul(0) : out;
}

}  // namespace sgemm
