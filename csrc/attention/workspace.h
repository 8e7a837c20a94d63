// What the passes of tiled attention share in the workspace, and their launchers.
#pragma once

#include <algorithm>
#include <type_traits>

#include "attention/sides.h"
#include "core/arena.h"

namespace sgemm::attention {

// Q, K, V and the result's gradient, G, are all padded with zeros to this many channels.
inline int padded_size(const Problem& p) {
  int size = 32;
  while (size < std::max(p.head_size, p.value_size)) size *= 2;
  return size;
}

// Calls work(the padded size as a constant).
template <int kSize = 32, class Work>
void with_padded_size(const Problem& p, Work work) {
  if (padded_size(p) == kSize) return work(std::integral_constant<int, kSize>{});
  if constexpr (kSize < kMostHeadSize) with_padded_size<2 * kSize>(p, work);
}

template <class T>
struct alignas(16) Eight {
  T at[8];
};

// A tile of tokens, in one of two forms, as the guard decides.
template <int kSize>
union alignas(128) Entries {
  // High halves, then low ones, in wgmma's core matrices of 8 tokens by 8 channels. The same
  // bytes serve products along the channels and along the tokens.
  Eight<uint16_t> halves[2][kTile / 8][kSize / 8][8];
  Eight<float> plain[kSize / 8][kTile];

  // Even tokens come first among their eight, so that a warp's reads meet in no bank.
  static SGEMM_HOST_DEVICE int plain_slot(int token) {
    return token / 8 * 8 + token % 2 * 4 + token % 8 / 2;
  }
};

// An entry is (high + low) * unit / kHalvesScale, or plain * unit.
constexpr float kHalvesScale = 0x1p14f;

// Backward's pass that owns the queries multiplies both of G's by the inverse sum of the weights.
struct Notes {
  float unit[kTile];  // a power of two
  // In backward, Q's is what to take from its logits. G's is G . out, without dropout's scale, and
  // scaled as a product of two tokens' entries is.
  float extra[kTile];
};

template <int kSize>
struct Tokens {
  Entries<kSize> entries;
  Notes notes;
};

struct alignas(16) Channels {
  unsigned bits[kMostHeadSize / 32];
};

// What the guard must know of a tile. Floats are held as their bits, so that NaN is the largest.
struct Summary {
  unsigned largest, largest_sum;  // of an entry, and of a token's entries
  // Of V and G in backward: the most faint entries in a token, with its zeros and padding, and the
  // greatest share that one entry has of its token's sum. Tokens of zeros do not count.
  unsigned most_faint, sharpness;
  unsigned largest_terms;  // of G: a token's sum of |G| |out|
  // Of Q in backward: one over the least size of a log-sum-exp, at most 1; Inf if one is coarse.
  unsigned fineness;
  // In forward, only V has these. A channel is dim if it is small in eight neighbouring tokens.
  Channels nonzero, has_small, dim;
};

// How closely the audit must look at a head's weighted sums of an operand.
struct Scrutiny {
  Channels audited, dim;
  float strictness;  // at most 1
};

struct Operand {
  char* memory;
  Summary* summaries;
  Scrutiny* scrutiny;  // for each head of K
  int64_t tiles;       // numbered as its Side's runs are

  template <int kSize>
  SGEMM_HOST_DEVICE Tokens<kSize>& at(unsigned tile) const {
    return reinterpret_cast<Tokens<kSize>*>(memory)[tile];
  }
};

// What a mask does to kTile x kTile logits.
enum class Coverage : uint8_t { kHidden, kClear, kMixed };

struct MaskShape {
  int batch, heads, queries, keys;  // 1 where it is broadcast
};

// A tile of a mask's addends, in the order in which a warpgroup's threads hold them.
struct MaskTile {
  struct alignas(16) Four {
    float at[4];
  } fours[kTile / 8][128];
};

// Which tokens a warpgroup owns. The others pass by.
enum class Owns { kQueries, kKeys };

// Its head's plain floats take the place of the halves; backward must find its softmax again.
enum Verdict : uint8_t { kIsPlain = 1, kIsCoarse = 2 };

struct Workspace {
  Operand q, k, v, g;
  uint8_t* verdicts;    // the guard's on each head of K, and on all that meets it
  float* inverse_sums;  // in backward, for each query of each tile
  MaskShape mask;
  Heads<Coverage> coverage;  // null without a mask
  // For each Owns, and numbered as the coverage is. Null unless the mask is small and much reused.
  MaskTile* mask_tiles[2];
  size_t bytes;

  SGEMM_HOST_DEVICE bool is_for_backward() const { return g.tiles > 0; }
  SGEMM_HOST_DEVICE float* inverse_sums_of(unsigned tile) const {
    return inverse_sums + size_t{tile} * kTile;
  }
};

template <class T>
void lay_out_mask(const Problem& p, Heads<T> mask, Direction direction, Arena& arena,
                  Workspace& w) {
  constexpr int64_t kMostCopiedTiles = 2048, kLeastUses = 4;
  w.mask = {mask.batch_stride ? p.batch : 1, mask.head_stride ? p.heads : 1,
            mask.row_stride ? p.queries : 1, mask.col_stride ? p.keys : 1};
  const int64_t row = ceil_div(w.mask.keys, kTile), head = row * ceil_div(w.mask.queries, kTile),
                batch = head * w.mask.heads;
  w.coverage = {arena.take<Coverage>(batch * w.mask.batch), mask.batch_stride ? batch : 0,
                mask.head_stride ? head : 0, mask.row_stride ? row : 0, mask.col_stride ? 1 : 0};
  const int64_t tiles = batch * w.mask.batch;
  const double uses = 1.0 * w.q.tiles * ceil_div(p.keys, kTile) / tiles;
  if (tiles > kMostCopiedTiles || uses < kLeastUses) return;
  w.mask_tiles[0] = arena.take<MaskTile>(tiles);
  if (direction == Direction::kBackward) w.mask_tiles[1] = arena.take<MaskTile>(tiles);
}

inline Workspace lay_out_workspace(const Problem& p, Direction direction, Arena arena) {
  const size_t tile_bytes = kTile * padded_size(p) * sizeof(float) + sizeof(Notes);
  const auto operand = [&](int64_t tiles) -> Operand {
    return {arena.take<char>(tiles * tile_bytes), arena.take<Summary>(tiles),
            arena.take<Scrutiny>(p.batch * p.kv_heads), tiles};
  };
  const int64_t of_queries = queries_of(p).runs(kTile), of_keys = keys_of(p).runs(kTile);
  Workspace w{operand(of_queries), operand(of_keys), operand(of_keys),
              operand(direction == Direction::kBackward ? of_queries : 0),
              arena.take<uint8_t>(p.batch * p.kv_heads)};
  w.inverse_sums = arena.take<float>(w.g.tiles * kTile);
  if (p.bias.data) lay_out_mask(p, p.bias, direction, arena, w);
  if (p.allowed.data) lay_out_mask(p, p.allowed, direction, arena, w);
  w.bytes = arena.bytes;
  return w;
}

// In the order in which they run.
void launch_survey_mask(const Problem&, const Workspace&, const Context&);  // by launch_split()
void launch_split(const Problem&, Heads<const float> out_gradient, const Workspace&,
                  const Context&);
void launch_tiled_forward(const Problem&, const Workspace&, const Context&);
// In backward, it finds the softmax again where forward's log-sum-exp will not do.
void launch_coarse_softmaxes(const Problem&, const Workspace&, const Context&);
void launch_tiled_query_gradients(const Problem&, const Gradients&, const Window&, const Context&);
void launch_tiled_key_gradients(const Problem&, const Gradients&, const Context&);

}  // namespace sgemm::attention
