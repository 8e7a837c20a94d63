// A convolution's epilogue: certifies a tile's sums, and scatters them into the result.
#pragma once

#include "conv/products.cuh"
#include "ptx/pinned.cuh"

namespace sgemm::conv {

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
    const unsigned failures =
        product.stores_along_rows() ? store_any<true>(results, product.bounds(), share)
        : product.has_plain_rows()  ? store_plain_rows(results, product.bounds(), rows, share)
                                    : store_any<false>(results, product.bounds(), share);
    if (failures) atomicAdd(&product.tiles.failures[tile], failures);
  }

 private:
  // What to store for one sum.
  static __device__ __forceinline__ float finish(float scaled, const Line& row, const Scale& col,
                                                 bool exists, unsigned& failures) {
    const bool passed = is_certified(scaled, row.scale, col);
    const float result = unscaled(scaled, row.scale, col) + row.bias;
    failures += exists & !passed;
    return passed ? result : __uint_as_float(kFailed);
  }

  // Lanes take neighbours in memory: rows if kAlongRows, and else columns. Returns this thread's
  // count of failures.
  template <bool kAlongRows>
  __device__ __forceinline__ unsigned store_any(float* results, Bounds bounds, Share share) {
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
          const float result = finish(scaled, row, col.scale, exists, failures);
          if (exists) results[row.place.offset + col.place.offset] = result;
        }
      }
    }
    return failures;
  }

  // The same along columns, in half the instructions, if the rows have no coordinates.
  __device__ __forceinline__ unsigned store_plain_rows(float* results, Bounds bounds, int rows,
                                                       Share share) {
    constexpr int kHeld = kTile / 32;
    const unsigned lane = threadIdx.x % 32;
    Scale cols[kHeld];
    char* starts[kHeld];
    bool exists[kHeld];
#pragma unroll
    for (int j = 0; j < kHeld; ++j) {
      const Line& col = lines.cols[lane + 32 * j];
      cols[j] = col.scale, exists[j] = pinned(bounds.hold(col.place, {}));
      starts[j] = reinterpret_cast<char*>(results + col.place.offset);
    }
    unsigned failures = 0;
#pragma unroll 2
    for (int i = share.index; i < rows; i += share.warps) {
      const Line row = lines.rows[i];
      float values[kHeld];
#pragma unroll
      for (int j = 0; j < kHeld; ++j) {
        values[j] = finish(at(i, lane + 32 * j), row, cols[j], exists[j], failures);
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
