// Predicts the time of our three variants, and of torch's fused and unfused routes.
#ifndef SGEMM_WITHOUT_CUDA

#include <cmath>

#include "attention/decoding.h"
#include "attention/short_heads.h"
#include "attention/tiled/blocks.h"
#include "plan/costs/choices.h"
#include "plan/costs/products.h"

namespace sgemm::attention {
namespace {

enum Margin { kOfShortHeads, kOfDecoding, kOfNarrowTiles, kOfWideTiles };

using Terms = std::vector<Term>;

// A model for each direction and width of head. "both" is forward with backward, and has the terms
// of forward first.
std::vector<Model>& models_of(const std::string& row, const Terms& forward, const Terms& backward) {
  Terms terms{{"launches", 10}, {"mask", 9}, {"masked scores", 2}, {"queries", 4}, {"keys", 4}};
  auto& models = *new std::vector<Model>;
  for (const auto& [direction, more] : {std::pair{"/forward/", forward}, {"/both/", backward}}) {
    terms.insert(terms.end(), more.begin(), more.end());
    for (const char* size : {"64", "128", "256"})
      models.emplace_back(row + direction + size, terms);
  }
  return models;
}

// Blocks that each own some tokens, and step through those of the other side.
struct Walk {
  double blocks, steps;
  double share;        // of the steps that a causal mask leaves to the mean block
  int resident;        // blocks of an SM
  double width;        // the work of a step, where a head of 64 has about 1
  double repairs = 0;  // the chance that the whole call waits for some block to walk again
};

enum Side { kOfKeys, kOfQueries };

Terms after_walk(Side side, Terms more) {
  // clang-format off
  const Terms walks[] = {
      {{"blocks", 1}, {"steps", 1}, {"waves", 2}, {"serial steps", 1}, {"longest walk", 1}},
      {{"key blocks", 1}, {"key steps", 1}, {"key waves", 2}, {"serial key steps", 1}, {"longest key walk", 1}}};
  // clang-format on
  more.insert(more.begin(), walks[side].begin(), walks[side].end());
  return more;
}

// Counts a call's amounts, in the order of the terms: microseconds, or bytes at the memory's speed.
struct Tally {
  const Problem& p;
  const Device& device;
  const bool both = p.kept_log_sums > 0;
  const double heads = 1.0 * p.batch * p.heads, kv_heads = 1.0 * p.batch * p.kv_heads;
  const int group = p.heads / p.kv_heads;
  const int size = std::max(p.head_size, p.value_size), padded = padded_size(p);
  const int seen_keys = p.is_causal ? std::min(p.keys, p.queries) : p.keys;
  const double seen_share = p.is_causal && p.queries > kTile ? 1 - 0.5 * seen_keys / p.queries : 1;
  const double masks = p.bias.data || p.allowed.data;
  Estimate estimate{};
  int terms = 0;

  void count(std::initializer_list<double> microseconds) {
    for (const double x : microseconds) estimate.amounts.at(terms++) = x * kMicrosecond;
  }

  double traffic(double floats) const {
    return floats * sizeof(float) / device.bytes_per_second / kMicrosecond;
  }

  // How many times as long as an H100's an SM takes for FMA, and for mma.sync. torch's fused kernel
  // uses that too, where it has TF32.
  double fma_pace() const { return pace_of(Arithmetic::kFloat32, 0.507e12); }
  double tensor_pace() const {
    return device.has(kTf32Mma) ? pace_of(Arithmetic::kFp16x3, 1.5e12) : fma_pace();
  }
  double pace_of(Arithmetic arithmetic, double of_h100) const {
    return device.has(kWgmma) ? 1 : of_h100 * device.sm_count / peak_flops(arithmetic, device);
  }

  double on_busiest_sm(double blocks) const { return std::ceil(blocks / device.sm_count); }

  // Before a fused op, be it ours, torch turns the mask into an aligned bias.
  void begin(const std::vector<Model>& models, bool converts_mask, double keys) {
    estimate.model = &models[3 * both + (size > 64) + (size > 128)];
    count({1, masks * converts_mask, masks * traffic(heads * p.queries * p.keys),
           traffic(heads * p.queries * size), traffic(keys * size)});
  }

  double keys_touched() const { return kv_heads * (both ? p.keys : seen_keys); }

  // Many blocks are bound by the SM's throughput, and few by the latency of their steps.
  void walk(const Walk& w) {
    const double blocks = on_busiest_sm(w.blocks), waves = std::ceil(blocks / w.resident);
    const double longest = w.steps * w.width, mean = longest * w.share, again = longest * w.repairs;
    count({blocks * w.width, blocks * mean, waves, waves * mean + again, longest + again});
  }
};

double tiles(double tokens, int tile = kTile) { return std::ceil(tokens / tile); }

// A block has a head, with a warp for 16 tokens, and a thread has every eighth key.
Estimate short_heads(Tally t, bool torch_fuses) {
  static const auto& models =
      models_of("attention/short",
                after_walk(kOfKeys, {{"channels", 2}, {"rows", 0.5}, {"scores", 0.1}}), {});
  const double width = (t.size + 16) / 80. * t.fma_pace(), rows = tiles(t.p.queries, 16),
               steps = tiles(t.p.keys, 8);
  const int warps = tiles(std::max(t.p.queries, t.p.keys), 16);
  const int fit = t.device.shared_per_sm / (short_heads_shared_bytes(t.p) + 1024);
  t.begin(models, torch_fuses, t.keys_touched());
  t.walk({t.heads, steps, 1, std::clamp(fit, 1, 16 / warps), width});
  t.count({width, width * rows, t.on_busiest_sm(t.heads) * width * rows * steps});
  return t.estimate;
}

// A warp takes a few rows through a slice of the keys, and a second kernel merges the slices.
Estimate decoding(Tally t, bool torch_fuses) {
  static const auto& models = models_of(
      "attention/decoding",
      after_walk(kOfKeys, {{"slices", 0.1}, {"merged rows", 0.1}, {"merged totals", 3}}), {});
  Slicing s = slice_keys(t.p, t.device, {});
  if (mainloop_of(t.device) != Mainloop::kWgmma) {
    // These GPUs' stored sweep has slices of whole tiles, which errs on the side of torch.
    const int64_t teams = s.warps / s.slices;
    s.slice_keys = round_up(s.slice_keys, kTile), s.slices = ceil_div(s.keys, s.slice_keys);
    s.warps = teams * s.slices;
  }
  const double rows = t.heads * t.p.queries, slices = s.slices;
  const double steps = tiles(std::min(s.slice_keys, s.keys) * t.padded, s.kFloatsInStep);
  t.begin(models, torch_fuses, t.keys_touched());
  t.walk({tiles(s.warps, s.kWarps), steps, 1, s.kResident, t.fma_pace()});
  t.count({slices, rows / t.device.sm_count, t.traffic(rows * t.size * slices)});
  return t.estimate;
}

// In the place of torch's unfused route, we copy what backward reads.
Estimate tiled(Tally t, bool torch_fuses) {
  // clang-format off
  static const auto& models = models_of("attention/tiled",
      after_walk(kOfKeys, {{"survey", 3}, {"split queries", 2}, {"split keys", 4}}),
      after_walk(kOfQueries, {{"copies", 12}, {"few keys", 2}, {"few queries", 2}}));
  // clang-format on
  const Problem& p = t.p;
  const double rows = tiles(p.queries), cols = tiles(p.keys), seen = tiles(t.seen_keys);
  const double mma_sync_over_wgmma = t.padded > 64 ? 2 : 1.5;  // a step's time, on an H200
  const Mainloop mainloop = mainloop_of(t.device);
  const double pace = mainloop == Mainloop::kWgmma ? 1 : mma_sync_over_wgmma * t.tensor_pace();
  const double width = std::max(t.padded / 64., 0.75) * pace, tile = kTile * t.padded;
  const Blocks blocks =
      blocks_of(mainloop, t.both ? Yields::kQueryGradient : Yields::kResult, t.padded);
  const int together = blocks.groups, resident = blocks.resident;
  // The audit passes a channel if any of a warp's 16 rows is large there. So a row that is alone in
  // its warp may fail by chance. This is the most, for values of which every channel is audited.
  const auto repairs = [&](double heads, int own, double others) {
    constexpr double kChance = 4e-5;  // for one total of one term; totals shrink as terms cancel
    return own % 16 == 1 ? std::min(kChance * heads * t.size * std::sqrt(others), 1.) : 0;
  };
  t.begin(models, torch_fuses, t.keys_touched());
  t.walk({t.heads * tiles(rows, together), seen, t.seen_share, resident, width,
          repairs(t.heads, p.queries, t.seen_keys)});
  t.count({t.masks, t.traffic(t.heads * rows * tile), t.traffic(t.kv_heads * cols * tile)});
  if (!t.both) return t.estimate;
  t.walk({t.kv_heads * tiles(cols, together), rows * t.group, t.seen_share * seen / cols, resident,
          width, repairs(t.kv_heads, p.keys, p.queries)});
  // Sums of very few terms fail in many blocks.
  t.count({1. * !torch_fuses, t.on_busiest_sm(t.heads * rows) * width / t.seen_keys,
           t.on_busiest_sm(t.kv_heads * cols) * width / p.queries});
  return t.estimate;
}

Estimate fused(Tally t) {
  static const auto& models = models_of("attention/fused", after_walk(kOfKeys, {}),
                                        after_walk(kOfQueries, {{"turns", 0.7}}));
  const Problem& p = t.p;
  const bool is_wide = t.size > 64;
  const double width = (tiles(t.size, 32) + 2) / 4 * t.tensor_pace();
  // One of a step's products works on a whole tile, and the other stops after the last 32 tokens.
  const auto steps = [&](int n) {
    return (is_wide ? tiles(n, 128) : tiles(n) / 2) + tiles(n, 32) / 4;
  };
  t.begin(models, true, t.keys_touched());
  t.walk({t.heads * tiles(p.queries, t.size > 128 ? 32 : 64), steps(t.seen_keys), t.seen_share,
          is_wide ? 2 : 3, width});
  if (!t.both) return t.estimate;
  const double cols = tiles(p.keys), seen = tiles(t.seen_keys);
  t.walk({t.heads * cols, steps(p.queries), t.seen_share * seen / cols, is_wide ? 1 : 2, width});
  // A head's blocks take turns to add to the gradient of Q, and hold their SMs while they wait.
  t.count({t.on_busiest_sm(t.heads * seen) * seen});
  return t.estimate;
}

// It repeats K and V for each head of Q. Our products divide a long sum among blocks, and cuBLAS's
// batched ones walk it.
Estimate unfused(Tally t, bool walks) {
  // clang-format off
  static const auto& models = models_of("attention/unfused",
      {{"heads", 0.3}, {"scores", 19}, {"steps", 0.4}, {"longest walk", 2}}, {{"longest key walk", 3}});
  // clang-format on
  const Problem& p = t.p;
  const double heads = t.heads / t.device.sm_count, seen = (p.queries > 1) * tiles(p.keys);
  t.begin(models, true, t.heads * p.keys);
  t.count({heads, t.traffic(t.heads * p.queries * p.keys),
           heads * tiles(p.queries) * seen * t.size / 64 * t.fma_pace(), walks * seen});
  if (t.both) t.count({walks * tiles(p.queries)});
  return t.estimate;
}

// The host knows only the mean lengths of packed sequences. Uneven ones have more of their work in
// long walks, where we gain most.
Problem with_mean_lengths(Problem p) {
  if (!p.packing.is_on()) return p;
  for (int* tokens : {&p.queries, &p.keys}) *tokens = ceil_div(int64_t{*tokens}, p.batch);
  return p;
}

Margin margin_of_tiled(const Tally& t) { return t.size > 64 ? kOfWideTiles : kOfNarrowTiles; }

}  // namespace

Contest contest(const Problem& call, bool torch_fuses, const Device& device) {
  const Problem p = with_mean_lengths(call);
  const Tally t{p, device};
  const auto against_torch = [&](const Estimate& ours, Margin margin) {
    Contest contest{Op::kAttention, ours, torch_fuses ? fused(t) : unfused(t, true), margin};
    if (!device.meets(needs_of(p, device))) contest.verdict = false;
    if (mainloop_of(device) == Mainloop::kMmaSync && margin == kOfWideTiles) {
      // Hostile values take forward up to 3.5 times as long, and may take 2.5 times torch's time.
      // The margin covers the other passes, but not the widest heads, whose gains are overrated
      // by 1.4.
      contest.least_margin = t.padded > 128 ? 2 : t.both ? 1 : 3.5 / 2.5;
    }
    return contest;
  };
  switch (variant_for(p, device)) {
    case Variant::kShortHeads:
      return against_torch(short_heads(t, torch_fuses), kOfShortHeads);
    case Variant::kDecoding:
      return against_torch(decoding(t, torch_fuses), kOfDecoding);
    default:
      return against_torch(tiled(t, torch_fuses), margin_of_tiled(t));
  }
}

bool beats_torch(const Problem& p, bool torch_fuses, const Device& device) {
  return contest(p, torch_fuses, device).is_won(device);
}

bool is_faster_unfused(const Problem& p, const Device& device) {
  constexpr int kLeastKeys = 16 * kTile;
  const Tally t{p, device};
  const bool leaves_sms_idle = t.heads * tiles(p.queries) < device.sm_count;
  return leaves_sms_idle && t.seen_keys >= kLeastKeys &&
         variant_for(p, device) == Variant::kTiled &&
         Contest{Op::kAttention, unfused(t, false), tiled(t, true), margin_of_tiled(t)}.is_won(
             device);
}

}  // namespace sgemm::attention

#endif
