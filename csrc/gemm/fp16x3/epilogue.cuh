// fp16x3's epilogue: certifies scaled results, unscales and stores those that pass, and records
// the rest for repair. One warp takes a range of a tile's rows.
#pragma once

#include "gemm/fp16x3/line.cuh"
#include "gemm/fp16x3/schedules.cuh"
#include "kit/copy/vector_access.cuh"
#include "kit/epilogue.cuh"
#include "kit/halves/guard.cuh"
#include "kit/warp_sum.cuh"

namespace sgemm::fp16x3 {

// A tile of scaled results in shared memory, on its way from the tensor cores to D.
template <int kRows>
struct StagedRows {
  // Each holds every fourth row. The padding puts the four rows that half a warp writes in
  // different banks.
  alignas(16) float quarters[kGroupRows][kRows / kGroupRows * kTile + 8];
  Scale row_scales[kRows];
  bool any_failed;  // in any tile of this block so far

  static constexpr int kEightRows = 8 / kGroupRows * kTile;  // the distance, in floats

  __device__ __forceinline__ float& at(unsigned row, int col) {
    return quarters[row % kGroupRows][row / kGroupRows * kTile + col];
  }
};

using StagedTile = StagedRows<kTile>;

// With kIsMirror, the staged tile is the transpose of its own.
template <class Functor, bool kIsMirror = false, class Staged = StagedTile>
class Epilogue {
 public:
  // Fetches the scales. The staged values need not be there yet.
  __device__ __forceinline__ Epilogue(const TileWork& work, const Workspace& w, Staged& staged,
                                      int first_group, int end_group)
      : p_(work.p),
        w_(w),
        staged_(staged),
        first_group_(first_group),
        end_group_(end_group),
        record_(work.record) {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) col_scales_[j] = work.b.scales[lane() + 32 * j];
    unsigned kinds = 0;
    bool are_usual = true;
    // A range has at most 64 rows. Both loads come first, so that they wait together.
    const int first = first_group * kGroupRows, end = end_group * kGroupRows;
    const int upper = first + lane(), lower = min(upper + 32, end - 1);
    if (upper < end) {
      const Scale scales[] = {work.a.scales[upper], work.a.scales[lower]};
      staged.row_scales[upper] = scales[0];
      if (upper + 32 < end) staged.row_scales[lower] = scales[1];
      kinds = bits_of(scales[0].shrinkage) | bits_of(scales[1].shrinkage);
      are_usual = is_usual(scales[0]) & is_usual(scales[1]);
    }
    for (const Scale& col : col_scales_)
      kinds |= bits_of(col.shrinkage), are_usual &= is_usual(col);
    are_usual_ = __all_sync(~0u, are_usual);
    needs_care_ = __any_sync(~0u, needs_care(kinds));
    __syncwarp();
  }

  // Returns whether this lane has recorded a failure.
  __device__ __forceinline__ bool store() {
    const bool has_rows = p_.d.col_stride == 1 && (p_.beta == 0 || p_.c.col_stride == 1);
    int group = first_group_;
    if (has_rows && are_usual_) group = store_whole_groups<true>(group);
    if (has_rows && !needs_care_) group = store_whole_groups<false>(group);
    int failures = 0;  // lane g keeps those of group g
    for (; group < end_group_ && group * kGroupRows < p_.m; ++group) {
      bool has_nan = false;
      const unsigned failed = store_entries(group, has_nan);
      if (__any_sync(~0u, failed)) {
        const int count = record(group, failed) | (__any_sync(~0u, has_nan) ? kHasNan
                                                   : selects(group)         ? kMaySelect
                                                                            : 0);
        if (lane() == group) failures = count;
      }
    }
    if (lane() >= first_group_ && lane() < end_group_)
      w_.failure_counts[record_ + lane()] = failures;
    return failures;
  }

 private:
  static constexpr int kColumns = kTile / 32;  // for each lane, 32 apart

  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }

  // In row i of a group, and the lane's column j.
  __device__ __forceinline__ float staged_at(int group, int i, int j) const {
    if constexpr (kIsMirror) {
      const float4 four = four_at(staged_.at(lane() + 32 * j, group * kGroupRows));
      return i == 0 ? four.x : i == 1 ? four.y : i == 2 ? four.z : four.w;
    }
    return staged_.quarters[i][group * kTile + lane() + 32 * j];
  }

  // The common case, in far fewer instructions. Returns the first group that it did not store,
  // which is ragged or has a result that may fail.
  template <bool kAreUsual>
  __device__ __forceinline__ int store_whole_groups(int group) {
    const int end = at_most(p_.m / kGroupRows, end_group_), cols = at_most(p_.n, kTile) - lane();
    const bool adds_bias = p_.beta != 0 && p_.c.row_stride == 0;
    float bias[kColumns] = {};
    Scale strictest = col_scales_[0];
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      strictest = stricter(strictest, col_scales_[j]);
      if (adds_bias && 32 * j < cols) bias[j] = p_.c.data[lane() + 32 * j];
    }
#pragma unroll 1
    for (; group < end; ++group) {
      const int first_row = group * kGroupRows;
      float results[kGroupRows][kColumns];
#pragma unroll
      for (int i = 0; i < kGroupRows * kColumns; ++i)
        results[i / kColumns][i % kColumns] = bias[i % kColumns];
      if (p_.beta != 0 && !adds_bias) {
        for_each_in_rows(p_.c, first_row, cols,
                         [&](int i, int j, const float& x) { results[i][j] = x; });
      }
      bool passed = true;
#pragma unroll
      for (int i = 0; i < kGroupRows; ++i) {
        const Scale row = staged_.row_scales[first_row + i];
#pragma unroll
        for (int j = 0; j < kColumns; ++j) {
          const float scaled = staged_at(group, i, j);
          passed &= is_certified(scaled, row, strictest);
          const float product = kAreUsual ? scaled * (factor_of(row) * factor_of(col_scales_[j]))
                                          : unscaled(scaled, row, col_scales_[j]);
          results[i][j] = finish<Identity>(p_, product, results[i][j]);
        }
      }
      if (!kAreUsual && !__all_sync(~0u, passed)) break;
      apply_to_all<Functor>(p_, results);
      for_each_in_rows(p_.d, first_row, cols, [&](int i, int j, float& x) { x = results[i][j]; });
    }
    return group;
  }

  // Calls visit(row in the group, index among the lane's columns, entry) for a view with contiguous
  // rows, of which `cols` are left from the lane's first on.
  template <class T, class Visit>
  static __device__ __forceinline__ void for_each_in_rows(View<T> view, int first_row, int cols,
                                                          Visit visit) {
    T* row = &view(first_row, 0) + lane();
#pragma unroll
    for (int i = 0; i < kGroupRows; ++i, row += view.row_stride) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        if (32 * j < cols) visit(i, j, row[32 * j]);
      }
    }
  }

  // A bit for each of the lane's entries in a group.
  static __device__ __forceinline__ unsigned bit_of(int i, int j) {
    return 1u << (i * kColumns + j);
  }

  __device__ __forceinline__ unsigned entries_inside(int group) const {
    const int rows = at_most(p_.m - group * kGroupRows, kGroupRows);
    const int cols = ceil_div(at_most(p_.n, kTile) - lane(), 32);
    static_assert(kGroupRows == 4 && kColumns == 4);
    return (bit_of(0, cols) - 1) * 0x1111 & bit_of(rows, 0) - 1;
  }

  // Calls visit(row in the group, index among the lane's columns, its scaled sum, the two scales).
  template <class Visit>
  __device__ __forceinline__ void for_each_sum(int group, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kGroupRows; ++i) {
      const Scale row = staged_.row_scales[group * kGroupRows + i];
#pragma unroll
      for (int j = 0; j < kColumns; ++j) visit(i, j, staged_at(group, i, j), row, col_scales_[j]);
    }
  }

  // Calls visit(row in the group, index among the lane's columns, entry) for the chosen ones.
  template <class T, class Visit>
  static __device__ __forceinline__ void for_each_entry(int group, View<T> view, unsigned chosen,
                                                        Visit visit) {
    T* first = view.from(0, group * kGroupRows, lane()).data;
#pragma unroll
    for (int i = 0; i < kGroupRows; ++i, first += view.row_stride) {
      T* address = first;
#pragma unroll
      for (int j = 0; j < kColumns; ++j, address += 32 * view.col_stride) {
        if (chosen & bit_of(i, j)) visit(i, j, *address);
      }
    }
  }

  // See exactness.cuh. Few products come here, so it is not unrolled.
  __device__ __forceinline__ unsigned inexact_entries(int group) const {
    unsigned entries = 0;
#pragma unroll 1
    for (int i = 0; i < kGroupRows; ++i) {
      const Scale row = staged_.row_scales[group * kGroupRows + i];
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        if (may_be_inexact(staged_at(group, i, j), row, col_scales_[j])) entries |= bit_of(i, j);
      }
    }
    return entries;
  }

  // Any strides and edges. Returns the entries that failed.
  __device__ __forceinline__ unsigned store_entries(int group, bool& has_nan) {
    const unsigned inside = entries_inside(group);
    unsigned passed = 0;
    for_each_sum(group, [&](int i, int j, float scaled, const Scale& row, const Scale& col) {
      if (is_certified(scaled, row, col)) passed |= bit_of(i, j);
      has_nan |= isnan(scaled) | isnan(row.floor + col.floor);
    });
    passed &= inside;
    if (!__any_sync(~0u, passed)) return inside;
    if (needs_care_) passed &= ~inexact_entries(group);
    __syncwarp();  // so that the sums are read again, and not held in registers
    float results[kGroupRows][kColumns] = {};
    if (p_.beta != 0)
      for_each_entry(group, p_.c, passed, [&](int i, int j, float x) { results[i][j] = x; });
    for_each_sum(group, [&](int i, int j, float scaled, const Scale& row, const Scale& col) {
      results[i][j] = finish<Functor>(p_, unscaled(scaled, row, col), results[i][j]);
    });
    for_each_entry(group, p_.d, passed, [&](int i, int j, float& x) { x = results[i][j]; });
    return inside ^ passed;
  }

  // Whether one of the group's rows, or one of the columns, is a selection.
  __device__ __forceinline__ bool selects(int group) const {
    if (!needs_care_) return false;
    int k = selected_by(staged_.row_scales[group * kGroupRows + lane() % kGroupRows].shrinkage);
    for (const Scale& col : col_scales_) k = max(k, selected_by(col.shrinkage));
    return __any_sync(~0u, k >= 0);
  }

  // Writes the group's mask, and returns how many of its results failed.
  __device__ __forceinline__ int record(int group, unsigned failed) {
    unsigned word = 0;
#pragma unroll
    for (int i = 0; i < kGroupRows * kColumns; ++i) {
      const unsigned votes = __ballot_sync(~0u, failed >> i & 1);
      if (lane() == i) word = votes;
    }
    FailureMask& mask = w_.masks[record_ + group];
    if (lane() < kGroupRows * kColumns) mask.bits[lane() / kColumns][lane() % kColumns] = word;
    staged_.any_failed = true;
    return sum_over_warp(__popc(word));
  }

  const Problem p_;
  const Workspace& w_;
  Staged& staged_;
  const int first_group_, end_group_;
  const int64_t record_;
  Scale col_scales_[kColumns];
  bool are_usual_;   // all its rows and columns
  bool needs_care_;  // see exactness.cuh
};

// The same range of the tile's mirror image, if it has one. The whole tile must be staged.
template <class Functor, class Schedule, class Staged>
__device__ __forceinline__ bool store_mirror(const Problem& p, const Workspace& w,
                                             const Schedule& schedule, unsigned tile,
                                             Staged& staged, int first_group, int end_group) {
  if constexpr (Schedule::kMirrors) {
    if (!schedule.has_mirror(p, tile)) return false;
    __syncwarp();  // before its scales replace the tile's
    return Epilogue<Functor, true>(schedule.work(p, w, tile, true), w, staged, first_group,
                                   end_group)
        .store();
  }
  return false;
}

}  // namespace sgemm::fp16x3
