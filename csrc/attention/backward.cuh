// Backward, in two passes that are mirror images, so that no sum crosses blocks. With P the
// weights, G the result's gradient, and dS = P (G V' - G . out) that of the logits:
//   one owns queries (Q and G) while V and K pass, and adds up dQ = dS K;
//   one owns keys (K and V) while G and Q pass, and adds up dK = dS' Q and dV = P' G.
#pragma once

#include "attention/dropout.cuh"
#include "attention/logits.cuh"
#include "ptx/exponential.cuh"

namespace sgemm::attention {

// What a pass adds up: the gradient of Q or K, whichever it owns, or that of V, or both.
enum Sums { kOfOwn = 1, kOfValues = 2, kOfBoth = 3 };

struct BackwardArguments {
  Heads<const float> out_gradient;
  Heads<float> of_own, of_values;
  // For a pass that owns queries; see launch_query_gradients().
  float* of_logits;
  Window window;
};

template <class S, Owns kOwns, Sums kSums>
using Backward = Pipeline<S, kOwns, kSums & kOfOwn ? 2 : 1>;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class Products, Owns kOwns, Sums kSums, class S>
__device__ __forceinline__ void differentiate(const Pass& pass, const BackwardArguments& to,
                                              Backward<S, kOwns, kSums>& pipeline) {
  constexpr bool kByQueries = kOwns == Owns::kQueries;
  const Problem& p = pass.p;
  // "Logit" names Q or K, and "value" names G or V.
  const RowNotes own_logit = pipeline.own_notes(0);
  RowNotes own_value = pipeline.own_notes(1);
  for (float& unit : own_value.unit) unit *= scale_of_kept(p);
  Totals<S::kSize> of_own = {}, of_values = {};

  pipeline.for_each_step([&](Step step) {
    Scores weights, gradients;
    Logits<Products, kOwns> logits;
    typename Products::template Product<kOwns, kGradientRun> g_times_v;
    const Tokens<S::kSize>* logit_tile;
    const auto start_logits = [&] {
      logit_tile = &pipeline.take();
      logits.start(weights, pipeline.own(0), logit_tile->entries);
    };
    const auto& value_tile = pipeline.take();
    if constexpr (kSums & kOfOwn) {
      g_times_v.start(gradients, pipeline.own(1), value_tile.entries);
    }
    if constexpr (S::kSlots > 1) start_logits();
    Kept kept;
    if (p.dropout.seed) kept = Kept::draw<kOwns>(p, step.at);
    if constexpr (kSums & kOfOwn) {
      g_times_v.template finish<(S::kSlots > 1)>(gradients);
      Scores products = gradients;
      if (p.dropout.seed) kept.drop_others(products);
      products.for_each([&](float x, int row, int col) {
        gradients(row, col) =
            fmaf(x * of_column(value_tile.notes.unit, col), own_value.unit[row],
                 -(kByQueries ? own_value.extra[row] : of_column(value_tile.notes.extra, col)));
      });
    }
    if constexpr (kSums == kOfOwn) pipeline.template release<0>();
    if constexpr (S::kSlots == 1) start_logits();

    logits.finish(weights, pass, step, own_logit, logit_tile->notes);
    weights.for_each([&](float& x, int row, int col) {
      x = flushed_exp(
          x - (kByQueries ? own_logit.extra[row] : of_column(logit_tile->notes.extra, col)));
      if constexpr (kSums & kOfOwn) gradients(row, col) *= x;
    });
    if constexpr (kSums & kOfValues) {
      if (p.dropout.seed) kept.drop_others(weights);
      const auto passing =
          pipeline.template passing<0>(value_tile, step.at, to.out_gradient, p.value_size);
      Products::template add_weighted<false>(of_values, weights, passing, [] {});
      pipeline.template release<0>();
    }
    if constexpr (kSums & kOfOwn) {
      if (kByQueries && !Products::kRepeats && to.of_logits) {
        const int query = step.at.query_tile * kTile - to.window.first_query,
                  key = step.at.key_tile * kTile;
        const Output window{to.of_logits, p.keys, 1, int64_t{to.window.queries} * p.keys};
        gradients.store(window.from(pipeline.head() - to.window.first_head, query, key),
                        to.window.queries - query, p.keys - key,
                        {1 / Products::kExcess, 1 / Products::kExcess});
      }
      const auto passing =
          pipeline.template passing<1>(*logit_tile, step.at, kByQueries ? p.k : p.q, p.head_size);
      Products::template add_weighted<true>(of_own, gradients, passing, [] {});
    }
    pipeline.template release<1>();
  });

  const auto destination = [&](Heads<float> x, int size, float factor) -> Destination {
    const int first = pipeline.tile() * kTile;
    const int end = to.window.first_query + to.window.queries;
    factor /= Products::kExcess;
    return {pipeline.own_matrix_of(x).from(0, first, 0), end - first, size, {factor, factor}};
  };
  if (kSums & kOfOwn && to.of_own.data) {
    pipeline.template deliver<Products, 1>(of_own, destination(to.of_own, p.head_size, p.scale));
  }
  if (kSums & kOfValues && to.of_values.data) {
    pipeline.template deliver<Products, 0>(
        of_values, destination(to.of_values, p.value_size, scale_of_kept(p)));
  }
}

#endif  // sm_90a

template <class S, Owns kOwns, Sums kSums>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    backward(const __grid_constant__ Pass pass, const __grid_constant__ BackwardArguments to) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Backward<S, kOwns, kSums> pipeline(pass);
  pipeline.start_loading();
  if (pipeline.is_plain()) return differentiate<Plain<S>, kOwns, kSums, S>(pass, to, pipeline);
  differentiate<Halves<S>, kOwns, kSums, S>(pass, to, pipeline);
  if (pipeline.rewinds()) differentiate<Repair<S>, kOwns, kSums, S>(pass, to, pipeline);
#endif
}

// A window of a pass that owns keys counts those, and the heads of K.
template <Owns kOwns, Sums kSums, class S>
void launch_backward(S shape, const Problem& p, const BackwardArguments& to,
                     const Context& context) {
  const Workspace w = lay_out_workspace(p, Direction::kBackward, {context.workspace});
  const auto schedule = Schedule::of(shape, kOwns, p, to.window, context.device);
  const Pass pass = kOwns == Owns::kQueries
                        ? Pass{p, w, schedule, {w.q, w.g}, {w.v, w.k}, to.of_logits != nullptr}
                        : Pass{p, w, schedule, {w.k, w.v}, {w.g, w.q}, false};
  launch(backward<S, kOwns, kSums>, Backward<S, kOwns, kSums>::grid_for(schedule), context, pass,
         to);
}

}  // namespace sgemm::attention
