// Backward, in two passes that are mirror images, so that no sum crosses blocks. With P the
// weights, G the result's gradient, and dS = P (G V' - G . out) that of the logits:
//   the first owns queries (Q and G) while V and K pass, and adds up dQ = dS K;
//   the second owns keys (K and V) while G and Q pass, and adds up dK = dS' Q and dV = P' G.
#pragma once

#include "attention/dropout.cuh"
#include "attention/tiled/logits.cuh"
#include "attention/tiled/row_sums.cuh"
#include "ptx/exponential.cuh"

namespace sgemm::attention {

struct BackwardArguments {
  Heads<const float> out_gradient;
  Heads<float> of_own, of_values;
  Window window;
};

template <class S>
constexpr Use kUseOf = !S::kSumsValues                  ? Use::kInTurn
                       : !S::kSumsOwn && !S::kUsesWgmma ? Use::kReversed
                                                        : Use::kTogether;

template <class S>
using Backward = Pipeline<S, S::kSumsOwn ? 2 : 1, kUseOf<S>>;

// "Logit" names Q or K, and "value" names G or V.
struct OwnNotes {
  RowNotes logit, value;
  float inverse_sum[2] = {1, 1};  // of a query's weights
};

// Returns whether it must run again, with the notes that it has corrected.
template <class Products, class S>
__device__ __forceinline__ bool differentiate(const Pass& pass, const BackwardArguments& to,
                                              Backward<S>& pipeline, OwnNotes& own) {
  constexpr bool kByQueries = S::kOwns == Owns::kQueries;
  constexpr bool kChecksRows = kByQueries && !Products::kRepeats;
  constexpr bool kOverlaps = S::kUsesWgmma && S::kSlots > 1;  // its two products along the channels
  constexpr bool kIsReversed = kUseOf<S> == Use::kReversed;
  const Problem& p = pass.p;
  const auto factor_of = [&](int row) {
    return own.inverse_sum[row] * (scale_of_kept(p) / Products::kExcess);
  };
  Totals<S::kSize> of_own = {}, of_values = {};
  RowSums row_sums;

  pipeline.for_each_step([&](auto step) {
    [[maybe_unused]] Scores weights, gradients;
    Logits<Products, S::kOwns> logits;
    [[maybe_unused]] typename Products::template Product<S::kOwns, kGradientRun> g_times_v;
    const Tokens<S::kSize>*logit_tile, *value_tile;
    const auto start_logits = [&] {
      logit_tile = &pipeline.template take<!kIsReversed>();
      logits.start(weights, pipeline.own(0), logit_tile->entries);
    };
    if constexpr (!kIsReversed) value_tile = &pipeline.template take<0>();
    if constexpr (S::kSumsOwn) {
      g_times_v.start(gradients, pipeline.own(1), value_tile->entries);
    }
    if constexpr (kOverlaps) start_logits();
    Kept<S::kOwns> kept;
    if (p.dropout.is_on()) kept.draw(p, step.at());
    if constexpr (S::kSumsOwn) {
      g_times_v.template finish<kOverlaps>(gradients);
      Scores products = gradients;
      if (p.dropout.is_on()) kept.drop_others(products);
      products.for_each([&](float x, int row, int col) {
        gradients(row, col) =
            fmaf(x * of_column(value_tile->notes.unit, col), own.value.unit[row],
                 -(kByQueries ? own.value.extra[row] : of_column(value_tile->notes.extra, col)));
      });
    }
    if constexpr (!S::kSumsValues) pipeline.template release<0>();
    if constexpr (!kOverlaps) start_logits();

    logits.finish(weights, pass, step, own.logit, logit_tile->notes);
    weights.for_each([&](float& x, int row, int col) {
      x = flushed_exp(
          x - (kByQueries ? own.logit.extra[row] : of_column(logit_tile->notes.extra, col)));
      if constexpr (S::kSumsOwn) gradients(row, col) *= x;
    });
    if constexpr (kChecksRows) row_sums.add(weights, gradients);
    if constexpr (S::kSumsValues) {
      if (p.dropout.is_on()) kept.drop_others(weights);
      if constexpr (kIsReversed) value_tile = &pipeline.template take<1>();
      const auto passing =
          pipeline.template passing<0>(*value_tile, step.at(), to.out_gradient, p.value_size);
      Products::template add_weighted<false>(of_values, weights, passing, [] {});
      pipeline.template release<0>();
    }
    if constexpr (S::kSumsOwn) {
      if (kChecksRows && to.window.logits) {
        const TilePair at = step.at();
        const int query = at.query_tile * kTile - to.window.first_query, key = at.key_tile * kTile;
        gradients.store(to.window.logits_of(at.batch * p.heads + at.head).from(0, query, key),
                        to.window.queries - query, p.keys - key, {factor_of(0), factor_of(1)});
      }
      const auto passing =
          pipeline.template passing<1>(*logit_tile, step.at(), kByQueries ? p.k : p.q, p.head_size);
      Products::template add_weighted<true>(of_own, gradients, passing, [] {});
    }
    pipeline.template release<1>();
  });

  const int rows = pipeline.rows();
  bool is_off = false;
  if constexpr (kChecksRows) {
    const RowSums::Verdict verdict = row_sums.correct(own.value.extra, own.inverse_sum, rows);
    is_off = to.window.logits ? verdict.moves_mean || verdict.moves_sum
                              : verdict.moves_mean && to.of_own.data;
    write_query_notes<S::kSize>(pass.w, pipeline.stored_tile(), rows, own.value, own.inverse_sum);
  }
  const auto destination = [&](Heads<float> x, int size, float scale, float loss) -> Destination {
    return {pipeline.rows_of(x),
            rows,
            size,
            {scale * factor_of(0), scale * factor_of(1)},
            {loss, loss}};
  };
  if (S::kSumsOwn && to.of_own.data) {
    const float loss = pipeline.loss_of_weighted() + pass.losses.of_g_times_v;
    pipeline.template deliver<Products, 1>(of_own,
                                           destination(to.of_own, p.head_size, p.scale, loss));
  }
  if (S::kSumsValues && to.of_values.data) {
    pipeline.template deliver<Products, 0>(
        of_values, destination(to.of_values, p.value_size, 1, pipeline.loss_of_weighted()));
  }
  return is_off;
}

template <class Products, class S>
__device__ __forceinline__ void differentiate_and_check(const Pass& pass,
                                                        const BackwardArguments& to,
                                                        Backward<S>& pipeline, OwnNotes& own) {
#pragma unroll 1
  for (bool is_last = S::kOwns == Owns::kKeys;; is_last = true) {
    const bool is_off = differentiate<Products>(pass, to, pipeline, own);
    if (is_last || !pipeline.rewinds_if(is_off)) return;
  }
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    backward(const __grid_constant__ Pass pass, const __grid_constant__ BackwardArguments to) {
  if constexpr (S::kIsCompiled) {
    Backward<S> pipeline(pass);
    if (pipeline.is_spare()) return;
    pipeline.start_loading();
    OwnNotes own{pipeline.own_notes(0), pipeline.own_notes(1)};
    if (pipeline.is_plain()) {
      return differentiate_and_check<Plain<S>>(pass, to, pipeline, own);
    }
    differentiate_and_check<Halves<S>>(pass, to, pipeline, own);
    if (pipeline.rewinds_if(pipeline.has_failed_audit())) {
      differentiate<Repair<S>>(pass, to, pipeline, own);
    }
  }
}

// A window of a pass that owns keys counts those, and the heads of K.
template <class S>
void launch_backward(const Problem& p, const BackwardArguments& to, const Context& context) {
  const Workspace w = lay_out_workspace(p, Direction::kBackward, {context.workspace});
  const auto schedule = Schedule::of<S>(p, to.window, context.device);
  const Losses losses(p, context.device);
  const Pass pass =
      S::kOwns == Owns::kQueries
          ? Pass{p, w, schedule, losses, {w.q, w.g}, {w.v, w.k}, to.window.logits != nullptr}
          : Pass{p, w, schedule, losses, {w.k, w.v}, {w.g, w.q}, false};
  launch(backward<S>, Backward<S>::grid_of(schedule.blocks), context, pass, to);
}

}  // namespace sgemm::attention
