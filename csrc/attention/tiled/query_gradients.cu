// The pass of backward.cuh that owns queries.
#include "attention/tiled/backward.cuh"

namespace sgemm::attention {

void launch_tiled_query_gradients(const Problem& p, const Gradients& gradients,
                                  const Window& window, const Context& context) {
  with_shape<Yields::kQueryGradient>(p, context.device, [&](auto shape) {
    launch_backward<decltype(shape)>(p, {gradients.out, gradients.q, {}, window}, context);
  });
}

}  // namespace sgemm::attention
