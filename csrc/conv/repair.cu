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
constexpr int kRows = kTile / 2, kResident = 2;  // a block takes so many rows of a tile
constexpr int kMostSingles = 16;                 // more take longer than the whole tile

struct Storage {
  TileLines lines;
  Place in_tensors[2][kTile];  // of the rows and of the columns, in one step
  alignas(16) float a[kSide][kRows + 4], b[kSide][kTile + 4];  // for each of kSide terms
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

  // A thread owns runs of 4 x 4 results, half a tile apart. It multiplies a batch of kSide terms
  // while it waits for the next.
  __device__ __forceinline__ void run_whole() {
    float sums[kRows / kSide][kOwn];
    // The places without a failed result start as NaN, so that they do not keep the loop going.
    unsigned failed = 0;
#pragma unroll 8
    for (int i = 0; i < kRows / kSide * kOwn; ++i)
      failed |= unsigned{has_failed(own_row(i), own_col(i))} << i;
    if (!__syncthreads_or(failed)) return;
    for_each_own(sums, [&](float& sum, int i) { sum = failed >> i & 1 ? 0 : NAN; });
    Factors<kRows / kSide> of_a;
    Factors<kOwn> of_b;
    bool has_special = false;
    for (unsigned next = 0;; next += kSide) {
      if (next % kStepK == 0) place_lines(next / kStepK);
      has_special = __syncthreads_or(has_special);
      if (next < terms_) fetch(next + own_term(), of_a, of_b);
      bool has_number = true;
      if (has_special) {
        add_batch<1>(sums, [](auto&... all) { add_present_products(all...); });
        has_number = false;
        for_each_own(sums, [&](float sum, int) { has_number |= sum == sum; });
      } else if (next > 0) {
        add_batch<4>(sums, [](auto&... all) { add_outer_product(all...); });
      }
      if (!__syncthreads_or(has_number) || next == terms_) break;  // NaN is final
      has_special = of_a.stage(shared_.a[own_term()]) | of_b.stage(shared_.b[own_term()]);
    }
    for_each_own(sums, [&](float sum, int i) {
      if (failed >> i & 1) store(own_row(i), own_col(i), sum);
    });
  }

 private:
  static constexpr int kOwn = kTile / kSide;
  static constexpr unsigned kAbsent = 0x80000000;  // -0, since a zero that is there becomes +0

  // Of the thread's sum with that index.
  static __device__ __forceinline__ int own_row(int i) {
    return threadIdx.x / kSide * 4 + i / kOwn;
  }
  static __device__ __forceinline__ int own_col(int i) {
    return threadIdx.x % kSide * 4 + i % 4 + i % kOwn / 4 * (kTile / 2);
  }

  // Calls visit(sum, its index).
  template <int kCount, class Visit>
  static __device__ __forceinline__ void for_each_own(float (&sums)[kCount][kOwn], Visit visit) {
#pragma unroll
    for (int i = 0; i < kCount * kOwn; ++i) visit(sums[i / kOwn][i % kOwn], i);
  }

  template <int kUnrolled, int kCount, class Add>
  __device__ __forceinline__ void add_batch(float (&sums)[kCount][kOwn], Add add) const {
#pragma unroll kUnrolled
    for (int term = 0; term < kSide; ++term) {
      float a[kCount], b[kOwn];
      read_runs<kTile / 2>(a, &shared_.a[term][own_row(0)]);
      read_runs<kTile / 2>(b, &shared_.b[term][own_col(0)]);
      add(sums, a, b);
    }
  }

  // A warp fetches 8 terms of 4 lines, which suits a tensor that lies either way.
  static __device__ __forceinline__ int own_term() {
    return threadIdx.x % 8 + threadIdx.x / 32 % 2 * 8;
  }
  static __device__ __forceinline__ int own_line(int index) {
    return threadIdx.x / 8 % 4 + threadIdx.x / 64 * 4 + index * kSide;
  }

  // One term's factors for this thread's rows or columns.
  template <int kCount>
  struct Factors {
    float values[kCount];
    unsigned present;  // a bit for each

    // Those from `first` to `end`.
    __device__ __forceinline__ void read(const Matrix& from, unsigned group, const Place* lines,
                                         const Place& term, int first, int end) {
      const float* data = from.of_group(group) + term.offset;
      if (first == 0) present = 0;
#pragma unroll
      for (int i = first; i < end; ++i) {
        const Place line = lines[own_line(i)];
        const bool is_present = from.bounds.hold(line, term);
        const float* address = data + line.offset;
        values[i] = is_present ? *address : 0;
        present |= unsigned{is_present} << i;
      }
    }

    // Returns whether any is Inf or NaN.
    __device__ __forceinline__ bool stage(float* to) const {
      bool has_special = false;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        to[own_line(i)] = present >> i & 1 ? values[i] + 0.f : __uint_as_float(kAbsent);
        has_special |= !(fabsf(values[i]) < INFINITY);
      }
      return has_special;
    }
  };

  __device__ __forceinline__ void place_lines(unsigned step) {
    const int line = threadIdx.x % kTile;
    shared_.in_tensors[threadIdx.x / kTile][line] =
        threadIdx.x < kTile ? product_.row_in_a(at_, first_row_ + line % kRows, step)
                            : product_.col_in_b(at_, line, step);
  }

  template <int kCount>
  __device__ __forceinline__ void fetch(unsigned term, Factors<kCount>& of_a,
                                        Factors<kOwn>& of_b) const {
    const auto& [rows, cols] = shared_.in_tensors;
    of_a.read(product_.tensor_a(), at_.matrix, rows, product_.term_in_a(at_, term), 0, kCount);
    constexpr int kInRun = kOwn / Product::kRunsOfB;
#pragma unroll
    for (int run = 0; run < Product::kRunsOfB; ++run) {
      of_b.read(product_.tensor_b(), at_.matrix, cols, product_.term_in_b(at_, term, run),
                run * kInRun, (run + 1) * kInRun);
    }
  }

  template <int kCount>
  static __device__ __forceinline__ void add_present_products(float (&sums)[kCount][kOwn],
                                                              const float (&a)[kCount],
                                                              const float (&b)[kOwn]) {
#pragma unroll
    for (int i = 0; i < kCount * kOwn; ++i) {
      const float x = a[i / kOwn], y = b[i % kOwn];
      float& sum = sums[i / kOwn][i % kOwn];
      if (__float_as_uint(x) != kAbsent && __float_as_uint(y) != kAbsent) sum = fmaf(x, y, sum);
    }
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
