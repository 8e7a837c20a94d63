// The host cannot see where groups end. So a first kernel lists the pieces of work that they make,
// and the others are launched for the most pieces that there can be.
#pragma once

#include <algorithm>

#include "core/arena.h"
#include "core/groups.h"

namespace sgemm {

// A tile's worth of a group's rows, or the whole of its K. None is empty.
struct alignas(16) Piece {
  int group;           // counted from the panel's first
  int first, length;   // along the grouped axis
  int earlier_chunks;  // in the pieces before it, each rounded up to whole chunks
};

constexpr int kGroupChunk = 64;  // k

struct GroupList {
  unsigned* count;
  Piece* pieces;
  bool* has_pieces;  // for each group
};

// What one launch covers. Pieces are listed for its groups, and within its rows.
struct GroupPanel {
  GroupedAxis axis;
  Problem problem;  // a batch of its groups
  int first_group, first_row;
  int piece_length;  // at most
  bool transposed;   // the kernel computes D' = B' A'
  GroupList list{};

  int64_t most_pieces() const {
    if (axis == GroupedAxis::kDepth) return std::min(problem.batch, problem.k);
    return std::min(problem.m, (problem.m + problem.batch * (piece_length - 1)) / piece_length);
  }

  Problem as_computed() const { return transposed ? problem.transposed() : problem; }

  void lay_out_list(Arena& arena) {
    list = {arena.take<unsigned>(1), arena.take<Piece>(most_pieces()),
            arena.take<bool>(problem.batch)};
  }

  // Groups start anywhere, so runs along their axis are not aligned.
  bool cuts_runs_of_a() const { return problem.a.is_row_major() == (axis == GroupedAxis::kDepth); }
  bool cuts_runs_of_b() const {
    return axis == GroupedAxis::kDepth && problem.b.transposed().is_row_major();
  }
};

}  // namespace sgemm
