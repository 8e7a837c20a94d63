// fp16x3: a float32 product from three float16 products, in two launches.
//   split     writes each row of A and column of B as high and low float16 halves, with a scale;
//   multiply  sums high x high + high x low + low x high, stores the results that it can certify,
//             and recomputes the others in float32 FMA.
// docs/accuracy.md has the proof. This header lays out the workspace that the two share.
#pragma once

#include <optional>

#include "core/arena.h"
#include "core/kernel.h"
#include "kit/halves/slab.h"

namespace sgemm {
namespace fp16x3 {

// Where a row's nonzero entries lie, in eights of k.
struct alignas(8) Span {
  unsigned first, end;
};

// A, or B transposed. Rows are padded with zeros to whole tiles, and K to whole chunks.
struct SplitOperand {
  Slab* slabs;     // parts x tiles x steps, or null
  Scale* scales;   // parts x tiles x kTile
  Span* spans;     // as many
  unsigned parts;  // fewer than the problem's if the batch shares this operand
  unsigned tiles;
  int steps = 0;  // more than a slice has, if the slices of K share this operand

  SGEMM_HOST_DEVICE int64_t tile_index(unsigned part, unsigned tile) const {
    return int64_t{part < parts ? part : part % parts} * tiles + tile;
  }
  SGEMM_HOST_DEVICE const Scale* scales_from(unsigned part, unsigned row) const {
    return scales + tile_index(part, 0) * kTile + row;
  }
  SGEMM_HOST_DEVICE Span* span_of(const Scale* scale) const { return spans + (scale - scales); }
};

// Which results of a tile were not certified, and so not stored, for kGroupRows of its rows.
constexpr int kGroupRows = 4, kGroups = kTile / kGroupRows;
constexpr unsigned kHasNan = 1 << 15;     // so that even zeros may be terms that matter
constexpr unsigned kMaySelect = 1 << 14;  // some of them may be those of selections
struct FailureMask {
  uint32_t bits[kGroupRows][kTile / 32];
};

struct Workspace {
  SplitOperand a, b;
  int steps;
  int64_t groups;
  uint16_t* failure_counts;  // for each group, with kHasNan and kMaySelect
  FailureMask* masks;        // written only for groups that have failures
  size_t bytes;

  SGEMM_HOST_DEVICE int64_t group_index(unsigned part, int first_row, unsigned tile_col) const {
    return int64_t{(part * b.tiles + tile_col) * a.tiles} * kGroups + first_row / kGroupRows;
  }
};

SGEMM_HOST_DEVICE int count_steps(int64_t k) { return round_up(k, kChunkK) / kStepK; }

inline SplitOperand lay_out_operand(int64_t parts, int64_t rows, int64_t steps_of_all_parts,
                                    Arena& arena) {
  const int64_t tiles = ceil_div(rows, kTile);
  return {steps_of_all_parts > 0 ? arena.take<Slab>(tiles * steps_of_all_parts) : nullptr,
          arena.take<Scale>(parts * tiles * kTile), arena.take<Span>(parts * tiles * kTile),
          static_cast<unsigned>(parts), static_cast<unsigned>(tiles)};
}

inline void lay_out_failures(int64_t tiles, Arena& arena, Workspace& w) {
  w.groups = tiles * kGroups;
  w.failure_counts = arena.take<uint16_t>(w.groups);
  w.masks = arena.take<FailureMask>(w.groups);
}

// Whether only one triangle of the tiles is computed.
inline bool mirrors(const Problem& p, const Workspace& w, const Context& context) {
  return w.a.slabs == w.b.slabs && context.tile.m == kTile && p.activation == Activation::kNone;
}

// Whether multiply_short.cu takes it: D's rows suit bulk copies, and the addend is absent or one
// contiguous row.
inline bool is_short(const Problem& p, const Workspace& w) {
  return w.steps <= count_steps(256) && p.d.has_rows_of_fours(p.n) &&
         (p.beta == 0 || (p.c.row_stride == 0 && p.c.col_stride == 1));
}

// Which operands have slabs of their own. The direct variant has only scales for A, which it writes
// with each tile, and the A-stationary one needs nothing but B. Where B is A's transposed view, A's
// slabs serve both.
enum class Slabs { kOfBoth, kOfA, kOfB, kOfBAlone };

// B lies whole in `prepared_b` if that is given, and otherwise at the start of `arena`.
inline Workspace lay_out_workspace(const Problem& p, Slices slices, Arena arena,
                                   std::optional<Arena> prepared_b = {},
                                   Slabs slabs = Slabs::kOfBoth) {
  Workspace w;
  w.steps = count_steps(slices.length);
  const auto operand = [&](Input x, int64_t rows, int slice_count, int steps, Arena& place) {
    const int64_t parts = (x.batch_stride ? p.batch : 1) * slice_count;
    SplitOperand laid_out = lay_out_operand(parts, rows, parts * steps, place);
    laid_out.steps = steps;
    return laid_out;
  };
  if (slabs != Slabs::kOfA) {
    w.b = prepared_b ? operand(p.b, p.n, 1, count_steps(p.k), *prepared_b)
                     : operand(p.b, p.n, slices.count, w.steps, arena);
  }
  const int64_t rows = slabs == Slabs::kOfBAlone ? 0 : p.m;
  w.a = operand(p.a, rows, slices.count, rows == 0 || slabs == Slabs::kOfB ? 0 : w.steps, arena);
  if (slabs == Slabs::kOfA) w.b = w.a;
  lay_out_failures(p.batch * slices.count * ceil_div(rows, kTile) * ceil_div(p.n, kTile), arena, w);
  w.bytes = arena.bytes;
  return w;
}

// With grouped rows, A has a tile for each piece, and B a part for each group. With a grouped K,
// both have a part for each piece, of as many steps as it needs.
inline Workspace lay_out_groups(const GroupPanel& panel, Arena arena) {
  static_assert(kGroupChunk == kChunkK);
  const Problem& p = panel.problem;
  const int64_t pieces = panel.most_pieces();
  Workspace w;
  w.steps = count_steps(p.k);
  if (panel.axis == GroupedAxis::kRows) {
    lay_out_failures(pieces * ceil_div(p.n, kTile), arena, w);
    const int64_t parts = p.b.batch_stride ? p.batch : 1;
    w.a = lay_out_operand(1, pieces * kTile, w.steps, arena);
    w.b = lay_out_operand(parts, p.n, parts * w.steps, arena);
  } else {
    lay_out_failures(pieces * ceil_div(p.m, kTile) * ceil_div(p.n, kTile), arena, w);
    const int64_t steps = w.steps + (pieces - 1) * count_steps(1);
    w.a = lay_out_operand(pieces, p.m, steps, arena);
    w.b = lay_out_operand(pieces, p.n, steps, arena);
  }
  w.bytes = arena.bytes;
  return w;
}

// Of a tile of a piece of a grouped K.
SGEMM_HOST_DEVICE int64_t first_slab(const SplitOperand& x, Piece piece, int64_t tile) {
  return int64_t{piece.earlier_chunks} * count_steps(1) * x.tiles +
         tile * count_steps(piece.length);
}

using Pass = void(const Problem&, const Workspace&, const Context&);
// The split may not start early: the direct variant reads A without waiting for it.
Pass launch_split, launch_multiply, launch_multiply_short, launch_multiply_ampere;
using GroupPass = void(const GroupPanel&, const Workspace&, const Context&);
GroupPass launch_split_groups, launch_multiply_groups, launch_multiply_groups_ampere;

}  // namespace fp16x3

inline size_t fp16x3_groups_workspace_bytes(const GroupPanel& panel) {
  return fp16x3::lay_out_groups(panel, {}).bytes;
}

// A B of k x n that many products share can be split once. This is the memory that takes, or 0
// unless B is dense, 16-byte aligned and a multiple of 4 floats.
size_t fp16x3_prepared_bytes(Input b, int64_t k, int64_t n);

// Fills `memory` for Context::prepared_b. `changed` may be pinned host memory.
void launch_fp16x3_prepare(Input b, int64_t k, int64_t n, void* memory, int* changed,
                           Context context);

// Comes before a product with that memory, and does not start early. If B has changed, it sets
// `*changed`, and the product gives the right result slowly.
void launch_fp16x3_check_prepared(const Problem&, const Context&);

}  // namespace sgemm
