// Gives each block its head and tiles. Blocks of one head run together, so that they share the
// passing tiles in L2. Under a causal mask, the longest blocks of a section of heads start first.
#pragma once

#include <cuda_runtime.h>

#include "attention/workspace.h"
#include "kit/schedule/divisor.cuh"

namespace sgemm::attention {

// A block's. That of a spare block is all zeros.
struct Task {
  int batch, head;           // of the own tokens
  int kv_head;               // numbered through the batch
  int first_tile, end_tile;  // in the head: the block's first, and the end of the window
  Sequence sequence;         // where keys are owned, with the first head of Q that shares them
};

struct Schedule {
  int64_t blocks;
  int first_head, heads, first_tile, end_tile;
  int section_heads;
  Divisor group;  // the heads of Q that share one of K
  Divisor per_section, per_batch;

  template <class S>
  static Schedule of(const Problem& p, Window window, const Device& device) {
    const Side own = S::kOwns == Owns::kQueries ? queries_of(p) : keys_of(p);
    const int first_tile = window.first_query / kTile, tiles = ceil_div(window.queries, kTile);
    const int blocks = ceil_div(tiles, S::kGroups);
    // A long mask that differs between queries is most often the causal one, written out.
    const bool is_uneven =
        p.is_causal || (tiles >= 16 && (p.bias.row_stride || p.allowed.row_stride));
    const int section = is_uneven ? ceil_div(2 * S::kResident * device.sm_count, blocks) : 1;
    return {p.packing.is_on() ? own.runs(S::kGroups * kTile) : int64_t{window.heads} * blocks,
            window.first_head,
            window.heads,
            first_tile,
            first_tile + tiles,
            section,
            Divisor(p.heads / p.kv_heads),
            Divisor(section * blocks),
            Divisor(own.heads)};
  }

  template <Owns kOwns, int kGroups>
  __device__ __forceinline__ Task task_of(const Problem& p, unsigned block) const {
    Side queries = queries_of(p), keys = keys_of(p);
    if (p.packing.is_on()) {
      const Side::Run run = (kOwns == Owns::kQueries ? queries : keys).find(block, kGroups * kTile);
      return run.is_spare ? Task{} : task_at<kOwns, kGroups>(p, queries, keys, run);
    }
    // The whole block waits for this, so equal lengths get code of their own.
    queries.starts = keys.starts = nullptr;
    return task_at<kOwns, kGroups>(p, queries, keys, find_in_window(block));
  }

  template <Owns kOwns, int kGroups>
  __device__ __forceinline__ Task task_at(const Problem& p, Side queries, Side keys,
                                          Side::Run run) const {
    constexpr bool kByQueries = kOwns == Owns::kQueries;
    unsigned kv_head = run.head;
    if (kByQueries) group.divide(kv_head);
    Sequence sequence{queries.span(run.batch, kByQueries ? run.head : run.head * group.value()),
                      keys.span(run.batch, kv_head)};
    if (queries.starts && p.packing.aligns_ends)
      sequence.shift = sequence.keys.tokens - sequence.queries.tokens;
    const int end = min(end_tile, kByQueries ? sequence.queries.tiles : sequence.keys.tiles);
    const int first = kByQueries ? first_tile + kGroups * run.index
                                 : kGroups * (ceil_div(end, kGroups) - 1 - run.index);
    return {run.batch, run.head, run.batch * p.kv_heads + int(kv_head), first, end, sequence};
  }

  __device__ __forceinline__ Side::Run find_in_window(unsigned block) const {
    unsigned section = block;
    const unsigned inside = per_section.divide(section);
    const unsigned earlier_heads = section * section_heads;
    const unsigned count = min(section_heads, int(heads - earlier_heads));
    const int index = count == 1 ? inside : inside / count;
    unsigned batch = first_head + earlier_heads + inside - index * count;
    const int head = per_batch.divide(batch);
    return {int(batch), head, index, false};
  }
};

}  // namespace sgemm::attention
