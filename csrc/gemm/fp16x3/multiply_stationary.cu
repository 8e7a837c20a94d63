// The second pass of fp16x3's A-stationary variant (see stationary.h).
//
// These products are bound by memory. So a block is one warpgroup that loads, splits, multiplies
// and stores in turn, and the overlap comes from the other blocks on its SM.
#include "gemm/fp16x3/stationary_epilogue.cuh"
#include "kit/copy/stage_ring.cuh"
#include "kit/schedule/tile_scheduler.cuh"
#include "ptx/bulk_store.cuh"
#include "ptx/cache_policy.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/wgmma.cuh"
#include "runtime/launch.cuh"

#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#pragma nv_diag_suppress declared_but_not_referenced  // the kernel is empty
#endif

namespace sgemm::fp16x3::stationary {
namespace {

constexpr int kStages = 2;     // each holds a chunk of B
constexpr int kMostTiles = 8;  // for a block, along its rows

using Ring = StageRing<kStages>;

template <int kSteps>
struct Storage {
  Step a[kSteps], b[kStages][at_most(kSteps, 2)];
  union alignas(16) {
    Line columns[kMostTiles][kSide];  // if all lines are usual
    Fours::Room repair;               // and if not
  };
  Ring ring;
};

struct Arguments {
  Problem p;
  SplitOperand b;
  TileScheduler<1> scheduler;  // its tiles are the blocks' runs of tiles
  DenseRow dense_row;
  bool a_is_aligned;
  int64_t rows_ahead;  // of those that a block brings into L2 for a later one
};

// Multiplies a block's rows by one tile of B after another.
template <int kSteps>
class Mainloop {
 public:
  __device__ __forceinline__ Mainloop(Storage<kSteps>& shared, const Slab* slabs,
                                      unsigned first_col, int tiles)
      : shared_(shared), slabs_(slabs), first_col_(first_col), tiles_(tiles) {
    if (threadIdx.x == 0) {
      shared.ring.init(kThreads / 32);
      publish_barriers();
    }
    __syncwarp();
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) fetch(i);
  }

  // The same instructions on the same halves as in multiply_tile(), and so the same bits.
  __device__ __forceinline__ void multiply(int tile, Sums& total, Sums& cross) const {
    constexpr int kNextPlane = kSide / 8 * Slab::kPieces;
    using Operand = CoreMatrices<sizeof(Step::planes[0][0])>;
    forget_registers(cross);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const unsigned index = tile * kChunks + chunk;
      Sums later;
      Sums& high = chunk > 0 ? later : total;
      forget_registers(high);
      shared_.ring.wait_until_full(cursor(index));
      wgmma_fence();
#pragma unroll
      for (int step = 2 * chunk; step < at_most(kSteps, 2 * chunk + 2); ++step) {
        const Operand a(&shared_.a[step]), b(&shared_.b[uniform(cursor(index).stage)][step % 2]);
#pragma unroll
        for (int i = 0; i < Slab::kPieces; i += 2)
          wgmma_fp16(high, a.pair(i), b.pair(kNextPlane + i), step % 2 || i > 0);
#pragma unroll
        for (int i = 0; i < Slab::kPieces; ++i)
          wgmma_fp16(cross, a.pair(i, kNextPlane), b.pair(i, kNextPlane), step > 0 || i > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin_registers(high), pin_registers(cross);
      shared_.ring.release(cursor(index).stage);
      fetch(index + kStages);
      if (chunk > 0) for_each_sum(total, later, [](float& x, float y, int, int) { x += y; });
    }
  }

 private:
  static constexpr int kChunks = ceil_div(kSteps, 2);

  // An index counts the chunks of B through all the tiles.
  static __device__ __forceinline__ Ring::Cursor cursor(unsigned index) {
    return {index % kStages, index / kStages % 2};
  }

  __device__ __forceinline__ void fetch(unsigned index) const {
    if (index >= tiles_ * kChunks || uniform(threadIdx.x / 32) > 0) return;
    const unsigned col = first_col_ + index / kChunks * kSide, first = index % kChunks * 2;
    const int steps = at_most(kSteps - first, 2);
    const Slab* slabs = slabs_ + col / kTile * 2 * kChunks + first;
    if (is_elected()) {
      Barrier& full = shared_.ring.begin_filling(cursor(index), steps * sizeof(Step));
#pragma unroll
      for (int i = 0; i < at_most(2 * kSteps, 4); ++i) {
        const Slab::Plane& from = i % 2 ? slabs[i / 2].high : slabs[i / 2].low;
        auto& to = shared_.b[cursor(index).stage][i / 2].planes[i % 2];
        if (i / 2 < steps) bulk_copy(to, from.core_matrices[col % kTile / 8], sizeof to, full);
      }
    }
    __syncwarp();
  }

  Storage<kSteps>& shared_;
  const Slab* const slabs_;
  const unsigned first_col_;
  const int tiles_;
};

template <int kSteps, class Functor>
__global__ void __launch_bounds__(kThreads, kSteps <= 2 ? kResident : kResident - 1)
    multiply_stationary(const __grid_constant__ Arguments args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Storage<kSteps>& shared = dynamic_shared<Storage<kSteps>>();
  const TileCorner at = args.scheduler.corner(blockIdx.x);
  const Problem p = args.scheduler.problem(args.p, blockIdx.x);
  const int tiles = ceil_div(static_cast<int>(p.n), kSide);
  let_next_kernel_start();
  // The split pass only reads A, and did not start early.
  RawRows<kSteps> raw(p, args.a_is_aligned);
  if (const int64_t row = args.rows_ahead + threadIdx.x / 2; at.row + row < args.p.m) {
    for (int k = threadIdx.x % 2 * kStepK; k < p.k; k += 2 * kStepK) prefetch(&p.a(row, k));
  }
  wait_for_previous_kernel();

  const int64_t first_of_b = args.b.tile_index(at.part, 0);
  const Mainloop<kSteps> mainloop(shared, args.b.slabs + first_of_b * args.b.steps, at.col, tiles);
  const Scale* const scales = args.b.scales + first_of_b * kTile + at.col;
  Scale columns[kMostTiles * kSide / kThreads];
  const auto for_each_column = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kMostTiles * kSide / kThreads; ++i) {
      if (i * kThreads + threadIdx.x < tiles * kSide) visit(columns[i], i * kThreads + threadIdx.x);
    }
  };
  for_each_column([&](Scale& x, int col) { x = scales[col]; });
  const Scale own_row = raw.split(p, args.dense_row, shared.a);
  bool is_unusual = isnan(line_of(own_row).factor);
  for_each_column([&](const Scale& x, int col) {
    is_unusual |= isnan((shared.columns[col / kSide][col % kSide] = line_of(x)).factor);
  });
  publish_shared_writes();

  Sums total, cross;
  // As two branches, the compiler would put the usual one last, beyond what the GPU fetches ahead.
  const int usual_tiles = uniform(__syncthreads_or(is_unusual) ? 0 : tiles);
  int tile = 0;
#pragma unroll 1
  for (; tile < usual_tiles; ++tile) {
    mainloop.multiply(tile, total, cross);
    unscale(total, cross, line_of(own_row), shared.columns[tile]);
    Fours(total).store<Functor>(p.from(0, 0, tile * kSide));
  }
  if (tile == tiles) return;

  const auto any = [](bool x) -> bool { return uniform(__syncthreads_or(x)); };
  unsigned widths = 0;
  int last_selected = -1;
  for_each_column([&](Scale&, int col) {
    widths |= width_of(scales[col].shrinkage);
    last_selected = max(last_selected, selected_by(scales[col].shrinkage));
  });
  const Width own_width = width_of(own_row.shrinkage);
  const bool has_integers = any(widths) && any(own_width) && any(needs_care(widths | own_width));
  const bool some_column_selects = any(last_selected >= 0);
#pragma unroll 1
  for (tile = 0; tile < tiles; ++tile) {
    mainloop.multiply(tile, total, cross);
    const bool has_failed = certify(total, cross, own_row, scales + tile * kSide, has_integers);
    read_selected(total, p.from(0, 0, tile * kSide), own_row.shrinkage, scales + tile * kSide,
                  some_column_selects);
    Fours products(total);
    if (any(has_failed)) products.repair(p.from(0, 0, tile * kSide), shared.repair);
    products.store<Functor>(p.from(0, 0, tile * kSide));
  }
#endif
}

template <int kSteps = kMostSteps>
void launch_steps(const Arguments& args, const Context& context) {
  if constexpr (kSteps > 1) {
    if (args.p.k <= (kSteps - 1) * kStepK) return launch_steps<kSteps - 1>(args, context);
  }
  with_functor(args.p, [&](auto functor) {
    launch(multiply_stationary<kSteps, decltype(functor)>,
           starting_early({args.scheduler.tiles(), kThreads, sizeof(Storage<kSteps>)}), context,
           args);
  });
}

}  // namespace

void launch_multiply(const Problem& p, const Workspace& w, const Context& context) {
  // Longer runs of tiles split A less often, but leave fewer blocks to share out.
  const int64_t strips = p.batch * ceil_div(p.m, kSide), across = ceil_div(p.n, kSide);
  const int64_t enough = context.device.sm_count * kResident;
  const int64_t runs = std::max(ceil_div(across, kMostTiles), ceil_div(enough, strips));
  // With one tile, a block would spend a third of its time waiting for A.
  const int64_t rows_ahead = across == 1 && p.a.col_stride == 1 ? enough * kSide : p.m;
  Context by_runs = context;
  by_runs.tile.n *= ceil_div(across, runs);
  launch_steps({p,
                w.b,
                {p, by_runs},
                DenseRow(p.k, kSummation, adder_of(context.device)),
                p.a.has_rows_of_fours(p.k),
                rows_ahead},
               context);
}

}  // namespace sgemm::fp16x3::stationary
