// Recomputes from the tensors themselves the results that were not certified: a few of a tile one
// by one, and more of them with the whole tile, on the float64 tensor cores. A term with an absent
// factor is left out, so Inf and NaN reach only the results that read them.
#include "conv/products.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/mma.cuh"
#include "tile/vector_access.cuh"
#include "tile/warp_sum.cuh"

namespace sgemm::conv {
namespace {

constexpr int kSide = 16, kThreads = kSide * kSide;
constexpr int kRows = kTile / 2, kResident = 2;  // a block takes so many rows of a tile
constexpr int kMostSingles = 16;                 // more take longer than the whole tile

// The factors of kSide terms.
struct Batch {
  alignas(16) float a[kSide][kRows + 4], b[kSide][kTile + 4];
};

struct Storage {
  TileLines lines;
  Place in_tensors[2][kTile];  // of the rows and of the columns, in one step
  Batch batches[2];
  unsigned singles[kMostSingles], count;
  float of_warps[kThreads / 32];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL  // no other code can fail

template <class Product>
class TileRepair {
 public:
  __device__ __forceinline__ TileRepair(Storage& shared, const Product& product, unsigned tile,
                                        int first_row)
      : shared_(shared),
        product_(product),
        at_(product.tiles.corner(tile)),
        terms_(at_.k_count * kStepK),
        first_row_(first_row) {
    __syncthreads();
    shared.lines.fill(product, at_, threadIdx.x, kThreads);
    if (threadIdx.x == 0) shared.count = 0;
    __syncthreads();
  }

  __device__ __forceinline__ void run_singly() {
    constexpr int kInFlight = 16;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < kRows * kTile; first += kInFlight * kThreads) {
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
        const unsigned step = term / kStepK, run = col / (kTile / Product::kRunsOfB);
        const float* a =
            product_.tensor_a().entry(at_.matrix, product_.row_in_a(at_, first_row_ + row, step),
                                      product_.term_in_a(at_, term));
        const float* b = product_.tensor_b().entry(at_.matrix, product_.col_in_b(at_, col, step),
                                                   product_.term_in_b(at_, term, run));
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

  // A thread owns 4 x 8 results. It multiplies a batch of kSide terms while it waits for the next.
  __device__ __forceinline__ void run_whole() {
    Sums sums;
    // The places without a failed result start as NaN, so that they do not keep the loop going.
    unsigned failed = 0;
#pragma unroll 8
    for (int i = 0; i < kRows / kSide * kOwn; ++i)
      failed |= unsigned{has_failed(own_row(i), own_col(i))} << i;
    if (!__syncthreads_or(failed)) return;
    for_each_own(sums, [&](double& sum, int i) { sum = failed >> i & 1 ? 0 : NAN; });
    bool has_special = false;
    for (unsigned next = 0;; next += kSide) {
      const Batch& ready = shared_.batches[next / kSide % 2];
      Batch& coming = shared_.batches[1 - next / kSide % 2];
      if (next % kStepK == 0) place_lines(next / kStepK);
      has_special = __syncthreads_or(has_special);
      const unsigned present = next < terms_ ? fetch(next + own_term(), coming) : 0;
      bool has_number = true;
      if (has_special) {
        add_present_products(sums, ready);
        has_number = false;
        for_each_own(sums, [&](double sum, int) { has_number |= sum == sum; });
      } else if (next > 0) {
        add_products(sums, ready);
      }
      wait_for_copies<0>();
      if (!__syncthreads_or(has_number) || next == terms_) break;  // NaN is final
      has_special = mark_absent(coming, present);
    }
    for_each_own(sums, [&](double sum, int i) {
      if (failed >> i & 1) store(own_row(i), own_col(i), sum);
    });
  }

 private:
  static constexpr int kOwn = kTile / kSide;
  static constexpr unsigned kAbsent = 0x80000000;  // -0, since a zero that is there becomes +0

  // A warp has 32 x 32 of them, as 2 x 4 of mma's results whose rows and columns interleave.
  using Sums = double[2][4][4];

  static __device__ __forceinline__ int warps_row() { return threadIdx.x / 128 * 32; }
  static __device__ __forceinline__ int warps_col() { return threadIdx.x / 32 % 4 * 32; }

  // Of the thread's sum with that index.
  static __device__ __forceinline__ int own_row(int i) {
    return warps_row() + threadIdx.x % 32 / 4 * 4 + i / kOwn;
  }
  static __device__ __forceinline__ int own_col(int i) {
    return warps_col() + threadIdx.x % 4 * kOwn + i % kOwn;
  }

  // Calls visit(sum, its index).
  template <class Visit>
  static __device__ __forceinline__ void for_each_own(Sums& sums, Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * kOwn; ++i) visit(sums[i / 16][i % 4][i / 4 % 4], i);
  }

  // The order of the terms is free, so a thread gives each instruction two neighbours.
  __device__ __forceinline__ void add_products(Sums& sums, const Batch& batch) const {
#pragma unroll
    for (int eight = 0; eight < kSide; eight += 8) {
      float a[2][4], b[2][4];
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const int term = eight + threadIdx.x % 4 * 2 + k;
        read_runs<4>(a[k], &batch.a[term][own_row(0)]);
        read_runs<4>(b[k], &batch.b[term][warps_col() + threadIdx.x % 32 / 4 * 4]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = i / 4 * 2, col = i % 4;
        mma_float64(sums[i / 4][col], {a[0][row], a[0][row + 1], a[1][row], a[1][row + 1]},
                    {b[0][col], b[1][col]});
      }
    }
  }

  __device__ __forceinline__ void add_present_products(Sums& sums, const Batch& batch) const {
#pragma unroll 1
    for (int term = 0; term < kSide; ++term) {
      float a[4], b[kOwn];
      read_runs<4>(a, &batch.a[term][own_row(0)]);
      read_runs<4>(b, &batch.b[term][own_col(0)]);
      for_each_own(sums, [&](double& sum, int i) {
        const float x = a[i / kOwn], y = b[i % kOwn];
        if (__float_as_uint(x) != kAbsent && __float_as_uint(y) != kAbsent) sum += double{x} * y;
      });
    }
  }

  // A warp fetches 8 terms of 4 lines, which suits a tensor that lies either way.
  static __device__ __forceinline__ int own_term() {
    return threadIdx.x % 8 + threadIdx.x / 32 % 2 * 8;
  }
  static __device__ __forceinline__ int own_line(int index) {
    return threadIdx.x / 8 % 4 + threadIdx.x / 64 * 4 + index * kSide;
  }

  // Calls visit(the place of one of this thread's factors, whether it is of B, its index there).
  template <class Visit>
  static __device__ __forceinline__ void for_each_factor(Batch& batch, Visit visit) {
#pragma unroll
    for (int i = 0; i < kRows / kSide; ++i) visit(batch.a[own_term()][own_line(i)], false, i);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) visit(batch.b[own_term()][own_line(i)], true, i);
  }

  __device__ __forceinline__ void place_lines(unsigned step) {
    const int line = threadIdx.x % kTile;
    shared_.in_tensors[threadIdx.x / kTile][line] =
        threadIdx.x < kTile ? product_.row_in_a(at_, first_row_ + line % kRows, step)
                            : product_.col_in_b(at_, line, step);
  }

  // Starts the copies, and returns a bit for each factor that is present.
  __device__ __forceinline__ unsigned fetch(unsigned term, Batch& batch) const {
    constexpr int kInRun = kOwn / Product::kRunsOfB;
    unsigned present = 0;
    Place of_term = product_.term_in_a(at_, term);
    for_each_factor(batch, [&](float& to, bool is_b, int i) {
      if (is_b && i % kInRun == 0) of_term = product_.term_in_b(at_, term, i / kInRun);
      const Matrix& from = is_b ? product_.tensor_b() : product_.tensor_a();
      const Place line = shared_.in_tensors[is_b][own_line(i)];
      const bool is_present = from.bounds.hold(line, of_term);
      copy_async<1>(&to, from.of_group(at_.matrix) + of_term.offset + line.offset, is_present);
      present |= unsigned{is_present} << (is_b * kOwn + i);
    });
    commit_copies();
    return present;
  }

  // Returns whether any of this thread's factors is Inf or NaN.
  static __device__ __forceinline__ bool mark_absent(Batch& batch, unsigned present) {
    bool has_special = false;
    for_each_factor(batch, [&](float& x, bool is_b, int i) {
      has_special |= !(fabsf(x) < INFINITY);
      x = present >> (is_b * kOwn + i) & 1 ? x + 0.f : __uint_as_float(kAbsent);
    });
    return has_special;
  }

  // Null if the tile has no result there.
  __device__ __forceinline__ float* result_at(int row, int col) const {
    const Place &a = shared_.lines.rows[first_row_ + row].place, &b = shared_.lines.cols[col].place;
    return product_.bounds().hold(a, b) ? product_.results(at_) + (a.offset + b.offset) : nullptr;
  }

  __device__ __forceinline__ bool has_failed(int row, int col) const {
    const float* result = result_at(row, col);
    return result && __float_as_uint(*result) == kFailed;
  }

  __device__ __forceinline__ void store(int row, int col, float sum) const {
    if (float* result = result_at(row, col))
      *result = sum + shared_.lines.rows[first_row_ + row].bias;
  }

  Storage& shared_;
  const Product& product_;
  const TileCorner at_;
  const unsigned terms_;
  const int first_row_;
};

#endif  // sm_90a

// Blocks that find no failure, as nearly all do, read one count for each of their tiles at once.
template <class Product>
__global__ void __launch_bounds__(kThreads, kResident)
    repair(const __grid_constant__ Product product) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Tiles& tiles = product.tiles;
  const unsigned in_tile = product.tile_rows / kRows;
  const int64_t parts = int64_t{tiles.tiles()} * in_tile;
  bool has_failures = false;
  for (int64_t part = blockIdx.x + int64_t{threadIdx.x} * gridDim.x; part < parts;
       part += kThreads * gridDim.x) {
    has_failures |= tiles.failures[part / in_tile] > 0;
  }
  if (!__syncthreads_or(has_failures)) return;
  for (int64_t part = blockIdx.x; part < parts; part += gridDim.x) {
    const unsigned failures = tiles.failures[part / in_tile];
    if (failures == 0) continue;
    TileRepair<Product> repair(dynamic_shared<Storage>(), product, part / in_tile,
                               part % in_tile * kRows);
    failures <= kMostSingles ? repair.run_singly() : repair.run_whole();
  }
#endif
}

}  // namespace

template <class Product>
void launch_repair(const Product& product, const Context& context) {
  const int64_t parts = int64_t{product.tiles.tiles()} * product.tile_rows / kRows;
  const int blocks = at_most(parts, kResident * context.device.sm_count);
  launch(repair<Product>, starting_early({blocks, kThreads, sizeof(Storage)}), context, product);
}

template void launch_repair(const Correlation&, const Context&);
template void launch_repair(const WeightSums&, const Context&);

}  // namespace sgemm::conv
