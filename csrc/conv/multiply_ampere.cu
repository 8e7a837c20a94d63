// A convolution's implicit GEMM on GPUs without wgmma.
#include "conv/store.cuh"
#include "kit/mma/ampere.cuh"

namespace sgemm::conv {
namespace {

namespace ampere = fp16x3::ampere;
using ampere::Sums;

// Where points have their own scales, each chunk is brought into its columns' units.
template <class Order>
struct PointFactors {
  Order order;
  unsigned tile, steps_in_part;

  __device__ __forceinline__ bool takes(int) const { return order.has_factors(); }

  __device__ __forceinline__ void add(int step, int, const Sums& high, const Sums& cross,
                                      Sums& total) const {
    const float* factors = order.factors(tile, step / steps_in_part) + ampere::first_col();
    ampere::for_each([&](int j, int e) {
      const float sum = fmaf(cross[j][e], 1 / kLowScale, high[j][e]);
      total[j][e] = fmaf(sum, factors[ampere::col_of(j, e)], total[j][e]);
    });
  }
};

template <int kRows, class Product>
struct ConvolutionJob {
  static constexpr int kTileRows = kRows;

  union Storage {
    ampere::Buffers<kRows> buffers;
    StagedSums<kRows> staged;
  };

  Product product;

  __device__ __forceinline__ void multiply(Storage& shared, unsigned tile) const {
    const auto order = product.order();
    const TileCorner at = product.tiles.corner(tile);
    const auto feed = [&](int index, int half) -> ampere::StepSources {
      const unsigned step = order.step(index);
      return {product.a(at, step), product.b(at, step, half, kTile / 2)};
    };
    const unsigned steps_in_part = order.steps_in_part(at);
    ampere::Mainloop<kRows, false, decltype(feed)> mainloop(shared.buffers, feed,
                                                            order.parts() * steps_in_part);
    // Each thread finds one line while the first chunk is on its way.
    const int row = threadIdx.x - kTile;
    Line line{};
    if (row < 0) line = product.col(at, threadIdx.x);
    if (row >= 0 && row < kRows) line = product.row(at, row);
    Sums total[kRows / 32] = {};
    mainloop.run(PointFactors<decltype(order)>{order, tile, steps_in_part}, total);

    StagedSums<kRows>& staged = shared.staged;
    (row < 0 ? staged.lines.cols[threadIdx.x] : staged.lines.rows[row]) = line;
    // One address and constants, or the compiler would work out each address anew.
    float* own = &staged.at(ampere::first_row<kRows>() + ampere::row_of(0),
                            Product::col_of(ampere::first_col() + ampere::col_of(0, 0)));
#pragma unroll
    for (int block = 0; block < kRows / 32; ++block) {
      ampere::for_each([&](int j, int e) {
        own[&staged.at(16 * block + e / 2 * 8, Product::col_of(8 * j + e % 2)) - staged.sums[0]] =
            total[block][j][e];
      });
    }
  }

  __device__ __forceinline__ void run(Storage& shared) const {
    for (unsigned tile = blockIdx.x; tile < product.tiles.tiles(); tile += gridDim.x) {
      multiply(shared, tile);
      __syncthreads();
      shared.staged.store(product, tile, {int(threadIdx.x / 32), ampere::kWarps});
      __syncthreads();
    }
  }
};

}  // namespace

template <class Product>
void launch_multiply_ampere(const Product& product, const Context& context) {
  const unsigned tiles = product.tiles.tiles();
  product.tile_rows < kTile
      ? ampere::launch_tiles(ConvolutionJob<kTile / 2, Product>{product}, tiles, context)
      : ampere::launch_tiles(ConvolutionJob<kTile, Product>{product}, tiles, context);
}

template void launch_multiply_ampere(const Correlation&, const Context&);
template void launch_multiply_ampere(const WeightSums&, const Context&);

}  // namespace sgemm::conv
