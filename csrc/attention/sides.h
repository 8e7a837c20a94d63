// Where each head's tokens lie, in the user's tensors and in the workspace. Plain C++.
#pragma once

#include "attention/attention.h"

namespace sgemm::attention {

// The queries or the keys of one head. The tiles of a batch entry's next head follow its own.
struct Span {
  int first_token, tokens;
  unsigned first_tile;
  int tiles;
};

// All the queries, or all the keys. Each head's tokens are cut into runs of one length, which are
// numbered through the heads and the batch.
//
// Only the GPU knows the lengths of packed sequences. So each gets the numbers from
// (start / length + its index) * heads on. That needs no prefix sum, and leaves at most one run of
// each head spare.
struct Side {
  const int* starts;  // null unless they are packed
  int batch, heads, tokens;

  struct Run {
    int batch, head, index;  // in its head
    bool is_spare;
  };

  int64_t runs(int length) const {
    return heads *
           (starts ? int64_t{batch} + tokens / length : int64_t{batch} * ceil_div(tokens, length));
  }

  SGEMM_HOST_DEVICE Span span(unsigned entry, unsigned head) const {
    const unsigned first = starts ? start_of(entry) : 0, count = length_of(entry);
    const unsigned tiles = ceil_div(count, kTile);
    const unsigned earlier = starts ? first / kTile + entry : entry * tiles;
    return {int(first), int(count), earlier * heads + head * tiles, int(tiles)};
  }

  SGEMM_HOST_DEVICE Run find(unsigned run, unsigned length) const {
    if (!starts) {
      const unsigned runs = ceil_div(tokens, length), head = run / runs;
      return {int(head / heads), int(head % heads), int(run % runs), false};
    }
    const auto first_run = [&](unsigned entry) {
      return (start_of(entry) / length + entry) * heads;
    };
    unsigned entry = 0;
    for (unsigned count = batch; count > 1; count -= count / 2) {
      if (first_run(entry + count / 2) <= run) entry += count / 2;
    }
    const unsigned runs = ceil_div(length_of(entry), length), inside = run - first_run(entry);
    if (inside >= runs * heads) return {0, 0, 0, true};
    return {int(entry), int(inside / runs), int(inside % runs), false};
  }

  // Whatever the starts hold, nothing outside the tensors and the workspace is touched.
  SGEMM_HOST_DEVICE unsigned start_of(unsigned entry) const {
    const unsigned start = starts[entry];
    return start < unsigned(tokens) ? start : tokens;
  }
  SGEMM_HOST_DEVICE unsigned length_of(unsigned entry) const {
    if (!starts) return tokens;
    const unsigned first = start_of(entry), end = start_of(entry + 1);
    return end > first ? end - first : 0;
  }
};

SGEMM_HOST_DEVICE Side queries_of(const Problem& p) {
  return {p.packing.query_starts, p.batch, p.heads, p.queries};
}
SGEMM_HOST_DEVICE Side keys_of(const Problem& p) {
  return {p.packing.key_starts, p.batch, p.kv_heads, p.keys};
}

// What meets in one head.
struct Sequence {
  Span queries, keys;
  int shift;  // under a causal mask, query i sees keys 0 to i + shift
};

}  // namespace sgemm::attention
