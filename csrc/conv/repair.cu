// Hands a convolution's results that were not certified to the repair. Each holds kFailed.
#include "kit/halves/repair.cuh"

#include "conv/gather.cuh"

namespace sgemm::conv {
namespace {

static_assert(kStepK % kRepairRun == 0);
constexpr int kThreads = Warpgroup::kThreads, kResident = 2;

template <class Sum>
struct Storage {
  template <int kCols>
  using Block = FedTile<kCols, Sum>;
  using TileRepair = Repair<kTile, Block>;

  typename TileRepair::Storage repair;
  GatherRoom<Block<kTile>> gather;
  Place rows[kPatchRows], cols[kTile];  // of the results
  float biases[kPatchRows];
  unsigned failed[kPatchRows][TileRepair::kWords];
};

// See MatrixPatch.
template <class Product, class Sum>
class Patch {
  using PatchTile = FedTile<kTile, Sum>;

 public:
  static constexpr int kLeastCols = kTile;

  // Finds the results that failed.
  __device__ __forceinline__ Patch(Storage<Sum>& shared, const Product& product, unsigned tile,
                                   int first_row)
      : shared_(shared), product_(product), at_(product.tiles.corner(tile)), first_row_(first_row) {
    __syncthreads();
    shared.cols[threadIdx.x] = product.col(at_, threadIdx.x).place;
    if (threadIdx.x < kPatchRows) {
      const Line line = product.row(at_, first_row + threadIdx.x);
      shared.rows[threadIdx.x] = line.place, shared.biases[threadIdx.x] = line.bias;
    }
    __syncthreads();
    constexpr int kInFlight = 32;
#pragma unroll 1
    for (int first = 0; first < kPatchRows; first += kInFlight) {
      unsigned bits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const Place &row = shared.rows[first + i], &col = shared.cols[threadIdx.x];
        bits[i] = product.bounds().hold(row, col) ? __float_as_uint(result_at(row, col)) : 0;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned word = __ballot_sync(~0u, bits[i] == kFailed);
        if (threadIdx.x % 32 == 0) shared.failed[first + i][threadIdx.x / 32] = word;
      }
    }
    __syncthreads();
  }

  static __device__ __forceinline__ int rows() { return kPatchRows; }
  static __device__ __forceinline__ int cols() { return kTile; }
  __device__ __forceinline__ int64_t terms() const { return at_.k_count * kStepK; }
  static __device__ __forceinline__ int most_singles(int) { return 6; }

  __device__ __forceinline__ void read(int row, int col, unsigned first, int count,
                                       float (&a)[kRepairRun], float (&b)[kRepairRun]) const {
    if (count <= 0) return;
    const Place in_a = product_.row_in_a(at_, first_row_ + row, first / kStepK),
                in_b = product_.col_in_b(at_, col, first / kStepK);
#pragma unroll
    for (int i = 0; i < kRepairRun; ++i) {
      const float *x = product_.tensor_a().entry(at_.matrix, in_a,
                                                 product_.term_in_a(at_, first + i)),
                  *y = product_.tensor_b().entry(at_.matrix, in_b,
                                                 product_.term_in_b(at_, first + i, col));
      if (x && y) a[i] = *x, b[i] = *y;
    }
  }

  __device__ __forceinline__ void store(int row, int col, float sum) const {
    result_at(shared_.rows[row], shared_.cols[col]) = sum + shared_.biases[row];
  }

  template <class Failed>
  __device__ __forceinline__ void recompute(PatchTile& block, int, int, Failed failed) const {
    const auto matters = [&](int row, int col) -> bool { return failed(row, col) & 1; };
    Gather<PatchTile, Product, decltype(matters)> gather(shared_.gather, product_, at_, first_row_,
                                                         matters);
    block.multiply(gather, gather.stages());
    block.for_each_sum([&](float sum, int row, int col) {
      if (matters(row, col)) store(row, col, sum);
    });
  }

 private:
  __device__ __forceinline__ float& result_at(const Place& row, const Place& col) const {
    return product_.results(at_)[row.offset + col.offset];
  }

  Storage<Sum>& shared_;
  const Product& product_;
  const TileCorner at_;
  const int first_row_;
};

// Blocks that find no failure, as nearly all do, read one flag for each of their tiles at once.
template <class Product, class Sum>
__global__ void __launch_bounds__(kThreads, kResident)
    repair(const __grid_constant__ Product product) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Tiles& tiles = product.tiles;
  const unsigned in_tile = product.tile_rows / kPatchRows;
  const int64_t patches = int64_t{tiles.tiles()} * in_tile;
  // Neighbouring blocks tend to share an SM, so a last round goes to the even ones first.
  const unsigned first = blockIdx.x / 2 + blockIdx.x % 2 * ceil_div(gridDim.x, 2);
  bool has_failures = false;
  for (int64_t i = first + int64_t{threadIdx.x} * gridDim.x; i < patches;
       i += kThreads * gridDim.x) {
    has_failures |= tiles.failures[i / in_tile] > 0;
  }
  if (!__syncthreads_or(has_failures)) return;

  auto& shared = dynamic_shared<Storage<Sum>>();
  typename Storage<Sum>::TileRepair repair(shared.repair);
  for (int64_t i = first; i < patches; i += gridDim.x) {
    if (tiles.failures[i / in_tile] == 0) continue;
    repair.run(Patch<Product, Sum>(shared, product, i / in_tile, i % in_tile * kPatchRows),
               [&](int row, int word) { return shared.failed[row][word]; });
  }
}

template <class Sum, class Product>
void launch_repair_in(const Product& product, const Context& context) {
  const int64_t patches = int64_t{product.tiles.tiles()} * product.tile_rows / kPatchRows;
  const int blocks = at_most(patches, kResident * context.device.sm_count);
  // Blocks that start early crowd onto the first SMs to be free, unless each needs one of its own.
  const size_t bytes =
      std::max(sizeof(Storage<Sum>),
               blocks > context.device.sm_count ? 0 : context.device.shared_per_sm / 2);
  launch(repair<Product, Sum>, starting_early({blocks, kThreads, bytes}), context, product);
}

}  // namespace

template <class Product>
void launch_repair(const Product& product, const Context& context) {
  static_assert(sizeof(Storage<float>) <= kNeeds.shared_bytes);
  // Float64 has mma.sync where TF32 has.
  const bool is_wide = context.device.meets({kTf32Mma, sizeof(Storage<double>)}) &&
                       context.device.float64_ratio >= 0.25;
  is_wide ? launch_repair_in<double>(product, context) : launch_repair_in<float>(product, context);
}

template void launch_repair(const Correlation&, const Context&);
template void launch_repair(const WeightSums&, const Context&);

}  // namespace sgemm::conv
