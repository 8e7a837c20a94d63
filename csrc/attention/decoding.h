// How decoding, a way forward for a few queries, shares out its work. Plain C++, for the cost model
// too.
#pragma once

#include <algorithm>
#include <cmath>

#include "attention/workspace.h"

namespace sgemm::attention {

struct SliceSoftmax {
  float peak, sum;
};

struct Slicing {
  static constexpr int kRows = 4;  // of a warp
  static constexpr int kWarps = 4, kResident = 3;
  static constexpr int kFloatsInStep = 1024;  // of K

  int group, rows, row_sets;  // of each head of K
  int keys, slices, slice_keys;
  int64_t warps;
  SliceSoftmax* softmaxes;  // heads x queries x slices
  float* totals;            // the same, x value_size
  size_t bytes;
};

inline Slicing slice_keys(const Problem& p, const Device& device, Arena arena) {
  // Longer slices would make long sums, and shorter ones too much to merge.
  constexpr int kUsualKeys = 64, kMostKeys = 512, kWaves = 4;
  constexpr double kMergesInStep = 16;  // take as long
  Slicing s;
  s.group = p.heads / p.kv_heads, s.rows = s.group * p.queries;
  s.row_sets = ceil_div(s.rows, s.kRows);
  s.keys = p.is_causal ? std::min(p.keys, p.queries) : p.keys;
  const int64_t teams = int64_t{p.batch} * p.kv_heads * s.row_sets;
  const int64_t wave = s.kWarps * s.kResident * device.sm_count;
  s.slice_keys = round_up(at_most(teams * s.keys / (kWaves * wave) + 1, kMostKeys), kUsualKeys);
  // A call within one wave waits for a warp's steps and then for the merge, so it balances the two.
  const int step_keys = s.kFloatsInStep / padded_size(p);
  const int balanced = step_keys * std::ceil(std::sqrt(s.keys / (kMergesInStep * step_keys)));
  if (balanced < kUsualKeys && teams * ceil_div(s.keys, balanced) <= wave) s.slice_keys = balanced;
  s.slices = ceil_div(s.keys, s.slice_keys);
  s.warps = teams * s.slices;
  const int64_t count = int64_t{p.batch} * p.heads * p.queries * s.slices;
  s.softmaxes = arena.take<SliceSoftmax>(count);
  s.totals = arena.take<float>(count * p.value_size);
  s.bytes = arena.bytes;
  return s;
}

// Each set of rows reads K and V again. The other way reads them once for each head of Q, after a
// split pass that costs about four sets.
inline bool is_for_decoding(const Problem& p) {
  const int64_t group = p.heads / p.kv_heads;
  return !p.kept_log_sums && !p.dropout.is_on() &&
         group * p.queries <= Slicing::kRows * (4 + group);
}

void launch_decoding(const Problem& p, const Context& context);

}  // namespace sgemm::attention
