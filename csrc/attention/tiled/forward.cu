// Forward. A warpgroup owns 64 queries, and K and V pass by. The online softmax is relative to the
// largest logit so far, and the totals fade whenever that rises.
#include "attention/dropout.cuh"
#include "attention/log_sum.cuh"
#include "attention/tiled/logits.cuh"
#include "kit/lanes.cuh"
#include "kit/warp_sum.cuh"
#include "ptx/exponential.cuh"

namespace sgemm::attention {
namespace {

template <class S>
using Forward = Pipeline<S, 1>;

// For a thread's two rows.
class OnlineSoftmax {
 public:
  float fade[2];  // what the last tile did to the weights before it

  // Turns the logits into weights, which are not yet divided by their sum.
  __device__ __forceinline__ void add(Scores& scores) {
    float peak[2] = {peak_[0], peak_[1]}, sum[2] = {};
    scores.for_each([&](float x, int row, int) { peak[row] = fmaxf(peak[row], x); });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float earlier = peak_[row];
      peak_[row] = most_of_four_lanes(peak[row]);
      peak[row] = finite_peak(row);
      fade[row] = flushed_exp(earlier - peak[row]);
    }
    scores.for_each([&](float& x, int row, int) { sum[row] += x = flushed_exp(x - peak[row]); });
#pragma unroll
    for (int row = 0; row < 2; ++row) sum_[row] = fmaf(sum_[row], fade[row], sum[row]);
  }

  // The whole warp calls it.
  __device__ __forceinline__ float sum(int row) const { return sum_over_warp<4>(sum_[row]); }

  __device__ __forceinline__ float finite_peak(int row) const {
    return peak_[row] == -INFINITY ? 0 : peak_[row];
  }

 private:
  float peak_[2] = {-INFINITY, -INFINITY}, sum_[2] = {};  // the sum of this lane's columns
};

// In backward it finds the softmax alone.
template <class Products, bool kIsForBackward, class S>
__device__ __forceinline__ void attend(const Pass& pass, Forward<S>& pipeline) {
  const Problem& p = pass.p;
  const RowNotes queries = pipeline.own_notes(0);
  OnlineSoftmax softmax;
  Totals<S::kSize> totals = {};
  pipeline.for_each_step([&](auto step) {
    Scores scores;
    Logits<Products, Owns::kQueries> logits;
    const auto& keys = pipeline.template take<0>();
    logits.start(scores, pipeline.own(0), keys.entries);
    Kept<Owns::kQueries> kept;
    if (!kIsForBackward && p.dropout.is_on()) kept.draw(p, step.at());
    logits.finish(scores, pass, step, queries, keys.notes);
    pipeline.template release<0>();
    softmax.add(scores);
    if (p.dropout.is_on()) kept.drop_others(scores);

    const auto& values = pipeline.template take<1>();
    if constexpr (!kIsForBackward) {
      const auto passing = pipeline.template passing<1>(values, step.at(), p.v, p.value_size);
      Products::template add_weighted<false>(totals, scores, passing, [&] {
        if (__all_sync(~0u, softmax.fade[0] == 1 && softmax.fade[1] == 1)) return;
        totals.for_each([&](float& x, int row, int) { x *= softmax.fade[row]; });
        totals.reach[0] *= softmax.fade[0], totals.reach[1] *= softmax.fade[1];
      });
    }
    pipeline.template release<1>();
  });

  Destination out{pipeline.rows_of(p.out), pipeline.rows(), p.value_size};
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float peak = softmax.finite_peak(row), sum = softmax.sum(row);
    out.factor[row] = (sum == 0 ? 0 : 1 / sum) * scale_of_kept(p) / Products::kExcess;
    out.loss[row] = sum == 1 ? 0 : pipeline.loss_of_weighted();  // a lone term loses nothing
    const int token = totals.first_row() + 8 * row;
    if (totals.first_col() > 0 || Products::kRepeats) continue;
    if (!kIsForBackward) {
      const Task& task = pipeline.task();
      keep_log_sum(p, p.log_sums.of(task.batch, task.head), pipeline.tile() * kTile + token,
                   task.sequence.queries.tokens, peak, sum);
    } else if (token < out.rows) {
      const float log_sum = log_sum_of(peak, sum);
      pass.w.q.template at<S::kSize>(pipeline.stored_tile()).notes.extra[token] =
          is_coarse(log_sum) ? peak : log_sum;
    }
  }
  if (!kIsForBackward) pipeline.template deliver<Products, 1>(totals, out);
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    forward(const __grid_constant__ Pass pass) {
  if constexpr (S::kIsCompiled) {
    Forward<S> pipeline(pass);
    if (pipeline.is_spare()) return;
    pipeline.start_loading();
    if (pipeline.is_plain()) return attend<Plain<S>, false>(pass, pipeline);
    attend<Halves<S>, false>(pass, pipeline);
    if (pipeline.rewinds_if(pipeline.has_failed_audit())) attend<Repair<S>, false>(pass, pipeline);
  }
}

// There is seldom anything to do, so one wave of blocks takes all the work.
template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    find_coarse_softmaxes(const __grid_constant__ Pass pass) {
  if constexpr (S::kIsCompiled) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    unsigned verdicts = 0;
#pragma unroll 4
    for (int head = threadIdx.x; head < pass.p.batch * pass.p.kv_heads; head += S::kThreads)
      verdicts |= pass.w.verdicts[head];
    if (!__syncthreads_or(verdicts & kIsCoarse)) return;

    for (int64_t block = pass.schedule.blocks - 1 - blockIdx.x; block >= 0; block -= gridDim.x) {
      Forward<S> pipeline(pass, block);
      const RowNotes notes = pipeline.own_notes(0);
      const bool needs_it = is_coarse(notes.extra[0]) || is_coarse(notes.extra[1]);
      if (__syncthreads_or(pipeline.has_tile() && needs_it)) {
        pipeline.start_loading();
        pipeline.is_plain() ? attend<Plain<S>, true>(pass, pipeline)
                            : attend<Halves<S>, true>(pass, pipeline);
      }
      pipeline.end();
    }
  }
}

template <class S>
Pass pass_of(const Problem& p, const Workspace& w, const Device& device) {
  const auto schedule = Schedule::of<S>(p, {0, p.batch * p.heads, 0, p.queries}, device);
  return {p, w, schedule, Losses(p, device), {w.q}, {w.k, w.v}, false};
}

}  // namespace

void launch_tiled_forward(const Problem& p, const Workspace& w, const Context& context) {
  with_shape<Yields::kResult>(p, context.device, [&](auto shape) {
    using S = decltype(shape);
    const Pass pass = pass_of<S>(p, w, context.device);
    launch(forward<S>, Forward<S>::grid_of(pass.schedule.blocks), context, pass);
  });
}

void launch_coarse_softmaxes(const Problem& p, const Workspace& w, const Context& context) {
  with_shape<Yields::kResult>(p, context.device, [&](auto shape) {
    using S = decltype(shape);
    const Pass pass = pass_of<S>(p, w, context.device);
    const int64_t blocks = at_most(pass.schedule.blocks, S::kResident * context.device.sm_count);
    launch(find_coarse_softmaxes<S>, Forward<S>::grid_of(blocks), context, pass);
  });
}

}  // namespace sgemm::attention
