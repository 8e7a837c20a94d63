// The pass of backward.cuh that owns keys.
#include "attention/tiled/backward.cuh"

namespace sgemm::attention {

void launch_tiled_key_gradients(const Problem& p, const Gradients& gradients,
                                const Context& context) {
  const BackwardArguments to{
      gradients.out, gradients.k, gradients.v, {0, p.batch * p.kv_heads, 0, p.keys}};
  with_shape<Yields::kKeyGradient>(p, context.device, [&](auto shape) {
    using S = decltype(shape);
    launch_backward<S>(p, to, context);
    if constexpr (!S::kSumsValues) launch_backward<typename S::OfValues>(p, to, context);
  });
}

}  // namespace sgemm::attention
