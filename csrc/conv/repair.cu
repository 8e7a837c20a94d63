// Recomputes in float32 FMA, from the tensors themselves, the results that were not certified: a
// few of a tile one by one, and more of them with the whole tile. A term with an absent factor is
// left out, so Inf and NaN reach only the results that read them.
#include "conv/products.cuh"
#include "tile/outer_product.cuh"
#include "tile/vector_access.cuh"
#include "tile/warp_sum.cuh"

namespace sgemm::conv {
namespace {

constexpr int kSide = 16, kThreads = kSide * kSide;
constexpr int kMostSingles = 64;

struct Storage {
  TileLines lines;
  alignas(16) float a[kSide][kTile + 4], b[kSide][kTile + 4];  // for each of kSide terms
  unsigned singles[kMostSingles], count;
  float of_warps[kThreads / 32];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL  // no other code can fail

template <class Product>
class TileRepair {
 public:
  __device__ __forceinline__ TileRepair(Storage& shared, const Product& product, unsigned tile)
      : shared_(shared),
        product_(product),
        at_(product.tiles.corner(tile)),
        terms_(at_.k_count * kStepK) {
    __syncthreads();
    shared.lines.fill(product, at_, threadIdx.x, kThreads);
    if (threadIdx.x == 0) shared.count = 0;
    __syncthreads();
  }

  __device__ __forceinline__ void run_singly() {
    constexpr int kInFlight = 16;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < product_.tile_rows * kTile;
         first += kInFlight * kThreads) {
      unsigned bits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float* result = result_at(first / kTile + i * (kThreads / kTile), first % kTile);
        bits[i] = result ? __float_as_uint(*result) : 0;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (bits[i] == kFailed)
          shared_.singles[atomicAdd(&shared_.count, 1)] = first + i * kThreads;
      }
    }
    __syncthreads();
    for (unsigned i = 0; i < shared_.count; ++i) {
      const int row = shared_.singles[i] / kTile, col = shared_.singles[i] % kTile;
      float sum = 0;
      for (unsigned term = threadIdx.x; term < terms_; term += kThreads) {
        const float *a = product_.factor_a(at_, row, term), *b = product_.factor_b(at_, col, term);
        if (a && b) sum = fmaf(*a, *b, sum);
      }
      sum = sum_over_warp(sum);
      if (threadIdx.x % 32 == 0) shared_.of_warps[threadIdx.x / 32] = sum;
      __syncthreads();
      if (threadIdx.x == 0) {
        for (int warp = 1; warp < kThreads / 32; ++warp) sum += shared_.of_warps[warp];
        store(row, col, sum);
      }
      __syncthreads();
    }
  }

  // A thread owns four runs of 4 x 4 results.
  __device__ __forceinline__ void run_whole() {
    const int down = threadIdx.x / kSide, across = threadIdx.x % kSide;
    float sums[kOwn][kOwn] = {};
    for (unsigned first = 0; first < terms_; first += kSide) {
      const bool has_special = __syncthreads_or(fetch(first + across, across, down * kOwn));
#pragma unroll 1
      for (int term = 0; term < kSide; ++term) {
        float a[kOwn], b[kOwn];
        read_runs<kTile / 2>(a, &shared_.a[term][4 * down]);
        read_runs<kTile / 2>(b, &shared_.b[term][4 * across]);
        has_special ? add_present_products(sums, a, b) : add_outer_product(sums, a, b);
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const unsigned row = i / 4 * (kTile / 2) + 4 * down + i % 4;
      if (row >= product_.tile_rows) continue;
#pragma unroll
      for (int j = 0; j < kOwn; ++j)
        store(row, j / 4 * (kTile / 2) + 4 * across + j % 4, sums[i][j]);
    }
  }

 private:
  static constexpr int kOwn = kTile / kSide;
  static constexpr unsigned kAbsent = 0x80000000;  // -0, since a zero that is there becomes +0

  // One term's factors for kOwn rows and columns. Returns whether any is Inf or NaN.
  __device__ __forceinline__ bool fetch(unsigned term, int place, int first) {
    bool has_special = false;
    const auto value_of = [&](const float* factor) {
      const float x = factor ? *factor + 0.f : __uint_as_float(kAbsent);
      has_special |= !(fabsf(x) < INFINITY);
      return x;
    };
#pragma unroll
    for (int i = first; i < first + kOwn; ++i) {
      shared_.a[place][i] = value_of(product_.factor_a(at_, i, term));
      shared_.b[place][i] = value_of(product_.factor_b(at_, i, term));
    }
    return has_special;
  }

  static __device__ __forceinline__ void add_present_products(float (&sums)[kOwn][kOwn],
                                                              const float (&a)[kOwn],
                                                              const float (&b)[kOwn]) {
#pragma unroll
    for (int i = 0; i < kOwn * kOwn; ++i) {
      const float x = a[i / kOwn], y = b[i % kOwn];
      float& sum = sums[i / kOwn][i % kOwn];
      if (__float_as_uint(x) != kAbsent && __float_as_uint(y) != kAbsent) sum = fmaf(x, y, sum);
    }
  }

  // Null if the tile has no result there.
  __device__ __forceinline__ float* result_at(int row, int col) const {
    const Place &a = shared_.lines.rows[row].place, &b = shared_.lines.cols[col].place;
    return product_.bounds().hold(a, b) ? product_.results(at_) + (a.offset + b.offset) : nullptr;
  }

  __device__ __forceinline__ void store(int row, int col, float sum) const {
    if (float* result = result_at(row, col)) *result = sum + shared_.lines.rows[row].bias;
  }

  Storage& shared_;
  const Product& product_;
  const TileCorner at_;
  const unsigned terms_;
};

#endif  // sm_90a

// Blocks that find no failure, as nearly all do, read one count for each of their tiles at once.
template <class Product>
__global__ void __launch_bounds__(kThreads) repair(const __grid_constant__ Product product) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Tiles& tiles = product.tiles;
  bool has_failures = false;
  for (int64_t tile = blockIdx.x + int64_t{threadIdx.x} * gridDim.x; tile < tiles.tiles();
       tile += kThreads * gridDim.x) {
    has_failures |= tiles.failures[tile] > 0;
  }
  if (!__syncthreads_or(has_failures)) return;
  for (unsigned tile = blockIdx.x; tile < tiles.tiles(); tile += gridDim.x) {
    const unsigned failures = tiles.failures[tile];
    if (failures == 0) continue;
    TileRepair<Product> repair(dynamic_shared<Storage>(), product, tile);
    failures <= kMostSingles ? repair.run_singly() : repair.run_whole();
  }
#endif
}

}  // namespace

template <class Product>
void launch_repair(const Product& product, const Context& context) {
  const int blocks = at_most(product.tiles.tiles(), 2 * context.device.sm_count);
  launch(repair<Product>, early_grid(blocks, kThreads, sizeof(Storage)), context, product);
}

template void launch_repair(const Correlation&, const Context&);
template void launch_repair(const WeightSums&, const Context&);

}  // namespace sgemm::conv
