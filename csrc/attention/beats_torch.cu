// Chooses between us and torch. The constants are microseconds on Hopper, fitted to the times of
// `python -m benchmarks.attention sweep`, which also tests the choice.
#include "attention/workspace.h"

namespace sgemm::attention {
namespace {

// Tokens count in tiles, and channels in 64s. A whole call is shared among the SMs, but one block's
// walk along the other side's tokens is not.
struct Sizes {
  double heads, kv_heads;  // for each SM
  int64_t queries, keys, seen_keys;
  double seen_share;  // of queries x seen_keys
  int size;
  bool has_mask, needs_gradients;
};

double our_time(const Sizes& s, int padded_size) {
  const double rows = ceil_div(s.queries, kTile), cols = ceil_div(s.seen_keys, kTile);
  const double of_queries = s.heads * rows, of_keys = s.kv_heads * ceil_div(s.keys, kTile);
  const double steps = of_queries * cols * s.seen_share, width = padded_size / 64.;
  if (!s.needs_gradients) {
    return 14.3 + width * (2.9 * of_queries + 2.7 * of_keys + 0.61 * steps + 2 * cols);
  }
  const double walks = 3.9 * cols + 2.7 * rows * s.heads / s.kv_heads;
  return 58 + 15 * s.has_mask + width * (7.1 * of_queries + 7.3 * of_keys + 3.4 * steps + walks);
}

double fused_time(const Sizes& s) {
  const bool has_flat_tiles = s.size > 64 && !s.needs_gradients;
  const double tiles = s.heads * ceil_div(s.queries, has_flat_tiles ? 32 : 64) *
                       ceil_div(s.seen_keys, has_flat_tiles ? 128 : 64);
  const double steps = tiles * s.seen_share, width = std::max(s.size / 64., 1.);
  const double rows = s.queries / 64., cols = s.seen_keys / 64.;
  return s.needs_gradients ? 50 + width * (14 * steps + 8.8 * cols + 7.2 * rows)
                           : 13 + width * (3.25 * steps + 4.1 * cols) + 1.6 * tiles * s.has_mask;
}

double unfused_time(const Sizes& s) {
  const double rows = s.queries / 64., cols = s.keys / 64., width = s.size / 64.;
  return s.needs_gradients ? 80 + s.heads * (width * (14 * rows + 19 * cols) + 22 * rows * cols)
                           : 42 + s.heads * (width * (5.9 * rows + 8.8 * cols) + 9.3 * rows * cols);
}

int seen_keys_of(const Problem& p) { return p.is_causal ? std::min(p.keys, p.queries) : p.keys; }

Sizes sizes_of(const Problem& p, const Device& device) {
  const int keys = seen_keys_of(p);
  return {1.0 * p.batch * p.heads / device.sm_count,
          1.0 * p.batch * p.kv_heads / device.sm_count,
          p.queries,
          p.keys,
          keys,
          p.is_causal && p.queries > kTile ? 1 - 0.5 * keys / p.queries : 1,
          std::max(p.head_size, p.value_size),
          p.bias.data || p.allowed.data,
          p.kept_log_sums > 0};
}

constexpr double kMargin = 1.25;  // the estimates err by about that much

}  // namespace

bool beats_torch(const Problem& p, bool torch_fuses, const Device& device) {
  const Sizes s = sizes_of(p, device);
  const double heads = 1.0 * p.batch * p.heads;
  // With one wide query, torch's unfused products win, unless repeating K and V is most of its
  // time.
  const bool repeats_much = heads >= 32 && !s.needs_gradients;
  if (!torch_fuses && p.queries == 1 && s.size > 128 && !repeats_much) return false;
  if (has_short_heads(p)) return true;
  if (is_for_decoding(p)) {
    const bool hides_latency =
        p.queries == 1 || s.seen_keys >= 512 || (s.heads >= 1 && p.queries <= 4);
    return !torch_fuses || (hides_latency && heads * p.queries * s.seen_keys >= 1 << 12);
  }
  // In the place of torch's unfused route, we copy what backward reads.
  const double copies = !torch_fuses && s.needs_gradients ? 16 : 0;
  return (torch_fuses ? fused_time(s) : unfused_time(s)) >
         kMargin * (our_time(s, padded_size(p)) + copies);
}

bool is_faster_unfused(const Problem& p, const Device& device) {
  constexpr int kLeastKeys = 16 * kTile;
  const Sizes s = sizes_of(p, device);
  const bool leaves_sms_idle = s.heads * ceil_div(p.queries, kTile) < 1;
  return leaves_sms_idle && s.seen_keys >= kLeastKeys && !is_for_decoding(p) &&
         kMargin * unfused_time(s) < our_time(s, padded_size(p));
}

}  // namespace sgemm::attention
