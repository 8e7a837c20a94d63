// fp16x3's second pass, for Hopper. Each SM keeps one block, whose warps have three jobs:
//   eight multipliers  run wgmma, 16 rows each, and stage the finished tile in shared memory;
//   three certifiers   check and store that tile while the multipliers start on the next;
//   one loader         streams slabs into a ring of stages by TMA.
// At the end, the multipliers recompute whatever was not certified.
#include "device/launch.cuh"
#include "device/ptx/barrier.cuh"
#include "device/ptx/grid_dependency.cuh"
#include "device/ptx/named_barrier.cuh"
#include "device/ptx/registers.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/tiling.cuh"
#include "kernels/tensor_core/fp16x3_certify.cuh"
#include "kernels/tensor_core/fp16x3_repair.cuh"

namespace sgemm::fp16x3 {
namespace {

constexpr int kStages = 5;
constexpr int kCertifiers = 3, kMultipliers = 8, kThreads = 32 * (1 + kCertifiers + kMultipliers);
static_assert(kChunkK == 2 * kStepK && kTile == 16 * kMultipliers &&
              kMultipliers == 4 * kRepairGroups);

struct Storage {
  struct Stage {
    Halves a_high, a_low, b_low, b_high;  // in this order for StageProducts::cross()
  };
  union {
    Stage stages[kStages];
    HalfRepair::Storage repair[kRepairGroups];
  };
  StagedTile staged;
  Barrier stage_full[kStages], stage_free[kStages], tile_full, tile_free;
};

// Block i takes tiles i, i + gridDim.x, and so on.
struct Schedule {
  int tile_rows;  // kTile, or half of it: that idles four multipliers, but makes twice the tiles
  unsigned rows, cols, tiles;

  __device__ int multipliers() const { return tile_rows / 16; }
  __device__ bool goes_to_certifiers(unsigned tile) const {
    return tile + gridDim.x < tiles;  // nothing would hide the last tile
  }
  __device__ Corner corner(unsigned tile) const {
    constexpr unsigned kBand = 16;
    const TilePosition at = tile_position(tile, rows, cols, kBand);
    return {at.part, at.row * tile_rows, at.col * kTile};
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct RingCursor {
  unsigned stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

__device__ __forceinline__ void run_loader(Storage& shared, const Workspace& w,
                                           const Schedule& schedule) {
  const unsigned a_bytes = schedule.tile_rows * (sizeof(Halves) / kTile);
  RingCursor ring;
  for (unsigned tile = blockIdx.x; tile < schedule.tiles; tile += gridDim.x) {
    const Corner at = schedule.corner(tile);
    Slab* a = w.a.slabs + w.a.tile_index(at.part, at.row / kTile) * w.steps;
    const Slab* b = w.b.slabs + w.b.tile_index(at.part, at.col / kTile) * w.steps;
    for (int step = 0; step < w.steps; ++step, ring.advance()) {
      Storage::Stage& stage = shared.stages[ring.stage];
      Barrier& full = shared.stage_full[ring.stage];
      shared.stage_free[ring.stage].wait(ring.parity ^ 1);
      full.arrive_and_expect(2 * a_bytes + sizeof(Slab));
      bulk_copy(&stage.a_high, &a[step].high.at(at.row % kTile, 0), a_bytes, full);
      bulk_copy(&stage.a_low, &a[step].low.at(at.row % kTile, 0), a_bytes, full);
      bulk_copy(&stage.b_low, &b[step].low, sizeof(Halves), full);
      bulk_copy(&stage.b_high, &b[step].high, sizeof(Halves), full);
    }
  }
}

using Accumulator = float[kTile / 8][4];

using Operand = CoreMatrices<sizeof(Halves::core_matrices[0])>;

template <class Visit>
__device__ __forceinline__ void for_each_result(Visit visit) {
#pragma unroll
  for (int i = 0; i < kTile / 8; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) visit(i, j);
  }
}

// One warpgroup's view of a stage: from A's high halves on, and from B's low ones.
struct StageProducts {
  Operand a, b;

  __device__ __forceinline__ void high(Accumulator& sum, bool accumulate) const {
    const Operand b_high = b.after(sizeof(Halves));
    wgmma_fp16(sum, a.pair(0), b_high.pair(0), accumulate);
    wgmma_fp16(sum, a.pair(2), b_high.pair(2), true);
  }
  // One instruction takes both cross products of eight k. The order of its terms does not matter,
  // so swapping A and B changes no bit.
  __device__ __forceinline__ void cross(Accumulator& sum, bool accumulate) const {
#pragma unroll
    for (int i = 0; i < kStepK / 8; ++i) {
      wgmma_fp16(sum, a.pair(i, sizeof(Halves)), b.pair(i, sizeof(Halves)), accumulate || i > 0);
    }
  }
};

// The estimates for a warp's results. Its lanes share the columns, which it fetches before the K
// loop.
class TileShrinkage {
 public:
  __device__ __forceinline__ TileShrinkage(const Workspace& w, Corner at, int warp) {
    const int lane = threadIdx.x % 32;
    const Scale* rows = w.a.scales_from(at.part, at.row) + 16 * warp + lane / 4;
    const Scale* cols = w.b.scales_from(at.part, at.col) + lane;
#pragma unroll
    for (int i = 0; i < 2; ++i) rows_[i] = rows[8 * i].shrinkage;
#pragma unroll
    for (int i = 0; i < kTile / 32; ++i) cols_[i] = cols[32 * i].shrinkage;
  }

  __device__ __forceinline__ void losses(Accumulator& to) const {
#pragma unroll
    for (int col = 0; col < kTile / 4; ++col) {
      const int i = col / 2, j = col % 2, holder = i % 4 * 8 + threadIdx.x % 4 * 2 + j;
      const Shrinkage of_col{__shfl_sync(~0u, cols_[i / 4].word, holder)};
      to[i][j] = expected_loss(rows_[0], of_col);
      to[i][j + 2] = expected_loss(rows_[1], of_col);
    }
  }

 private:
  Shrinkage rows_[2], cols_[kTile / 32];
};

// Tensor cores truncate as they add. So high x high restarts with each chunk and joins a rounded
// total, while the cross products, 2^11 times smaller, can run over all of K.
__device__ __forceinline__ void multiply_tile(Storage& shared, RingCursor& ring, int steps,
                                              int first_row, const TileShrinkage& shrinkage,
                                              Accumulator& total) {
  const Operand a(&shared.stages[0].a_high.at(first_row, 0)), b(&shared.stages[0].b_low);
  const auto next_stage = [&] {
    // The shuffle tells the compiler that the warp agrees, so descriptors stay in uniform
    // registers.
    const unsigned offset = __shfl_sync(~0u, ring.stage, 0) * sizeof(Storage::Stage);
    shared.stage_full[ring.stage].wait(ring.parity);
    ring.advance();
    return StageProducts{a.after(offset), b.after(offset)};
  };
  const auto release = [&](unsigned stage) {
    if (threadIdx.x % 32 == 0) shared.stage_free[stage].arrive();
  };

  Accumulator chunk, cross;
  unsigned second_stage = 0;
  for (int step = 0; step < steps; step += 2) {
    const unsigned first_stage = ring.stage;
    const StageProducts first = next_stage();
    wgmma_fence();
    first.high(chunk, false);
    first.cross(cross, step > 0);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) release(second_stage);
    second_stage = ring.stage;
    const StageProducts second = next_stage();
    wgmma_fence();
    second.high(chunk, true);
    wgmma_commit();
    second.cross(cross, true);
    wgmma_commit();
    wgmma_wait<2>();
    release(first_stage);
    wgmma_wait<1>();
    pin_registers(chunk);
    for_each_result(
        [&](int i, int j) { total[i][j] += chunk[i][j]; });  // beside the cross products
    pin_registers(total);
  }
  Accumulator losses;
  shrinkage.losses(losses);
  pin_registers(losses);
  wgmma_wait<0>();
  release(second_stage);
  pin_registers(cross);
  for_each_result(
      [&](int i, int j) { total[i][j] = joined(total[i][j], cross[i][j], losses[i][j]); });
}

__device__ __forceinline__ void run_multiplier(Storage& shared, const Problem& p,
                                               const Workspace& w, const Schedule& schedule,
                                               int warp) {
  const int lane = threadIdx.x % 32;
  RingCursor ring;
  for (unsigned tile = blockIdx.x, parity = 0; tile < schedule.tiles;
       tile += gridDim.x, parity ^= 1) {
    Accumulator total = {};
    const TileShrinkage shrinkage(w, schedule.corner(tile), warp);
    multiply_tile(shared, ring, w.steps, warp / 4 * 64, shrinkage, total);
    shared.tile_free.wait(parity ^ 1);
#pragma unroll
    for (int i = 0; i < kTile / 8; ++i) {
      float* upper = &shared.staged.at(16 * warp + lane / 4, i % 4 * 8 + lane % 4 * 2) + i / 4 * 32;
      *reinterpret_cast<float2*>(upper) = {total[i][0], total[i][1]};
      *reinterpret_cast<float2*>(upper + 8 * kTile) = {total[i][2], total[i][3]};
    }
    __syncwarp();
    if (!schedule.goes_to_certifiers(tile)) {
      constexpr int kOwn = kGroups / kMultipliers;
      Certifier(p, w, schedule.corner(tile), shared.staged, kOwn * warp, kOwn * (warp + 1)).store();
    } else if (lane == 0) {
      shared.tile_full.arrive();
    }
  }
}

__device__ __forceinline__ void run_certifier(Storage& shared, const Problem& p, const Workspace& w,
                                              const Schedule& schedule, int warp) {
  const int groups = schedule.tile_rows / kGroupRows;
  for (unsigned tile = blockIdx.x, parity = 0; schedule.goes_to_certifiers(tile);
       tile += gridDim.x, parity ^= 1) {
    Certifier certifier(p, w, schedule.corner(tile), shared.staged, groups * warp / kCertifiers,
                        groups * (warp + 1) / kCertifiers);
    shared.tile_full.wait(parity);
    certifier.store();
    __syncwarp();
    if (threadIdx.x % 32 == 0) shared.tile_free.arrive();
  }
}

__device__ __forceinline__ void repair_own_tiles(Storage& shared, const Problem& p,
                                                 const Workspace& w, const Schedule& schedule) {
  HalfRepair repair(shared.repair[threadIdx.x / Warpgroup::kThreads]);
  for (unsigned tile = blockIdx.x; tile < schedule.tiles; tile += gridDim.x) {
    repair_tile(repair, p, w, schedule.corner(tile), schedule.tile_rows);
  }
}

#endif  // sm_90a

__global__ void __launch_bounds__(kThreads, 1)
    multiply(const __grid_constant__ Problem p, const __grid_constant__ Workspace w,
             const __grid_constant__ Schedule schedule) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Storage& shared = dynamic_shared<Storage>();
  if (threadIdx.x == 0) {
    for (Barrier& barrier : shared.stage_full) barrier.init(1);
    for (Barrier& barrier : shared.stage_free) barrier.init(schedule.multipliers());
    shared.tile_full.init(schedule.multipliers());
    shared.tile_free.init(kCertifiers);
    shared.staged.any_failed = false;
    publish_barriers();
  }
  __syncthreads();
  let_next_kernel_start();
  wait_for_previous_kernel();

  constexpr int kAllStored = 1;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < kMultipliers) {
    grow_registers_to<216>();
    if (warp < schedule.multipliers()) run_multiplier(shared, p, w, schedule, warp);
    barrier_sync(kAllStored, kThreads);
    if (shared.staged.any_failed) repair_own_tiles(shared, p, w, schedule);
  } else {
    shrink_registers_to<72>();
    if (warp < kMultipliers + kCertifiers) {
      run_certifier(shared, p, w, schedule, warp - kMultipliers);
    } else if (threadIdx.x % 32 == 0) {
      run_loader(shared, w, schedule);
    }
    __syncwarp();
    barrier_arrive(kAllStored, kThreads);
  }
#endif
}

}  // namespace

void launch_multiply(const Problem& p, const Workspace& w, const Context& context) {
  const unsigned rows = ceil_div(p.m, context.tile.m), tiles = p.parts() * rows * w.b.tiles;
  const Schedule schedule{context.tile.m, rows, w.b.tiles, tiles};
  Grid grid{at_most(tiles, context.device.sm_count), dim3(kThreads), sizeof(Storage)};
  grid.starts_early = true;
  launch(multiply, grid, context, p, w, schedule);
}

}  // namespace sgemm::fp16x3
