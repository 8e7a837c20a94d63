// A convolution's epilogue: certifies a tile's sums, and scatters them into the result.
#pragma once

#include "conv/products.cuh"
#include "ptx/pinned.cuh"

namespace sgemm::conv {

// The Lines of one tile, in shared memory.
struct TileLines {
  Line rows[kTile], cols[kTile];

  template <class Product>
  __device__ __forceinline__ void fill(const Product& product, const TileCorner& at, int thread,
                                       int threads) {
    for (int i = thread; i < kTile; i += threads) cols[i] = product.col(at, i);
    for (int i = threads - 1 - thread; i < product.tile_rows; i += threads) {
      rows[i] = product.row(at, i);
    }
  }
};

// A warp's place among those that store a tile.
struct Share {
  int index, warps;
};

// It lies in shared memory.
template <int kRows>
struct StagedSums {
  float sums[kRows][kTile + 33];
  TileLines lines;

  // Padded, so that a warp can read along a row or a column, and write a correlation's sums.
  __device__ __forceinline__ float& at(unsigned row, unsigned col) {
    return sums[row][col + col / 32 * 8];
  }

  template <class Product>
  __device__ __forceinline__ void store(const Product& product, unsigned tile, Share share) {
    const TileCorner corner = product.tiles.corner(tile);
    float* results = product.results(corner);
    const int rows = min(unsigned{kRows}, product.rows() - corner.row);
    bool is_careful = false;
    for (int i = threadIdx.x % 32; i < kTile; i += 32) {
      const Line &row = lines.rows[i % kRows], &col = lines.cols[i];
      is_careful |= needs_care(bits_of(row.scale.shrinkage) | bits_of(col.scale.shrinkage)) |
                    (Product::factor(col) != 1);
    }
    is_careful = __any_sync(~0u, is_careful);
    const unsigned failures =
        product.stores_along_rows()
            ? store_any<Product, true>(product, results, product.bounds(), share, is_careful)
        : product.has_plain_rows() && !is_careful
            ? store_plain_rows(product, results, product.bounds(), rows, share)
            : store_any<Product, false>(product, results, product.bounds(), share, is_careful);
    if (failures) product.tiles.failures[tile] = 1;
  }

 private:
  // What to store for one sum. With care, those that float32 would have exactly go to the repair.
  template <class Product>
  static __device__ __forceinline__ float finish(const Product& product, float scaled,
                                                 const Line& row, const Line& col, bool exists,
                                                 bool is_careful, unsigned& failures) {
    if (is_careful) scaled *= Product::factor(col);
    bool passed = is_certified(scaled, row.scale, col.scale);
    const float sum = unscaled(fmaf(scaled, product.share(row, col), scaled), row.scale, col.scale);
    if (is_careful) passed &= !may_be_inexact(scaled, row.scale, col.scale);
    failures += exists & !passed;
    return passed ? sum + row.bias : __uint_as_float(kFailed);
  }

  // Lanes take neighbours in memory: rows if kAlongRows, and else columns. Returns this thread's
  // count of failures.
  template <class Product, bool kAlongRows>
  __device__ __forceinline__ unsigned store_any(const Product& product, float* results,
                                                Bounds bounds, Share share, bool is_careful) {
    constexpr int kHeld = 2;
    const Line* inner = kAlongRows ? lines.rows : lines.cols;
    const Line* outer = kAlongRows ? lines.cols : lines.rows;
    unsigned failures = 0;
#pragma unroll 1
    for (int first = threadIdx.x % 32; first < (kAlongRows ? kRows : kTile); first += 32 * kHeld) {
      const Line held[kHeld] = {inner[first], inner[first + 32]};
#pragma unroll 2
      for (int i = share.index; i < (kAlongRows ? kTile : kRows); i += share.warps) {
        const Line other = outer[i];
#pragma unroll
        for (int j = 0; j < kHeld; ++j) {
          const Line &row = kAlongRows ? held[j] : other, &col = kAlongRows ? other : held[j];
          const int own = first + 32 * j;
          const float scaled = kAlongRows ? at(own, i) : at(i, own);
          const bool exists = bounds.hold(row.place, col.place);
          const float result = finish(product, scaled, row, col, exists, is_careful, failures);
          if (exists) results[row.place.offset + col.place.offset] = result;
        }
      }
    }
    return failures;
  }

  // The same along columns, in half the instructions, if the rows have no coordinates.
  template <class Product>
  __device__ __forceinline__ unsigned store_plain_rows(const Product& product, float* results,
                                                       Bounds bounds, int rows, Share share) {
    constexpr int kHeld = kTile / 32;
    const unsigned lane = threadIdx.x % 32;
    Line cols[kHeld];
    char* starts[kHeld];
    bool exists[kHeld];
#pragma unroll
    for (int j = 0; j < kHeld; ++j) {
      const Line& col = lines.cols[lane + 32 * j];
      cols[j] = col, exists[j] = pinned(bounds.hold(col.place, {}));
      starts[j] = reinterpret_cast<char*>(results + col.place.offset);
    }
    unsigned failures = 0;
#pragma unroll 2
    for (int i = share.index; i < rows; i += share.warps) {
      const Line row = lines.rows[i];
      float values[kHeld];
#pragma unroll
      for (int j = 0; j < kHeld; ++j) {
        values[j] = finish(product, at(i, lane + 32 * j), row, cols[j], exists[j], false, failures);
      }
#pragma unroll
      for (int j = 0; j < kHeld; ++j) {
        if (exists[j]) *reinterpret_cast<float*>(starts[j] + 4 * row.place.offset) = values[j];
      }
    }
    return failures;
  }
};

}  // namespace sgemm::conv
