// The start of backward, and the pass of backward.cuh that owns keys.
#include "attention/backward.cuh"

namespace sgemm::attention {
namespace {

template <int kSize>
auto shape_for() {
  if constexpr (kSize == 32) return Shape<32, 1, 4, 3>{};
  if constexpr (kSize == 64) return Shape<64, 1, 4, 2>{};
  if constexpr (kSize == 128) return Shape<128, 2, 3, 1>{};
}

}  // namespace

void launch_key_gradients(const Problem& p, const Gradients& gradients, const Context& context) {
  if (has_short_heads(p)) {
    if (gradients.q.data || !(gradients.k.data || gradients.v.data)) return;
    return launch_short_backward(p, gradients, {0, p.batch * p.heads}, nullptr, context);
  }
  const Workspace w = lay_out_workspace(p, Direction::kBackward, {context.workspace});
  launch_survey_mask(p, w, context);
  launch_split(p, gradients.out, w, context);
  launch_weighted_sums(p, w, context);
  if (!gradients.k.data && !gradients.v.data) return;
  const BackwardArguments to{
      gradients.out, gradients.k, gradients.v, nullptr, {0, p.batch * p.kv_heads, 0, p.keys}};
  with_padded_size(p, [&](auto size) {
    if constexpr (size < 256) {
      launch_backward<Owns::kKeys, kOfBoth>(shape_for<size>(), p, to, context);
    } else {  // the registers hold only one of the totals
      launch_backward<Owns::kKeys, kOfOwn>(Shape<size, 1, 1, 1>{}, p, to, context);
      launch_backward<Owns::kKeys, kOfValues>(Shape<size, 1, 2, 1>{}, p, to, context);
    }
  });
}

}  // namespace sgemm::attention
