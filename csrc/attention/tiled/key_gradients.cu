// The pass of backward.cuh that owns keys.
#include "attention/tiled/backward.cuh"

namespace sgemm::attention {

void launch_tiled_key_gradients(const Problem& p, const Gradients& gradients,
                                const Context& context) {
  const BackwardArguments to{
      gradients.out, gradients.k, gradients.v, {0, p.batch * p.kv_heads, 0, p.keys}};
  with_shape<Yields::kKeyGradient>(p, context.device, [&](auto shape) {
    using OfValues = typename decltype(shape)::template For<Yields::kValueGradient>;
    if constexpr (OfValues::kGroups == 0) {
      launch_backward<Owns::kKeys, kOfBoth>(shape, p, to, context);
    } else {
      launch_backward<Owns::kKeys, kOfOwn>(shape, p, to, context);
      launch_backward<Owns::kKeys, kOfValues>(OfValues{}, p, to, context);
    }
  });
}

}  // namespace sgemm::attention
