// Chooses between us and torch. The constants are microseconds on an H100, fitted to the times of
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
  bool needs_gradients;
};

double our_time(const Sizes& s, int padded_size) {
  const double rows = ceil_div(s.queries, kTile), cols = ceil_div(s.seen_keys, kTile);
  const double of_queries = s.heads * rows, of_keys = s.kv_heads * ceil_div(s.keys, kTile);
  const double steps = of_queries * cols * s.seen_share, width = padded_size / 64.;
  if (!s.needs_gradients) {
    return 15.5 + width * (2.8 * of_queries + 3.1 * of_keys + 0.83 * steps + 1.2 * cols);
  }
  const double walks = 3.9 * cols + 2.5 * rows * s.heads / s.kv_heads;
  return 46 + width * (6.8 * of_queries + 9.5 * of_keys + 3.2 * steps + walks);
}

double fused_time(const Sizes& s) {
  const bool is_wide = s.size > 64;  // then its tiles have other shapes
  const double rows = ceil_div(s.queries, !is_wide ? 64 : s.needs_gradients ? 128 : 32);
  const double cols = ceil_div(s.seen_keys, is_wide && !s.needs_gradients ? 128 : 64);
  const double steps = s.heads * rows * cols * s.seen_share, width = std::max(s.size / 64., 1.);
  return s.needs_gradients ? 27 + width * (15.6 * steps + 10.6 * cols + 11.3 * rows)
                           : 9 + width * (3.6 * steps + 5.3 * cols);
}

double unfused_time(const Sizes& s) {
  const double rows = s.queries / 64., cols = s.keys / 64., width = s.size / 64.;
  return s.needs_gradients ? 86 + s.heads * (width * (15.7 * rows + 18 * cols) + 26 * rows * cols)
                           : 42 + s.heads * (width * (6 * rows + 7.7 * cols) + 11 * rows * cols);
}

}  // namespace

bool beats_torch(const Problem& p, bool needs_gradients, const Device& device) {
  constexpr double kMargin = 1.25;  // the estimates err by about that much
  const double heads = 1.0 * p.batch * p.heads;
  const int keys = p.is_causal ? std::min(p.keys, p.queries) : p.keys;
  const bool torch_fuses = p.heads == p.kv_heads && (p.head_size | p.value_size) % 4 == 0;
  if (has_short_heads(p)) return true;
  if (!needs_gradients && is_for_decoding(p)) {
    const bool hides_latency =
        p.queries == 1 || keys >= 512 || (heads >= device.sm_count && p.queries <= 4);
    return !torch_fuses || (hides_latency && heads * p.queries * keys >= 1 << 12);
  }
  const Sizes sizes{heads / device.sm_count,
                    1.0 * p.batch * p.kv_heads / device.sm_count,
                    p.queries,
                    p.keys,
                    keys,
                    p.is_causal && p.queries > kTile ? 1 - 0.5 * keys / p.queries : 1,
                    std::max(p.head_size, p.value_size),
                    needs_gradients};
  return (torch_fuses ? fused_time(sizes) : unfused_time(sizes)) >
         kMargin * our_time(sizes, padded_size(p));
}

}  // namespace sgemm::attention
