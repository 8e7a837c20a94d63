// Chooses the variant, and launches its kernels.
#include "attention/decoding.h"
#include "attention/short_heads.h"
#include "attention/workspace.h"

namespace sgemm::attention {

Variant variant_for(const Problem& p, const Device& device) {
  if (p.packing.is_on()) return Variant::kTiled;
  if (has_short_heads(p, device)) return Variant::kShortHeads;
  return is_for_decoding(p) ? Variant::kDecoding : Variant::kTiled;
}

Needs needs_of(const Problem& p, const Device& device) {
  return variant_for(p, device) == Variant::kTiled ? kNeedsOfTiled : Needs{};
}

size_t workspace_bytes(const Problem& p, Direction direction, const Device& device) {
  const Variant variant = variant_for(p, device);
  if (variant == Variant::kShortHeads) return 0;
  if (variant == Variant::kDecoding) return slice_keys(p, device, {}).bytes;
  return lay_out_workspace(p, direction, {}).bytes;
}

void launch_forward(const Problem& p, const Context& context) {
  const Variant variant = variant_for(p, context.device);
  if (variant == Variant::kShortHeads) return launch_short_forward(p, context);
  if (variant == Variant::kDecoding) return launch_decoding(p, context);
  const Workspace w = lay_out_workspace(p, Direction::kForward, {context.workspace});
  launch_split(p, {}, w, context);
  launch_tiled_forward(p, w, context);
}

void launch_backward_split(const Problem& p, const Gradients& gradients, const Context& context) {
  if (variant_for(p, context.device) != Variant::kTiled) return;
  const Workspace w = lay_out_workspace(p, Direction::kBackward, {context.workspace});
  launch_split(p, gradients.out, w, context);
  launch_coarse_softmaxes(p, w, context);
}

void launch_query_gradients(const Problem& p, const Gradients& gradients, const Window& window,
                            const Context& context) {
  variant_for(p, context.device) == Variant::kTiled
      ? launch_tiled_query_gradients(p, gradients, window, context)
      : launch_short_backward(p, gradients, window, context);
}

void launch_key_gradients(const Problem& p, const Gradients& gradients, const Context& context) {
  if (variant_for(p, context.device) == Variant::kTiled && (gradients.k.data || gradients.v.data))
    launch_tiled_key_gradients(p, gradients, context);
}

}  // namespace sgemm::attention
