// A step's masked logits, which every pass finds in the same way and to the same bits.
#pragma once

#include "attention/tiled/pipeline.cuh"

namespace sgemm::attention {

template <class Products, Owns kOwns>
struct Logits : Products::template Product<kOwns, kLogitRun> {
  // All but one of the factors are powers of two, so their order changes no bit.
  template <class Step>
  __device__ __forceinline__ void finish(Scores& scores, const Pass& pass, Step step,
                                         const RowNotes& own, const Notes& passing) {
    Products::template Product<kOwns, kLogitRun>::finish(scores);
    const float scale =
        (Products::kIsPlain ? pass.p.scale : pass.losses.restored_scale) / Products::kExcess;
    const float factor[2] = {own.unit[0] * scale, own.unit[1] * scale};
    scores.for_each([&](float& x, int row, int col) {
      x = __fmul_rn(x * of_column(passing.unit, col), factor[row]);
    });
    if (step.coverage == Coverage::kMixed) {
      apply_masks<kOwns, Products::kIsPlain>(scores, pass.p, pass.w, step.sequence(), step.at());
    }
  }
};

}  // namespace sgemm::attention
