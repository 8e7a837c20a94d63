// Hands the failures that fp16x3's epilogue recorded to the repair.
#pragma once

#include "gemm/fp16x3/epilogue.cuh"
#include "kit/halves/repair.cuh"

namespace sgemm::fp16x3 {

constexpr int kLongestUntrimmed = 256;  // K; reading the spans would cost more than it can save

// Leaves out the terms in which all the patch's rows, or all its columns, have zeros. Where values
// decay smoothly, as in a kernel matrix, that is most of them. Each warp comes to the same K.
__device__ __forceinline__ Problem without_zero_terms(Problem patch, const Workspace& w,
                                                      SplitRows rows, SplitRows cols) {
  const auto joined = [](const SplitOperand& x, SplitRows lines, int count) {
    const Span* spans = x.span_of(lines.scales);
    Span all{~0u, 0};
    for (int i = threadIdx.x % 32; i < count; i += 32) {
      all = {min(all.first, spans[i].first), max(all.end, spans[i].end)};
    }
    const unsigned before = lines.first_k / 8;
    return Span{max(__reduce_min_sync(~0u, all.first), before) - before,
                max(__reduce_max_sync(~0u, all.end), before) - before};
  };
  const Span a = joined(w.a, rows, at_most(patch.m, kPatchRows)),
             b = joined(w.b, cols, at_most(patch.n, kTile));
  const int64_t end = at_most(int64_t{8} * min(a.end, b.end), patch.k),
                first = int64_t{8} * max(a.first, b.first);
  patch.k = first < end ? end : 1;
  return patch.from(0, 0, 0, first < end ? first : 0);
}

// Stores the failed results of selections, which have one term, and takes them out of the masks.
// Each thread takes a column. mask_of(row, word) is null if the row has no failure.
template <class Functor, class Masks>
__device__ __forceinline__ void store_selected(const Problem& patch, SplitRows rows, SplitRows cols,
                                               Masks mask_of) {
  constexpr int kInFlight = 16;
  const auto selected_in = [&](SplitRows lines, int index) {
    const int k = selected_by(lines.scales[index].shrinkage) - lines.first_k;
    return k < patch.k ? k : -1;
  };
  const int col = Warpgroup::thread(), lane = col % 32;
  const int of_col = col < patch.n ? selected_in(cols, col) : -1;
  const unsigned selecting_cols = __ballot_sync(~0u, of_col >= 0);
#pragma unroll 1
  for (int first = 0; first < kPatchRows; first += kInFlight) {
    const int own = first + lane;
    const bool has_row = lane < kInFlight && own < patch.m && col - lane < patch.n;
    uint32_t* mask = has_row ? mask_of(own, col / 32) : nullptr;
    const int of_row = mask ? selected_in(rows, own) : -1;
    const unsigned selected = mask ? *mask & (of_row >= 0 ? ~0u : selecting_cols) : 0;
    if (!__any_sync(~0u, selected)) continue;
    if (selected) *mask ^= selected;
    float terms[kInFlight];
    unsigned stores = 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int k = max(__shfl_sync(~0u, of_row, i), of_col);
      const bool is_selected = __shfl_sync(~0u, selected, i) >> lane & 1;
      terms[i] = one_term_if(is_selected, patch, first + i, col, k);
      stores |= unsigned{is_selected} << i;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (stores >> i & 1) store_result<Functor>(patch, first + i, col, terms[i]);
    }
  }
  Warpgroup::sync();
}

// Of all the block's tiles. Each of its warpgroups has a room.
template <class Functor, class TileRepair, class Schedule, int kRepairGroups>
__device__ __forceinline__ void repair_failures(
    typename TileRepair::Storage (&rooms)[kRepairGroups], const Problem& p, const Workspace& w,
    const Schedule& schedule) {
  TileRepair repair(rooms[Warpgroup::index()]);
  // A tile has two patches: one above the other, or side by side if it has only 64 rows.
  const bool is_tall = schedule.tile_rows() > kPatchRows;
  constexpr int kPatches = Schedule::kMirrors ? 4 : 2;
  for (unsigned index = Warpgroup::index();; index += kRepairGroups) {
    const unsigned tile = blockIdx.x + index / kPatches * gridDim.x;
    if (tile >= schedule.tiles()) return;
    TileWork work = schedule.work(p, w, tile);
    if constexpr (Schedule::kMirrors) {
      if (index % 4 >= 2 && !schedule.has_mirror(p, tile)) continue;
      work = schedule.work(p, w, tile, index % 4 >= 2);
    }
    const int first_row = is_tall * (index % 2) * kPatchRows;
    const int first_word = !is_tall * (index % 2) * (kTile / 2 / 32);
    Problem patch = work.p.from(0, first_row, 32 * first_word);
    if (!is_tall) patch.n = at_most(patch.n, kTile / 2);
    const int64_t first_group = work.record + first_row / kGroupRows;
    const int own_group = threadIdx.x % (kPatchRows / kGroupRows);
    const unsigned counts = __reduce_or_sync(
        ~0u, own_group * kGroupRows < patch.m ? w.failure_counts[first_group + own_group] : 0);
    if (counts == 0) continue;
    const auto mask_of = [&](int row, int word) {
      const int64_t group = first_group + row / kGroupRows;
      return w.failure_counts[group] ? &w.masks[group].bits[row % kGroupRows][first_word + word]
                                     : nullptr;
    };
    work.a.scales += first_row, work.b.scales += 32 * first_word;
    if ((counts & (kHasNan | kMaySelect)) == kMaySelect)
      store_selected<Functor>(patch, work.a, work.b, mask_of);
    if (!(counts & kHasNan) && patch.k > kLongestUntrimmed)
      patch = without_zero_terms(patch, w, work.a, work.b);
    repair.run(MatrixPatch<Functor>{patch}, [&](int row, int word) {
      const uint32_t* mask = mask_of(row, word);
      return mask ? *mask : 0;
    });
  }
}

}  // namespace sgemm::fp16x3
