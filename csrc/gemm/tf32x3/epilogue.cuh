// tf32x3's epilogue: restores the results' size, logs those that need repair, and stores.
#pragma once

#include <cmath>
#include <type_traits>

#include "gemm/tf32x3/products.cuh"
#include "kit/epilogue.cuh"
#include "kit/halves/exactness.cuh"
#include "kit/halves/shrinkage.cuh"
#include "kit/lanes.cuh"

namespace sgemm::tf32x3 {

// A thread's results, laid out as in mma_tf32, but with the columns that ColumnPieces gave.
template <int kGroups>
struct Results {
  float at[kGroups][4];

  static __device__ __forceinline__ int first_col() { return threadIdx.x % 4 * 4; }

  // In the thread's upper or lower row, and in that run of 16 columns.
  __device__ __forceinline__ float4 four(int half, int run) const {
    const float *left = at[2 * run] + 2 * half, *right = at[2 * run + 1] + 2 * half;
    return make_float4(left[0], left[1], right[0], right[1]);
  }

  // Calls visit(result, row, col), with row and col counted from the thread's first.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) visit(at[i][j], j / 2 * 8, i / 2 * 16 + i % 2 * 2 + j % 2);
    }
  }

  // Calls visit(result, row, col, its address) for a view that starts at the thread's first.
  template <class T, class Visit>
  __device__ __forceinline__ void for_each_in(View<T> view, Visit visit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      T* address = view.from(0, 8 * half, 0).data;
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        visit(at[i / 2][2 * half + i % 2], 8 * half, i / 4 * 16 + i % 4, address);
        address += (i % 4 == 3 ? 13 : 1) * view.col_stride;
      }
    }
  }
};

// Adds back what truncation took, and undoes the scale. `cols` are the tile's, in shared memory.
template <int kGroups>
__device__ __forceinline__ void restore(Results<kGroups>& results, const Shrinkage (&rows)[2],
                                        const Shrinkage* cols) {
  cols = static_cast<const Shrinkage*>(__builtin_assume_aligned(cols + results.first_col(), 16));
  results.for_each([&](float& x, int row, int col) {
    x = fmaf(x, share_to_add(rows[row / 8], cols[col]), x) * (1 / (kTf32Scale * kTf32Scale));
  });
}

// Every failure of the split or the scale ends in Inf or NaN, so finite results are right.
__device__ __forceinline__ bool has_failed(float result) { return !(fabsf(result) < INFINITY); }

// Reads the results of selections, and fails integers that may be off; see exactness.cuh.
template <int kGroups>
__device__ __forceinline__ void keep_exact(const Problem& p, Results<kGroups>& results,
                                           const Shrinkage (&rows)[2], const Shrinkage* cols) {
  unsigned kinds = bits_of(rows[0]) | bits_of(rows[1]);
#pragma unroll
  for (int col = 0; col < 8 * kGroups; col += 32)
    kinds |= bits_of(cols[(col + threadIdx.x % 32) % (8 * kGroups)]);
  if (__builtin_expect(!__any_sync(~0u, needs_care(kinds)), true)) return;
  read_selected_rows(results.at, p.from(0, first_row(), results.first_col()), rows,
                     [](int i) { return i / 4 * 16 + i % 4; });
  // Huge values look like integers, but their results are too large to matter.
  bool may_matter = false;
#pragma unroll
  for (int col = 0; col < 8 * kGroups; col += 32)
    may_matter |= selected_by(cols[(col + threadIdx.x % 32) % (8 * kGroups)]) >= 0;
  float least[2] = {INFINITY, INFINITY};
  const int inside = p.n - results.first_col();  // the zeros beyond would always seem to matter
  results.for_each([&](float x, int row, int col) {
    if (col < inside) least[row / 8] = fminf(least[row / 8], fabsf(x));
  });
#pragma unroll
  for (int row = 0; row < 2; ++row)
    may_matter |= width_of(rows[row]) && selected_by(rows[row]) < 0 && least[row] <= kMostExact;
  if (!__any_sync(~0u, may_matter)) return;

  // The results go round through their registers, so that this rare loop need not be unrolled.
#pragma unroll 1
  for (int i = 0; i < kGroups; ++i) {
    const int first = results.first_col() + i / 2 * 16 + i % 2 * 2;
    float four[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int row = first_row() + j / 2 * 8, col = first + j % 2, k = selected_by(cols[col]);
      const float x = results.at[0][j];
      const bool is_off = (selected_by(rows[j / 2], cols[col]) < 0) &
                          may_have_missed_integer(x, rows[j / 2], cols[col]);
      const bool selects = (k >= 0) & (row < p.m) & !has_failed(x);
      const float term = one_term_if(selects, p, row, col, k);
      four[j] = either(selects, term, either(is_off, NAN, x));
    }
#pragma unroll
    for (int j = 0; j < 4 * kGroups; ++j) {
      results.at[j / 4][j % 4] = j + 4 < 4 * kGroups ? results.at[j / 4 + 1][j % 4] : four[j % 4];
    }
  }
}

enum class Failed { kNone, kSome, kAll };  // of a warp's results

template <class S>
__device__ __forceinline__ Failed log_failures(Results<S::kN / 8>& results, FailureLog<S>& log,
                                               int slot) {
  float probes[4] = {};  // several, so that their latencies overlap
  results.for_each([&](float x, int, int col) { probes[col % 4] = fmaf(x, 0, probes[col % 4]); });
  const bool any = __any_sync(~0u, (probes[0] + probes[1]) + (probes[2] + probes[3]) != 0);
  if (threadIdx.x % 32 == 0) log.warp_failed[slot][first_row() / 16] = any;
  if (!any) return Failed::kNone;

  unsigned masks[2][FailureLog<S>::kWords] = {};
  results.for_each([&](float x, int row, int col) {
    if (has_failed(x)) masks[row / 8][col / 32] |= 1u << col % 32;
  });
  unsigned in_all = ~0u;
#pragma unroll
  for (int i = 0; i < 2 * log.kWords; ++i) {
    unsigned mask = masks[i % 2][i / 2] << results.first_col();
    mask |= __shfl_xor_sync(~0u, mask, 1);
    mask |= __shfl_xor_sync(~0u, mask, 2);
    if (results.first_col() == 0) log.masks[slot][first_row() + i % 2 * 8][i / 2] = mask;
    in_all &= mask;
  }
  return __all_sync(~0u, in_all == ~0u) ? Failed::kAll : Failed::kSome;
}

// A warp's room for turning its results round, so that it can store 32 neighbours at a time.
using StoreRoom = float[8][32 + 4];

// For rows that are not aligned. Stored from where it lies, each float would touch its own sector.
template <int kGroups>
__device__ __forceinline__ void store_lines(const Problem& p, const Results<kGroups>& results,
                                            StoreRoom* rooms) {
  const int lane = threadIdx.x % 32, top = uniform(first_row()), cols = uniform<int>(p.n);
  const int all_rows = uniform<int>(p.m - top);
  StoreRoom& room = rooms[top / 16];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int rows = all_rows - 8 * half;
    float* const first = &p.d(top + 8 * half, 0) + lane;
#pragma unroll
    for (int col = 0; col < 8 * kGroups; col += 32) {
      if (rows <= 0 || col >= cols) continue;
#pragma unroll
      for (int run = 0; run < 2; ++run)
        four_at(room[lane / 4][16 * run + lane % 4 * 4]) = results.four(half, col / 16 + run);
      __syncwarp();
      float line[8];
#pragma unroll
      for (int row = 0; row < 8; ++row) line[row] = room[row][lane];
      __syncwarp();
      float* to = first;
#pragma unroll
      for (int row = 0; row < 8; ++row, to += p.d.row_stride) {
        if (row < rows && col + lane < cols) to[col] = line[row];
      }
    }
  }
}

// The repair overwrites what failed. If D is C, it must still find the addend there. `spent` is the
// last step's B, which the producers have split, and do not refill until the next tile begins.
template <class Functor, class S>
__device__ __forceinline__ void store_tile(const Problem& p, Results<S::kN / 8>& results,
                                           RawTile<S::kN>& spent) {
  constexpr bool kHasRoom = sizeof(spent) >= S::kM / 16 * sizeof(StoreRoom);
  const int rows = p.m - first_row(), cols = p.n - results.first_col();
  const Input c = p.c.from(0, first_row(), results.first_col());
  const Output d = p.d.from(0, first_row(), results.first_col());
  // All addends are read before any store, or each load would wait for the store before it.
  uint64_t failed = 0;
  if (p.beta == 0) {
    if (p.alpha != 1) results.for_each([&](float& x, int, int) { x = finish<Identity>(p, x, 0); });
  } else {
    results.for_each_in(c, [&](float& x, int i, int j, const float* addend) {
      const float value = i < rows && j < cols ? *addend : 0;
      failed |= uint64_t{has_failed(x)} << (&x - results.at[0]);
      x = has_failed(x) ? value : finish<Identity>(p, x, value);
    });
  }
  apply_to_all<Functor>(p, results.at, failed);
  if (p.d.has_rows_of_fours(p.n)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (8 * half >= rows) break;
      float4* fours = reinterpret_cast<float4*>(&d(8 * half, 0));
#pragma unroll
      for (int run = 0; run < S::kN / 16; ++run) {
        if (16 * run < cols) fours[4 * run] = results.four(half, run);
      }
    }
  } else if (kHasRoom && p.d.col_stride == 1) {
    if constexpr (kHasRoom) store_lines(p, results, reinterpret_cast<StoreRoom*>(spent.values));
  } else {
    results.for_each_in(d, [&](float x, int i, int j, float* to) {
      if (i < rows && j < cols) *to = x;
    });
  }
}

}  // namespace sgemm::tf32x3
