// Chooses between the three ways forward, and between us and torch.
#include "attention/workspace.h"

namespace sgemm::attention {

size_t forward_workspace_bytes(const Problem& p, const Device& device) {
  if (has_short_heads(p)) return 0;
  if (is_for_decoding(p)) return decoding_workspace_bytes(p, device);
  return lay_out_workspace(p, Direction::kForward, {}).bytes;
}

size_t backward_workspace_bytes(const Problem& p) {
  return has_short_heads(p) ? 0 : lay_out_workspace(p, Direction::kBackward, {}).bytes;
}

void launch_forward(const Problem& p, const Context& context) {
  if (has_short_heads(p)) return launch_short_forward(p, context);
  if (is_for_decoding(p)) return launch_decoding(p, context);
  const Workspace w = lay_out_workspace(p, Direction::kForward, {context.workspace});
  launch_survey_mask(p, w, context);
  launch_split(p, {}, w, context);
  launch_weighted_sums(p, w, context);
}

// `python -m benchmarks.attention sweep` is the source of these limits, and tests them. We lose
// where padding is most of a tile, where a call is all launches, and where few blocks own the keys.
bool beats_torch(const Problem& p, bool needs_gradients, const Device& device) {
  const double heads = 1.0 * p.batch * p.heads, group = p.heads / p.kv_heads;
  const int keys = p.is_causal ? std::min(p.keys, p.queries) : p.keys;
  const double logits = heads * p.queries * keys, rows = group * p.queries;
  const bool torch_is_unfused = group > 1, keys_are_many = keys >= 512;
  if (!needs_gradients && is_for_decoding(p)) {
    const bool hides_latency =
        p.queries == 1 || keys_are_many || (heads >= device.sm_count && p.queries <= 4);
    return torch_is_unfused || (hides_latency && logits >= 1 << 12);
  }

  const double key_tiles = ceil_div(int64_t{keys}, kTile);
  const double filled =
      1.0 * p.queries * keys / (round_up(int64_t{p.queries}, kTile) * key_tiles * kTile);
  if (needs_gradients) {
    const bool starves = heads / group * key_tiles < device.sm_count / 2 &&
                         rows * std::max(padded_size(p), 64) > 512.0 * std::max(keys, kTile);
    if (starves || (keys_are_many && p.queries >= 16)) return !starves;
  }
  if (torch_is_unfused) return filled >= 1. / 16;
  return filled >= 0.55 && heads * ceil_div(int64_t{p.queries}, kTile) >= 32 && logits >= 1 << 16 &&
         (needs_gradients || keys > kTile || padded_size(p) == 32);
}

}  // namespace sgemm::attention
