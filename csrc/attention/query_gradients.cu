// The pass of backward.cuh that owns queries.
#include "attention/backward.cuh"

namespace sgemm::attention {
namespace {

template <int kSize>
auto shape_for() {
  if constexpr (kSize == 32) return Shape<32, 1, 4, 3>{};
  if constexpr (kSize == 64) return Shape<64, 1, 2, 3>{};
  if constexpr (kSize == 128) return Shape<128, 2, 3, 1>{};
  if constexpr (kSize == 256) return Shape<256, 1, 1, 1>{};
}

}  // namespace

void launch_query_gradients(const Problem& p, const Gradients& gradients, Window window,
                            float* logits, const Context& context) {
  if (!gradients.q.data && !logits) return;
  if (has_short_heads(p)) {  // one launch finds all the gradients that are still wanted
    return launch_short_backward(p, gradients.q.data ? gradients : Gradients{gradients.out}, window,
                                 logits, context);
  }
  with_padded_size(p, [&](auto size) {
    launch_backward<Owns::kQueries, kOfOwn>(
        shape_for<size>(), p, {gradients.out, gradients.q, {}, logits, window}, context);
  });
}

}  // namespace sgemm::attention
