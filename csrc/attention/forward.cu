// Forward. A warpgroup owns 64 queries, and K and V pass by. The softmax is kept relative to the
// largest logit so far, and the totals fade whenever that rises.
#include "attention/dropout.cuh"
#include "attention/logits.cuh"
#include "ptx/exponential.cuh"
#include "tile/lanes.cuh"
#include "tile/warp_sum.cuh"

namespace sgemm::attention {
namespace {

template <int kSize>
auto shape_for() {
  if constexpr (kSize == 32) return Shape<32, 1, 4, 4>{};
  if constexpr (kSize == 64) return Shape<64, 1, 2, 4>{};
  if constexpr (kSize == 128) return Shape<128, 3, 4, 1>{};
  if constexpr (kSize == 256) return Shape<256, 1, 2, 1>{};
}

template <class S>
using Forward = Pipeline<S, Owns::kQueries, 1>;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// For a thread's two rows.
class RunningSoftmax {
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
  __device__ __forceinline__ Softmax finish(int row) const {
    const float sum = sum_over_warp<4>(sum_[row]);
    return {finite_peak(row), sum == 0 ? 0 : 1 / sum};
  }

 private:
  __device__ __forceinline__ float finite_peak(int row) const {
    return peak_[row] == -INFINITY ? 0 : peak_[row];
  }

  float peak_[2] = {-INFINITY, -INFINITY}, sum_[2] = {};  // the sum of this lane's columns
};

// The guard may refuse a head only in backward, so plain heads find their softmax and their result
// again. Backward's logits must be those of its softmax, bit for bit, or a large one would ruin its
// weight. And unless G . out comes from the same weights, an offset in K does not cancel in dQ.
// The whole warp calls it.
template <int kSize>
__device__ __forceinline__ void write_notes(const Workspace& w, int head, int tile, int row,
                                            Softmax softmax, Totals<kSize>& totals,
                                            const Destination& out) {
  Tokens<kSize>& g = w.g.at<kSize>(head, tile);
  const int token = totals.first_row() + 8 * row;
  float g_times_out = 0;
  totals.for_each([&](float x, int its_row, int col) {
    if (its_row != row || token >= out.rows) return;
    const auto& eight = g.entries.plain[col / 8][g.entries.plain_slot(token)];
    g_times_out = fmaf(eight.at[totals.first_col() + col % 8], x * out.factor[row], g_times_out);
  });
  g_times_out = sum_over_warp<4>(g_times_out);
  if (totals.first_col() > 0 || token >= out.rows) return;
  w.q.at<kSize>(head, tile).notes.extra[token] = softmax.peak;
  g.notes.unit[token] = softmax.inverse_sum;
  g.notes.extra[token] = g_times_out * softmax.inverse_sum;
}

template <class Products, class S>
__device__ __forceinline__ void attend(const Pass& pass, Forward<S>& pipeline) {
  const Problem& p = pass.p;
  const bool is_for_backward = Products::kIsPlain && pass.w.is_for_backward();
  const RowNotes queries = pipeline.own_notes(0);
  RunningSoftmax softmax;
  Totals<S::kSize> totals = {};
  pipeline.for_each_step([&](Step step) {
    Scores scores;
    Logits<Products, Owns::kQueries> logits;
    const auto& keys = pipeline.take();
    logits.start(scores, pipeline.own(0), keys.entries);
    Kept kept;
    if (p.dropout.seed) kept = Kept::draw<Owns::kQueries>(p, step.at);
    logits.finish(scores, pass, step, queries, keys.notes);
    pipeline.template release<0>();
    softmax.add(scores);
    if (p.dropout.seed) kept.drop_others(scores);

    const auto& values = pipeline.take();
    const auto passing = pipeline.template passing<1>(values, step.at, p.v, p.value_size);
    Products::template add_weighted<false>(totals, scores, passing, [&] {
      if (__all_sync(~0u, softmax.fade[0] == 1 && softmax.fade[1] == 1)) return;
      totals.for_each([&](float& x, int row, int) { x *= softmax.fade[row]; });
      totals.reach[0] *= softmax.fade[0], totals.reach[1] *= softmax.fade[1];
    });
    pipeline.template release<1>();
  });

  const int head = pipeline.head(), first_query = pipeline.tile() * kTile;
  Destination out{pipeline.own_matrix_of(p.out).from(0, first_query, 0), p.queries - first_query,
                  p.value_size};
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Softmax result = softmax.finish(row);
    out.factor[row] = result.inverse_sum * scale_of_kept(p) / Products::kExcess;
    const int token = totals.first_row() + 8 * row;
    if (is_for_backward) {
      write_notes(pass.w, head, pipeline.tile(), row, result, totals, out);
    } else if (p.softmax && totals.first_col() == 0 && token < out.rows && !Products::kRepeats) {
      p.softmax[int64_t{head} * p.queries + first_query + token] = result;
    }
  }
  if (!is_for_backward) pipeline.template deliver<Products, 1>(totals, out);
}

#endif  // sm_90a

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    forward(const __grid_constant__ Pass pass) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Forward<S> pipeline(pass);
  if (pass.w.is_for_backward() && !pipeline.is_plain()) return;
  pipeline.start_loading();
  if (pipeline.is_plain()) return attend<Plain<S>>(pass, pipeline);
  attend<Halves<S>>(pass, pipeline);
  if (pipeline.rewinds()) attend<Repair<S>>(pass, pipeline);
#endif
}

}  // namespace

void launch_weighted_sums(const Problem& p, const Workspace& w, const Context& context) {
  with_padded_size(p, [&](auto size) {
    using S = decltype(shape_for<size>());
    const auto schedule =
        Schedule::of(S{}, Owns::kQueries, p, {0, p.batch * p.heads, 0, p.queries}, context.device);
    launch(forward<S>, Forward<S>::grid_for(schedule), context,
           {p, w, schedule, {w.q}, {w.k, w.v}, false});
  });
}

}  // namespace sgemm::attention
