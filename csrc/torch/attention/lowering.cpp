#include "torch/attention/lowering.h"

#include <ATen/ops/empty.h>

#include <cmath>
#include <limits>

#include "torch/common/workspace.h"

namespace sgemm {
namespace {

using attention::Heads;
using Step = AttentionLaunch::Step;

constexpr int kMostInt = std::numeric_limits<int>::max();

// `dim` counts from the end.
int64_t size_of(const Tensor& x, int64_t dim) {
  return !x.defined() || dim < -x.dim() ? 1 : x.size(dim);
}

template <class T>
Heads<T> strides_of(const Tensor& x) {
  return {nullptr, stride_of(x, -4), stride_of(x, -3), stride_of(x, -2), stride_of(x, -1)};
}

template <class T>
T* data_of(const Tensor& x) {
  // Reading through a mutable pointer would copy a tensor that is copied on write.
  return x.defined() ? static_cast<T*>(const_cast<void*>(x.const_data_ptr())) : nullptr;
}

template <class T>
Heads<T> heads_of(const Tensor& x) {
  Heads<T> heads = strides_of<T>(x);
  heads.data = data_of<T>(x);
  return heads;
}

// All of a dimension that broadcasts.
Tensor narrowed(const Tensor& x, int64_t dim, int64_t first, int64_t count) {
  return size_of(x, dim) == 1 ? x : x.narrow(dim, first, count);
}

// Without a problem, any GPU that the build has code for will do.
void check_device(const Tensor& x, const attention::Problem* p = nullptr) {
  TORCH_CHECK(can_run({}, x.device()), "sgemm._attention: got tensors on ", x.device(),
              ", but takes them on a GPU that this build has code for");
  const Device& gpu = backend().facts(x.device());
  const Needs needs = p ? needs_of(*p, gpu) : Needs{};
  TORCH_CHECK(gpu.meets(needs), "sgemm._attention: this call cannot run here, because ",
              gpu.has(needs.features) ? "a block has too little shared memory"
                                      : gpu.why_lacks(needs.features));
}

// Those of the last four dimensions.
attention::Problem sizes_of(const Tensor& q, const Tensor& k, const Tensor& v) {
  const auto size = [](const Tensor& x, int64_t dim) { return at_most(x.size(dim), kMostInt); };
  return {size(q, -4), size(q, -3), size(k, -3), size(q, -2),
          size(k, -2), size(q, -1), size(v, -1)};
}

attention::Dropout dropout_of(double probability, const Tensor& seed, const Tensor& offset) {
  const auto counter = [&](const Tensor& x) -> attention::Counter {
    if (probability == 0 || !x.defined()) return {};
    const int64_t* number = x.const_data_ptr<int64_t>();
    return x.is_cpu() ? attention::Counter{static_cast<uint64_t>(*number)}
                      : attention::Counter{0, number};
  };
  return {static_cast<float>(probability), counter(seed), counter(offset)};
}

void add_packing(attention::Problem& p, const AttentionInputs& x, const AttentionOptions& options) {
  if (!x.query_starts.defined()) return;
  p.batch = x.query_starts.numel() - 1;
  p.packing = {data_of<int>(x.query_starts), data_of<int>(x.key_starts), options.aligns_ends};
}

// Whether its rows, through all heads, are evenly spaced and each is contiguous.
bool has_one_pitch(const Tensor& x) {
  return x.stride(-1) == 1 &&
         batch_stride_of(x, x.sizes()).value_or(-1) ==
             (x.numel() == x.size(-2) * x.size(-1) ? 0 : x.size(-2) * x.stride(-2));
}

// Some of a call's batch entries and heads: views of its tensors, or undefined.
struct AttentionPart {
  Tensor q, k, v, mask, out, log_sums, grad, dq, dk, dv, dmask;
  int64_t first_head = 0;  // its row-major index in the whole call, for dropout

  // Of a batch dimension, or of the heads of K and V with the query heads that share them.
  AttentionPart narrow(int64_t dim, int64_t first, int64_t count, int64_t heads_per_index) const {
    const int64_t group = q.size(dim) / k.size(dim);
    AttentionPart part = *this;
    for (Tensor* x : {&part.k, &part.v, &part.dk, &part.dv}) *x = narrowed(*x, dim, first, count);
    for (Tensor* x :
         {&part.q, &part.mask, &part.out, &part.log_sums, &part.grad, &part.dq, &part.dmask}) {
      *x = narrowed(*x, dim, first * group, count * group);
    }
    part.first_head += first * group * heads_per_index;
    return part;
  }

  void swap_dims(int64_t one, int64_t other) {
    for (Tensor* x : {&q, &k, &v, &mask, &out, &log_sums, &grad, &dq, &dk, &dv, &dmask}) {
      if (x->defined()) *x = x->transpose(one, other);
    }
  }
};

class Lowering {
 public:
  Lowering(AttentionPart whole, const AttentionInputs& inputs, const AttentionOptions& options)
      : dropout_(dropout_of(options.dropout_p, inputs.seed, inputs.offset)),
        inputs_(inputs),
        options_(options),
        is_backward_(whole.grad.defined()),
        whole_(std::move(whole)) {}

  void run() {
    const Tensor &q = whole_.q, &k = whole_.k;
    TORCH_CHECK(std::max({q.size(-3), q.size(-2), k.size(-2)}) <= kMostInt,
                "sgemm._attention: got 2^31 or more heads or tokens, but takes fewer");
    if (q.numel() == 0 || k.numel() == 0) return fill_with_zeros();  // a length from data
    const int64_t logits = q.numel() / q.size(-1) * k.size(-2);
    sums_logits_ = whole_.dmask.defined() && whole_.dmask.numel() != logits;
    if (sums_logits_) whole_.dmask.zero_();

    heads_apart_.assign(q.dim() - 2, 1);
    for (int64_t dim = q.dim() - 4; dim >= 0; --dim) {
      heads_apart_[dim] = heads_apart_[dim + 1] * q.size(dim + 1);
    }
    // A Problem has one batch dimension. It gets the longest, and the others are loops.
    const int64_t last = q.dim() - 4;
    const auto sizes = q.sizes().slice(0, last + 1);
    const int64_t longest =
        last - (std::max_element(sizes.rbegin(), sizes.rend()) - sizes.rbegin());
    if (longest != last) {
      whole_.swap_dims(longest, last);
      std::swap(heads_apart_[longest], heads_apart_[last]);
    }
    loop_from(0, whole_);
  }

 private:
  void fill_with_zeros() const {
    for (const Tensor* x : {&whole_.dq, &whole_.dk, &whole_.dv, &whole_.dmask}) {
      if (x->defined()) x->zero_();
    }
    if (!is_backward_) whole_.out.zero_();
  }

  void loop_from(int64_t dim, const AttentionPart& part) const {
    if (dim == part.q.dim() - 4) return fit_and_launch(part);
    for (int64_t index = 0; index < part.q.size(dim); ++index) {
      loop_from(dim + 1, part.narrow(dim - part.q.dim(), index, 1, heads_apart_[dim]));
    }
  }

  // Down to one KV head.
  void fit_and_launch(const AttentionPart& whole) const {
    const auto run = [&](const AttentionPart& part, Need need) { return launch(part, need); };
    run_in_parts(whole, run, [&](const AttentionPart& part) {
      const int64_t dim = part.k.size(-4) > 1 ? -4 : -3, size = part.k.size(dim);
      const int64_t apart = heads_apart_.end()[dim + 2], half = size / 2;
      return size == 1 ? std::nullopt
                       : std::optional(std::array{part.narrow(dim, 0, half, apart),
                                                  part.narrow(dim, half, size - half, apart)});
    });
  }

  // False if it has too many heads, or there is no room for its workspace.
  bool launch(const AttentionPart& part, Need need) const {
    if (part.q.size(-4) * part.q.size(-3) > kMostInt) return false;
    const attention::Problem problem = problem_of(part);
    check_device(part.q, &problem);
    AttentionLaunch launch{is_backward_ ? Step::kBackwardSplit : Step::kForward,
                           problem,
                           {heads_of<const float>(part.grad), heads_of<float>(part.dq),
                            heads_of<float>(part.dk), heads_of<float>(part.dv)}};
    Tensor logits;
    Stream stream({&part.q, &part.k, &part.v, &part.mask, &part.out, &part.log_sums, &part.grad,
                   &part.dq, &part.dk, &part.dv, &part.dmask, &logits, &inputs_.query_starts,
                   &inputs_.key_starts});

    const bool needs_logits = part.dmask.defined() && (sums_logits_ || !has_one_pitch(part.dmask));
    const auto window = needs_logits ? largest_window(problem) : std::array<int64_t, 3>{};
    const int64_t logit_count = window[0] * window[1] * window[2] * problem.keys;
    const size_t workspace_bytes = *stream.workspace_bytes(launch);
    // A window's sum may be half as large as the window, and a little more for its own scratch.
    const size_t bytes = workspace_bytes + 2 * logit_count * sizeof(float);
    const bool has_room = find_room(bytes, part.q.device(), need, [&] {
      stream.reserve(workspace_bytes, Need::kAnyway);
      if (needs_logits) logits = at::empty({logit_count}, part.q.options());
    });
    if (!has_room) return false;

    stream.launch(launch);
    if (!is_backward_) return true;
    launch.step = Step::kQueryGradients;
    if (needs_logits) {
      launch_windows(stream, launch, window, logits, part.dmask);
    } else {
      launch.window = {0,
                       problem.batch * problem.heads,
                       0,
                       problem.queries,
                       data_of<float>(part.dmask),
                       part.dmask.defined() ? part.dmask.stride(-2) : 0};
      stream.launch(launch);
    }
    launch.step = Step::kKeyGradients;
    stream.launch(launch);
    return true;
  }

  attention::Problem problem_of(const AttentionPart& part) const {
    attention::Problem p = sizes_of(part.q, part.k, part.v);
    p.q = heads_of<const float>(part.q);
    p.k = heads_of<const float>(part.k);
    p.v = heads_of<const float>(part.v);
    if (part.mask.defined() && part.mask.is_floating_point()) {
      p.bias = heads_of<const float>(part.mask);
    } else {
      p.allowed = heads_of<const uint8_t>(part.mask);
    }
    p.out = heads_of<float>(part.out);
    p.log_sums = heads_of<float>(part.log_sums);
    p.kept_log_sums = part.log_sums.defined() ? part.log_sums.size(-2) : 0;
    p.scale = options_.scale.value_or(1 / std::sqrt(p.head_size));
    p.is_causal = options_.is_causal;
    p.dropout = dropout_;
    p.dropout.first_head = part.first_head, p.dropout.heads_per_batch = heads_apart_.end()[-2];
    add_packing(p, inputs_, options_);
    return p;
  }

  // Batch entries, heads and queries: whole entries, or whole heads of one, or tiles of one head.
  static std::array<int64_t, 3> largest_window(const attention::Problem& p) {
    const int64_t rows = scratch_left() / 8 / sizeof(float) / p.keys;
    const int64_t tiles = std::max<int64_t>(rows / attention::kTile, 1);
    const int64_t entries = std::clamp<int64_t>(rows / p.queries / p.heads, 1, p.batch);
    return {ceil_div(p.batch, ceil_div(p.batch, entries)),  // a small last one would idle the GPU
            std::clamp<int64_t>(rows / p.queries, 1, p.heads),
            rows >= p.queries ? p.queries : at_most(tiles * attention::kTile, p.queries)};
  }

  // The windows follow each other in one stream, so the mask's gradient is summed in a fixed order.
  void launch_windows(const Stream& stream, AttentionLaunch launch,
                      const std::array<int64_t, 3>& most, const Tensor& buffer,
                      const Tensor& dmask) const {
    const attention::Problem& p = launch.problem;
    for (int64_t entry = 0; entry < p.batch; entry += most[0]) {
      for (int64_t head = 0; head < p.heads; head += most[1]) {
        for (int64_t query = 0; query < p.queries; query += most[2]) {
          const int entries = std::min(most[0], p.batch - entry);
          const int heads = std::min(most[1], p.heads - head);
          const int queries = std::min(most[2], p.queries - query);
          launch.window = {static_cast<int>(entry * p.heads + head),
                           entries * heads,
                           static_cast<int>(query),
                           queries,
                           buffer.mutable_data_ptr<float>(),
                           p.keys};
          stream.launch(launch);

          const Tensor target = narrowed(
              narrowed(narrowed(dmask, -4, entry, entries), -3, head, heads), -2, query, queries);
          const Tensor logits = buffer.narrow(0, 0, int64_t{entries} * heads * queries * p.keys)
                                    .view({entries, heads, queries, p.keys});
          const Tensor sum = logits.sum_to_size(target.sizes().slice(target.dim() - 4));
          sums_logits_ ? target.add_(sum) : target.copy_(sum);
        }
      }
    }
  }

  attention::Dropout dropout_;
  const AttentionInputs& inputs_;
  const AttentionOptions& options_;
  bool is_backward_;
  AttentionPart whole_;
  bool sums_logits_ = false;   // the mask is broadcast, and wants its gradient
  at::DimVector heads_apart_;  // how many heads apart in each batch dimension, and in the heads
};

}  // namespace

attention::Problem problem_for_estimates(const AttentionInputs& x, const AttentionOptions& options,
                                         bool has_backward) {
  attention::Problem p = sizes_of(x.q, x.k, x.v);
  p.batch =
      at_most(c10::multiply_integers(x.q.sizes().slice(0, x.q.dim() - 3)), kMostInt / p.heads);
  p.is_causal = options.is_causal;
  p.dropout.probability = options.dropout_p;
  p.kept_log_sums = has_backward ? p.queries : 0;
  static const float any_bias = 0;  // a traced mask has no address
  if (x.mask.defined()) p.bias.data = &any_bias;
  add_packing(p, x, options);
  return p;
}

void run_attention(const AttentionInputs& x, const AttentionOptions& options, const Tensor& out,
                   const Tensor& log_sums) {
  Lowering({x.q, x.k, x.v, x.mask, out, log_sums}, x, options).run();
}

void run_attention_backward(const AttentionInputs& x, const AttentionOptions& options,
                            const Tensor& out, const Tensor& log_sums, const Tensor& grad,
                            const ForEachInput<Tensor>& grads) {
  Lowering({x.q, x.k, x.v, x.mask, out, log_sums, grad, grads[0], grads[1], grads[2], grads[3]}, x,
           options)
      .run();
}

void run_dropout_mask(const Tensor& seed, double dropout_p, const Tensor& kept) {
  if (kept.numel() == 0) return;
  const Tensor heads = kept.view({-1, kept.size(-2), kept.size(-1)});
  check_device(seed);
  const Stream stream({&kept});
  for (int64_t first = 0; first < heads.size(0); first += kMostInt) {
    attention::Problem p{};
    p.batch = 1;
    p.heads = p.kv_heads = at_most(heads.size(0) - first, kMostInt);
    p.queries = heads.size(1);
    p.keys = heads.size(2);
    p.dropout = dropout_of(dropout_p, seed, {});
    p.dropout.first_head = first;
    AttentionLaunch launch{Step::kDropoutMask, p};
    launch.kept = data_of<uint8_t>(heads[first]);
    stream.launch(launch);
  }
}

}  // namespace sgemm
