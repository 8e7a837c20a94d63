// fp16x3's mainloop between a convolution's loader and its epilogue. As in a product, each SM keeps
// one block of eight multipliers, three certifiers and a loader.
#include "conv/products.cuh"
#include "gemm/fp16x3/mainloop.cuh"
#include "ptx/named_barrier.cuh"
#include "ptx/pinned.cuh"
#include "ptx/registers.cuh"
#include "runtime/launch.cuh"
#include "tile/stage_ring.cuh"

namespace sgemm::conv {
namespace {

constexpr int kStages = 4;
constexpr int kCertifiers = 3, kMultipliers = 8, kThreads = 32 * (1 + kCertifiers + kMultipliers);

using Ring = StageRing<kStages>;

struct Storage {
  fp16x3::Stage stages[kStages];
  float sums[kTile][kTile + 33];
  TileLines lines;
  Ring ring;
  Barrier tile_full, tile_free;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // Padded, so that a warp can read along a row or a column, and write a correlation's sums.
  __device__ __forceinline__ float& sum_at(unsigned row, unsigned col) {
    return sums[row][col + col / 32 * 8];
  }
#endif
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class Product>
__device__ __forceinline__ void run_loader(Storage& shared, const Product& product) {
  constexpr unsigned kPlaneBytes = sizeof(fp16x3::Slab::Plane);
  constexpr unsigned kRunBytes = kPlaneBytes / Product::kRunsOfB;
  const unsigned a_bytes = product.tile_rows * (kPlaneBytes / kTile);
  Ring::Cursor cursor;
  for (unsigned tile = blockIdx.x; tile < product.tiles.tiles(); tile += gridDim.x) {
    const TileCorner at = product.tiles.corner(tile);
    for (unsigned step = 0; step < at.k_count; ++step, cursor.advance()) {
      const Planes a = product.a(at, step);
      Planes b[Product::kRunsOfB];
#pragma unroll
      for (int run = 0; run < Product::kRunsOfB; ++run) b[run] = product.b(at, step, run);
      fp16x3::Stage& stage = shared.stages[cursor.stage];
      Barrier& full = shared.ring.begin_filling(cursor, 2 * (a_bytes + kPlaneBytes));
      bulk_copy(&stage.a_high, a.high, a_bytes, full);
      bulk_copy(&stage.a_low, a.low, a_bytes, full);
#pragma unroll
      for (int run = 0; run < Product::kRunsOfB; ++run) {
        const int row = run * kTile / Product::kRunsOfB;
        bulk_copy(&stage.b_high.at(row, 0), b[run].high, kRunBytes, full);
        bulk_copy(&stage.b_low.at(row, 0), b[run].low, kRunBytes, full);
      }
    }
  }
}

// One estimate serves every result.
struct UniformShrinkage {
  Shrinkage share;

  __device__ __forceinline__ void join(fp16x3::Accumulator& total,
                                       const fp16x3::Accumulator& cross) const {
    fp16x3::for_each_result([&](int i, int j) {
      total[i][j] = fp16x3::joined(total[i][j], cross[i][j], share, share);
    });
  }
};

template <class Product>
__device__ __forceinline__ void run_multiplier(Storage& shared, const Product& product, int warp) {
  const Tally* tallies = product.tiles.tallies;
  const UniformShrinkage shrinkage{
      share_to_add(tallies[0].shrinkage(tallies[1]), tallies[1].shrinkage(tallies[0]))};
  Ring::Cursor cursor;
  for (unsigned tile = blockIdx.x, parity = 0; tile < product.tiles.tiles();
       tile += gridDim.x, parity ^= 1) {
    fp16x3::Accumulator total = {};
    const int steps = product.tiles.corner(tile).k_count;
    fp16x3::multiply_tile(shared, cursor, steps, warp / 4 * 64, shrinkage, total);
    shared.tile_free.wait(parity ^ 1);
    const unsigned lane = threadIdx.x % 32;
    // One address and 64 constants, or the compiler would work out each address anew.
    float* own = &shared.sum_at(16 * warp + lane / 4, Product::col_of(lane % 4 * 2));
    fp16x3::for_each_result([&](int i, int j) {
      own[&shared.sum_at(j / 2 * 8, Product::col_of(8 * i + j % 2)) - shared.sums[0]] = total[i][j];
    });
    shared.tile_full.arrive();
  }
}

// What to store for one sum.
__device__ __forceinline__ float finish(float scaled, const Line& row, const Scale& col,
                                        bool exists, unsigned& failures) {
  const bool passed = is_certified(scaled, row.scale, col);
  const float result = unscaled(scaled, row.scale, col) + row.bias;
  failures += exists & !passed;
  return passed ? result : __uint_as_float(kFailed);
}

// Lanes take neighbours in memory: rows if kAlongRows, and else columns. Returns this thread's
// count of failures.
template <bool kAlongRows>
__device__ __forceinline__ unsigned store_tile(Storage& shared, float* results, Bounds bounds,
                                               int rows, int warp) {
  constexpr int kHeld = 2;
  const Line* inner = kAlongRows ? shared.lines.rows : shared.lines.cols;
  const Line* outer = kAlongRows ? shared.lines.cols : shared.lines.rows;
  unsigned failures = 0;
#pragma unroll 1
  for (int first = threadIdx.x % 32; first < (kAlongRows ? rows : kTile); first += 32 * kHeld) {
    const Line held[kHeld] = {inner[first], inner[first + 32]};
#pragma unroll 2
    for (int i = warp; i < (kAlongRows ? kTile : rows); i += kCertifiers) {
      const Line other = outer[i];
#pragma unroll
      for (int j = 0; j < kHeld; ++j) {
        const Line &row = kAlongRows ? held[j] : other, &col = kAlongRows ? other : held[j];
        const int own = first + 32 * j;
        const float scaled = kAlongRows ? shared.sum_at(own, i) : shared.sum_at(i, own);
        const bool exists = bounds.hold(row.place, col.place);
        const float result = finish(scaled, row, col.scale, exists, failures);
        if (exists) results[row.place.offset + col.place.offset] = result;
      }
    }
  }
  return failures;
}

// The same along columns, in half the instructions, if the rows have no coordinates.
__device__ __forceinline__ unsigned store_plain_rows(Storage& shared, float* results, Bounds bounds,
                                                     int rows, int warp) {
  constexpr int kHeld = kTile / 32;
  const unsigned lane = threadIdx.x % 32;
  Scale cols[kHeld];
  char* starts[kHeld];
  bool exists[kHeld];
#pragma unroll
  for (int j = 0; j < kHeld; ++j) {
    const Line& col = shared.lines.cols[lane + 32 * j];
    cols[j] = col.scale, exists[j] = pinned(bounds.hold(col.place, {}));
    starts[j] = reinterpret_cast<char*>(results + col.place.offset);
  }
  unsigned failures = 0;
#pragma unroll 2
  for (int i = warp; i < rows; i += kCertifiers) {
    const Line row = shared.lines.rows[i];
    float values[kHeld];
#pragma unroll
    for (int j = 0; j < kHeld; ++j) {
      values[j] = finish(shared.sum_at(i, lane + 32 * j), row, cols[j], exists[j], failures);
    }
#pragma unroll
    for (int j = 0; j < kHeld; ++j) {
      if (exists[j]) *reinterpret_cast<float*>(starts[j] + 4 * row.place.offset) = values[j];
    }
  }
  return failures;
}

template <class Product>
__device__ __forceinline__ void run_certifier(Storage& shared, const Product& product, int warp) {
  constexpr int kBarrier = 1, kTeam = 32 * kCertifiers;
  for (unsigned tile = blockIdx.x, parity = 0; tile < product.tiles.tiles();
       tile += gridDim.x, parity ^= 1) {
    const TileCorner at = product.tiles.corner(tile);
    shared.lines.fill(product, at, 32 * warp + threadIdx.x % 32, kTeam);
    barrier_sync(kBarrier, kTeam);
    shared.tile_full.wait(parity);
    float* results = product.results(at);
    const unsigned failures =
        product.stores_along_rows()
            ? store_tile<true>(shared, results, product.bounds(), product.tile_rows, warp)
        : product.has_plain_rows()
            ? store_plain_rows(shared, results, product.bounds(),
                               min(product.tile_rows, product.rows() - at.row), warp)
            : store_tile<false>(shared, results, product.bounds(), product.tile_rows, warp);
    shared.tile_free.arrive();
    if (failures) atomicAdd(&product.tiles.failures[tile], failures);
    __syncwarp();
    barrier_sync(kBarrier, kTeam);  // before the next tile's lines replace these
  }
}

#endif  // sm_90a

template <class Product>
__global__ void __launch_bounds__(kThreads, 1) multiply(const __grid_constant__ Product product) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Storage& shared = dynamic_shared<Storage>();
  const int multipliers = product.tile_rows / 16;
  if (threadIdx.x == 0) {
    shared.ring.init(multipliers);
    shared.tile_full.init(32 * multipliers);
    shared.tile_free.init(32 * kCertifiers);
    publish_barriers();
  }
  __syncthreads();

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp >= kMultipliers) {
    shrink_registers_to<72>();
    if (warp < kMultipliers + kCertifiers) {
      run_certifier(shared, product, warp - kMultipliers);
    } else if (threadIdx.x % 32 == 0) {
      run_loader(shared, product);
    }
  } else {
    grow_registers_to<216>();
    if (warp < multipliers) run_multiplier(shared, product, warp);
  }
#endif
}

}  // namespace

template <class Product>
void launch_multiply(const Product& product, const Context& context) {
  const int blocks = at_most(product.tiles.tiles(), context.device.sm_count);
  launch(multiply<Product>, {blocks, dim3(kThreads), sizeof(Storage)}, context, product);
}

template void launch_multiply(const Correlation&, const Context&);
template void launch_multiply(const WeightSums&, const Context&);

}  // namespace sgemm::conv
