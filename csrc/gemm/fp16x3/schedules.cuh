// The three kinds of product that fp16x3's mainloop serves. Each turns a tile's number into its
// place in D and in the workspace.
#pragma once

#include "gemm/fp16x3/fp16x3.h"
#include "kit/epilogue.cuh"
#include "kit/schedule/group_scheduler.cuh"
#include "kit/schedule/triangle_scheduler.cuh"

namespace sgemm::fp16x3 {

constexpr unsigned kBand = 16;

// One operand's rows for a tile.
struct SplitRows {
  const Slab* slabs;  // one for each step
  int first_row;      // in those
  const Scale* scales;
  int first_k = 0;  // of the tile, in what the scales and spans describe
};

struct TileWork {
  Problem p;  // from the tile's corner on
  SplitRows a, b;
  int steps;
  int64_t record;  // the index of its first group of failures
};

__device__ __forceinline__ TileWork work_at(const Problem& p, const Workspace& w, TileCorner at) {
  const auto rows = [&](const SplitOperand& x, unsigned row) -> SplitRows {
    const int first_k = x.steps > w.steps ? at.first_k : 0;
    return {x.slabs + x.tile_index(at.part, row / kTile) * x.steps + first_k / kStepK,
            int(row % kTile), x.scales_from(at.part, row), first_k};
  };
  return {at.of(p), rows(w.a, at.row), rows(w.b, at.col), count_steps(at.k_count),
          w.group_index(at.part, at.row, at.col / kTile)};
}

// A tile has kTile rows, or half as many: that idles four consumers, but makes twice the tiles.
template <unsigned kBand>
struct PlainSchedule : TileScheduler<kBand> {
  using TileScheduler<kBand>::TileScheduler;
  static constexpr bool kMirrors = false;

  __device__ __forceinline__ TileWork work(const Problem& p, const Workspace& w,
                                           unsigned tile) const {
    return work_at(p, w, this->corner(tile));
  }
};

// A times its own transpose. Swapping A and B changes no bit, so the sums of a tile are also those
// of its mirror image, which is certified, stored and repaired as a tile of its own.
template <unsigned kBand>
struct GramSchedule : TriangleScheduler<kBand> {
  using TriangleScheduler<kBand>::TriangleScheduler;
  static constexpr bool kMirrors = true;

  __device__ __forceinline__ bool has_mirror(const Problem& p, unsigned tile) const {
    const TileCorner at = this->corner(tile);
    return p.needed == Triangle::kBoth && at.row != at.col;
  }

  __device__ __forceinline__ TileWork work(const Problem& p, const Workspace& w, unsigned tile,
                                           bool mirror = false) const {
    const TileCorner lower = this->corner(tile);
    TileCorner at = lower;
    if (mirror || p.needed == Triangle::kUpper) at.row = lower.col, at.col = lower.row;
    return work_at(p, w, at);
  }
};

// lay_out_groups() says where the slabs lie.
struct GroupSchedule : GroupScheduler {
  using GroupScheduler::GroupScheduler;
  static constexpr bool kMirrors = false;

  static SGEMM_HOST_DEVICE int tile_rows() { return kTile; }

  __device__ __forceinline__ TileWork work(const Problem& p, const Workspace& w,
                                           unsigned tile) const {
    const GroupCorner at = corner(tile);
    const bool by_depth = !groups_rows() && !groups_cols();
    const int steps = by_depth ? count_steps(at.piece.length) : w.steps;
    const auto rows = [&](const SplitOperand& x, bool is_grouped, unsigned own) -> SplitRows {
      const int64_t index =
          is_grouped ? at.index : x.tile_index(by_depth ? at.index : at.piece.group, own);
      const int64_t slab = by_depth ? first_slab(x, at.piece, own) : index * steps;
      return {x.slabs + slab, 0, x.scales + index * kTile};
    };
    return {problem(p, tile), rows(w.a, groups_rows(), at.tile_row),
            rows(w.b, groups_cols(), at.tile_col), steps, int64_t{tile} * kGroups};
  }
};

// Calls launch(the schedule, the functor).
template <unsigned kBand, class Launch>
void with_schedule(const Problem& p, const Workspace& w, const Context& context, Launch launch) {
  if (mirrors(p, w, context)) return launch(GramSchedule<kBand>(p, context), Identity{});
  with_functor(p, [&](auto functor) { launch(PlainSchedule<kBand>(p, context), functor); });
}

}  // namespace sgemm::fp16x3
