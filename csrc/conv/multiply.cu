// A convolution's job for the tile kernel: an implicit GEMM, whose producer finds each step of the
// unfolded operand in the split tensor.
#include "conv/store.cuh"
#include "kit/mma/hopper.cuh"
#include "kit/mma/tile_kernel.cuh"

namespace sgemm::conv {
namespace {

using fp16x3::kProducer, fp16x3::StepRows, fp16x3::Turn;

// The lines' censuses are not there yet, so the correction waits for the store.
struct Uncorrected {
  __device__ __forceinline__ void join(fp16x3::Accumulator& total,
                                       const fp16x3::Accumulator& cross) const {
    fp16x3::for_each_result(
        [&](int i, int j) { total[i][j] = fmaf(cross[i][j], 1 / kLowScale, total[i][j]); });
  }
};

template <int kRows, class Product>
struct ConvolutionJob {
  // The consumers that a short tile leaves idle join the epilogue warps.
  static constexpr int kConsumers = kRows / 16, kEpilogueWarps = kProducer - kConsumers;
  // The weight's guard needs all slices of K, so the repair is a later launch.
  static constexpr bool kWaitsItself = false, kRepairs = false;
  static constexpr int kStages = kRows < kTile ? 5 : 4;
  using Cursor = typename StageRing<kStages>::Cursor;

  Product product;

  struct Storage {
    fp16x3::Stage stages[kStages];
    StagedSums<kRows> staged;
    StageRing<kStages> ring;
    fp16x3::Handover handover;
    Barrier last_tile_full;
  };

  __device__ __forceinline__ void init(Storage& shared) const {
    shared.ring.init(kConsumers);
    shared.handover.init(kConsumers, kEpilogueWarps);
    shared.last_tile_full.init(32 * kProducer);
  }

  __device__ __forceinline__ void produce(Storage& shared) const {
    product.with_runs_of_b([&](auto runs) { produce_in<decltype(runs)::value>(shared); });
  }

  // A step's addresses take one thread longer than its products take. So each lane works out those
  // of another step, and the lanes then issue their copies one after another.
  template <int kRuns>
  __device__ __forceinline__ void produce_in(Storage& shared) const {
    const unsigned lane = threadIdx.x % 32;
    const auto order = product.order();
    Cursor cursor;
    for (Turn turn; turn.tile < product.tiles.tiles(); turn.advance()) {
      const TileCorner at = product.tiles.corner(turn.tile);
      const unsigned steps = order.parts() * order.steps_in_part(at);
      for (unsigned first = 0; first < steps; first += 32) {
        const unsigned lanes = min(steps - first, 32u),
                       step = order.step(first + min(lane, lanes - 1));
        const StepRows a = product.a(at, step);
        StepRows b[kRuns];
#pragma unroll
        for (int run = 0; run < kRuns; ++run) b[run] = product.b(at, step, run, kTile / kRuns);
#pragma unroll 1
        for (unsigned issuer = 0; issuer < lanes; ++issuer, cursor.advance()) {
          if (lane == issuer) fill_stage(shared, cursor, a, kRows, b);
          __syncwarp();
        }
      }
    }
  }

  __device__ __forceinline__ void consume(Storage& shared, int warp) const {
    StagedSums<kRows>& staged = shared.staged;
    Cursor cursor;
    const auto order = product.order();
    Turn turn;
    for (;; turn.advance()) {
      for (unsigned part = 0; part < order.parts(); ++part) {
        fp16x3::Accumulator total = {};
        const int steps = order.steps_in_part(product.tiles.corner(turn.tile));
        fp16x3::multiply_tile(shared, cursor, steps, warp / 4 * 64, Uncorrected{}, total);
        if (part == 0) shared.handover.wait_until_free(turn);
        const unsigned lane = threadIdx.x % 32;
        // One address and 64 constants, or the compiler would work out each address anew.
        float* own = &staged.at(16 * warp + lane / 4, Product::col_of(lane % 4 * 2));
        const auto sum = [&](int i, int j) -> float& {
          return own[&staged.at(j / 2 * 8, Product::col_of(8 * i + j % 2)) - staged.sums[0]];
        };
        if (const float* factors = order.factors(turn.tile, part)) {
          float2 pairs[kTile / 8];
#pragma unroll
          for (int i = 0; i < kTile / 8; ++i)
            pairs[i] = reinterpret_cast<const float2*>(factors)[4 * i + lane % 4];
          fp16x3::for_each_result([&](int i, int j) {
            sum(i, j) = fmaf(total[i][j], j % 2 ? pairs[i].y : pairs[i].x, part ? sum(i, j) : 0);
          });
        } else {
          fp16x3::for_each_result([&](int i, int j) { sum(i, j) = total[i][j]; });
        }
      }
      if (turn.is_last(product.tiles)) break;
      shared.handover.mark_full();
    }
    staged.store(product, turn.tile, share_last_tile(shared, kEpilogueWarps + warp));
  }

  __device__ __forceinline__ void finish(Storage& shared, int warp) const {
    constexpr int kBarrier = fp16x3::kFirstFreeBarrier, kTeam = 32 * kEpilogueWarps;
    for (Turn turn;; turn.advance()) {
      shared.staged.lines.fill(product, product.tiles.corner(turn.tile),
                               32 * warp + threadIdx.x % 32, kTeam);
      Share share{warp, kEpilogueWarps};
      if (turn.is_last(product.tiles)) {
        share = share_last_tile(shared, warp);
      } else {
        barrier_sync(kBarrier, kTeam);
        shared.handover.wait_until_full(turn);
      }
      shared.staged.store(product, turn.tile, share);
      if (turn.is_last(product.tiles)) return;
      shared.handover.mark_free();
      __syncwarp();
      barrier_sync(kBarrier, kTeam);  // before the next tile's lines replace these
    }
  }

  static __device__ __forceinline__ Share share_last_tile(Storage& shared, int index) {
    shared.last_tile_full.arrive();
    shared.last_tile_full.wait(0);
    return {index, kProducer};
  }
};

}  // namespace

template <class Product>
void launch_multiply(const Product& product, const Context& context) {
  const unsigned tiles = product.tiles.tiles();
  product.tile_rows < kTile
      ? fp16x3::launch_tiles(ConvolutionJob<kTile / 2, Product>{product}, tiles, context)
      : fp16x3::launch_tiles(ConvolutionJob<kTile, Product>{product}, tiles, context);
}

template void launch_multiply(const Correlation&, const Context&);
template void launch_multiply(const WeightSums&, const Context&);

}  // namespace sgemm::conv
