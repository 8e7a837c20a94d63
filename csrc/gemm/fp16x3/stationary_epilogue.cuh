// The A-stationary variant's epilogue and repair, which go from registers straight to D.
#pragma once

#include "gemm/fp16x3/line.cuh"
#include "gemm/fp16x3/stationary_rows.cuh"
#include "kit/copy/tile_feed.cuh"
#include "kit/copy/vector_access.cuh"
#include "kit/epilogue.cuh"
#include "kit/fma/outer_product.cuh"

namespace sgemm::fp16x3::stationary {

using Sums = float[kSide / 8][4];

// Calls visit(a sum, the other one in its place, which of the thread's rows, its column).
template <class Visit>
__device__ __forceinline__ void for_each_sum(Sums& sums, const Sums& others, Visit visit) {
#pragma unroll
  for (int i = 0; i < kSide / 2; ++i)
    visit(sums[i / 4][i % 4], others[i / 4][i % 4], i / 2 % 2, i / 4 * 8 + i % 2 + first_col());
}

__device__ __forceinline__ float of_row(float own, int row) {
  return __shfl_sync(~0u, own, row, 2);
}

// Turns `total` into products, where all lines are usual.
__device__ __forceinline__ void unscale(Sums& total, const Sums& cross, Line own_row,
                                        const Line (&columns)[kSide]) {
  const Line rows[] = {{of_row(own_row.share, 0), of_row(own_row.factor, 0)},
                       {of_row(own_row.share, 1), of_row(own_row.factor, 1)}};
  for_each_sum(total, cross, [&](float& x, float small, int row, int col) {
    x = fmaf(joined(x, small, {rows[row].share}, {columns[col].share}),
             rows[row].factor * columns[col].factor, 0);  // never -0
  });
}

// The same for any lines. A product that fails becomes NaN. Returns whether this thread has one.
__device__ __forceinline__ bool certify(Sums& total, const Sums& cross, const Scale& own_row,
                                        const Scale* columns, bool has_integers) {
  Scale rows[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    rows[i] = {of_row(own_row.first, i),
               of_row(own_row.second, i),
               of_row(own_row.floor, i),
               {of_row(own_row.shrinkage.signed_share, i)}};
  }
  bool has_failed = false;
  const auto certify_all = [&](auto takes_care) {
    for_each_sum(total, cross, [&](float& x, float small, int i, int col) {
      const Scale column = columns[col];
      x = joined(x, small, rows[i].shrinkage, column.shrinkage);
      const bool fails =
          !is_certified(x, rows[i], column) |
          (takes_care.value && selected_by(rows[i].shrinkage, column.shrinkage) < 0 &&
           may_be_inexact(x, rows[i], column));
      x = either(fails, NAN, unscaled(x, rows[i], column) + 0.f);
      has_failed |= fails;
    });
  };
  has_integers ? certify_all(std::true_type{}) : certify_all(std::false_type{});
  return has_failed;
}

// Gives each product of a selection its one term, unless it has failed; see exactness.cuh.
__device__ __forceinline__ void read_selected(Sums& products, const Problem& tile,
                                              Shrinkage own_row, const Scale* columns,
                                              bool some_column_selects) {
  read_selected_rows(products, tile.from(0, first_row(), first_col()),
                     {{of_row(own_row.signed_share, 0)}, {of_row(own_row.signed_share, 1)}},
                     [](int i) { return i / 2 * 8 + i % 2; });
  if (!some_column_selects) return;
  for_each_sum(products, products, [&](float& x, float, int i, int col) {
    const int row = first_row() + 8 * i, k = selected_by(columns[col].shrinkage);
    if (k >= 0 && row < tile.m && !isnan(x)) x = one_term(tile, row, col, k);
  });
}

// A thread's products as runs of four, since a store costs as much for 32 bytes of a row as for
// 128.
class Fours {
 public:
  // Eight k of a tile's rows and then its columns, padded as in PipelinedTile.
  using Room = float[8][2 * kSide + 4];

  // Neighbouring lanes trade pairs.
  __device__ __forceinline__ explicit Fours(const Sums& products) {
    const bool odd = threadIdx.x % 2;
#pragma unroll
    for (int i = 0; i < kSide / 8; ++i) {
      const float *left = products[i / 2 * 2] + i % 2 * 2,
                  *right = products[i / 2 * 2 + 1] + i % 2 * 2;
      const float x = __shfl_xor_sync(~0u, either(odd, left[0], right[0]), 1),
                  y = __shfl_xor_sync(~0u, either(odd, left[1], right[1]), 1);
      fours_[i % 2][i / 2] = {either(odd, x, left[0]), either(odd, y, left[1]),
                              either(odd, right[0], x), either(odd, right[1], y)};
    }
  }

  // The whole block replaces each NaN by one chain of FMAs. With so short a K, it would cost more
  // to record the failures and come back for them.
  __device__ __forceinline__ void repair(const Problem& tile, Room& room) {
    constexpr int kDepth = std::extent_v<Room>;
    using Feed = TileFeed<kDepth, kSide, std::extent_v<Room, 1>, kThreads, Copy::kAnyStrides>;
    const int k = tile.k, padding = round_up(k, kDepth) - k, lane = threadIdx.x % 32;
    Feed a(tile.a.transposed(), at_most(tile.m, kSide), padding, threadIdx.x);
    Feed b(tile.b, at_most(tile.n, kSide), padding, threadIdx.x);
    // Neighbours that read one address read twice as fast, so each lane works for another.
    const int row = threadIdx.x / 32 * 16 + lane % 8, col = kSide + first_of_four(lane / 8);
    float sums[2][kSide / 4] = {};
    a.copy_first(room[0]), b.copy_first(room[0] + kSide);
#pragma unroll 1
    for (int left = k - kDepth;; left -= kDepth) {
      commit_copies();
      wait_for_copies<0>();
      __syncthreads();
#pragma unroll
      for (const auto& lines : room) {
        float of_a[] = {lines[row], lines[row + 8]}, of_b[kSide / 4];
        read_runs<16>(of_b, lines + col);
        add_outer_product(sums, of_a, of_b);
      }
      if (left <= 0) break;
      __syncthreads();
      a.copy_next(room[0], true, 0, 1), b.copy_next(room[0] + kSide, true, 0, 1);
    }
    auto& products = reinterpret_cast<decltype(sums)&>(fours_);
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) {
      float& x = products[i / 16][i % 16];
      x = either(isnan(x), __shfl_sync(~0u, sums[i / 16][i % 16], lane % 4 * 8 + lane / 4), x);
    }
  }

  template <class Functor>
  __device__ __forceinline__ void store(const Problem& tile) {
    const int col = first_of_four(threadIdx.x % 4), rows = tile.m - first_row(),
              cols = tile.n - col;
    const auto for_each_four = [&](auto view, auto visit) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        auto* first = view.data + (first_row() + 8 * row) * view.row_stride + col;
#pragma unroll
        for (int i = 0; i < kSide / 16; ++i) {
          if (8 * row < rows && 16 * i < cols) visit(fours_[row][i], four_at(first[16 * i]));
        }
      }
    };
    const auto add = [&](float4& four, float4 addends) {
      four = finish<Identity>(tile, four, addends);
    };
    if (tile.beta != 0) {
      for_each_four(tile.c, add);
    } else if (tile.alpha != 1) {
#pragma unroll
      for (int i = 0; i < kSide / 8; ++i) add(fours_[i / 4][i % 4], {});
    }
    apply_to_all<Functor>(tile, fours_);
    for_each_four(tile.d, [](const float4& four, float4& to) { to = four; });
  }

 private:
  // The first column of the lane that is `lane` among the four of its row. Runs are 16 apart.
  static __device__ __forceinline__ int first_of_four(int lane) {
    return lane / 2 * 4 + lane % 2 * 8;
  }

  float4 fours_[2][kSide / 16];
};

}  // namespace sgemm::fp16x3::stationary
