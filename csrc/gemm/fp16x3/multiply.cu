// fp16x3's second pass, for Hopper. Each SM keeps one block, whose warps have three jobs:
//   eight multipliers  run wgmma, 16 rows each, and stage the finished tile in shared memory;
//   three certifiers   check and store that tile while the multipliers start on the next;
//   one loader         streams slabs into a ring of stages by TMA.
// At the end, all of them recompute whatever was not certified.
#include "gemm/fp16x3/certify.cuh"
#include "gemm/fp16x3/mainloop.cuh"
#include "gemm/fp16x3/repair.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/named_barrier.cuh"
#include "ptx/registers.cuh"
#include "runtime/launch.cuh"
#include "tile/stage_ring.cuh"

namespace sgemm::fp16x3 {
namespace {

constexpr int kStages = 5;
constexpr int kCertifiers = 3, kMultipliers = 8, kThreads = 32 * (1 + kCertifiers + kMultipliers);
static_assert(kTile == 16 * kMultipliers && kThreads == kRepairGroups * Warpgroup::kThreads);

using Ring = StageRing<kStages>;

struct Storage {
  union {
    Stage stages[kStages];
    TileRepair::Storage repair[kRepairGroups];
  };
  StagedTile staged;
  Ring ring;
  Barrier tile_full, tile_free;
};

constexpr unsigned kBand = 16;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class Schedule>
__device__ __forceinline__ bool goes_to_certifiers(const Schedule& schedule, unsigned tile) {
  return tile + gridDim.x < schedule.tiles();  // nothing would hide the last tile
}

template <class Schedule>
__device__ __forceinline__ void run_loader(Storage& shared, const Problem& p, const Workspace& w,
                                           const Schedule& schedule) {
  constexpr unsigned kPlaneBytes = sizeof(Slab::Plane);
  const unsigned a_bytes = schedule.tile_rows() * (kPlaneBytes / kTile);
  Ring::Cursor cursor;
  for (unsigned tile = blockIdx.x; tile < schedule.tiles(); tile += gridDim.x) {
    const TileWork work = schedule.work(p, w, tile);
    const Slab *a = work.a.slabs, *b = work.b.slabs;
    const int first = work.a.first_row / 8;
    for (int step = 0; step < work.steps; ++step, ++a, ++b, cursor.advance()) {
      Stage& stage = shared.stages[cursor.stage];
      Barrier& full = shared.ring.begin_filling(cursor, 2 * (a_bytes + kPlaneBytes));
      bulk_copy(&stage.a_high, a->high.core_matrices[first], a_bytes, full);
      bulk_copy(&stage.b_high, &b->high, kPlaneBytes, full);
      bulk_copy(&stage.a_low, a->low.core_matrices[first], a_bytes, full);
      bulk_copy(&stage.b_low, &b->low, kPlaneBytes, full);
    }
  }
}

// The estimates for a warp's results. Its lanes share the columns, which it fetches before the K
// loop.
class TileShrinkage {
 public:
  __device__ __forceinline__ TileShrinkage(const TileWork& work, int warp) {
    const int lane = threadIdx.x % 32;
    const Scale* rows = work.a.scales + 16 * warp + lane / 4;
    const Scale* cols = work.b.scales + lane;
#pragma unroll
    for (int i = 0; i < 2; ++i) rows_[i] = rows[8 * i].shrinkage;
#pragma unroll
    for (int i = 0; i < kTile / 32; ++i) cols_[i] = cols[32 * i].shrinkage;
  }

  __device__ __forceinline__ void join(Accumulator& total, const Accumulator& cross) const {
#pragma unroll
    for (int col = 0; col < kTile / 4; ++col) {
      const int i = col / 2, j = col % 2, holder = i % 4 * 8 + threadIdx.x % 4 * 2 + j;
      const Shrinkage of_col{__shfl_sync(~0u, cols_[i / 4].signed_share, holder)};
      total[i][j] = joined(total[i][j], cross[i][j], rows_[0], of_col);
      total[i][j + 2] = joined(total[i][j + 2], cross[i][j + 2], rows_[1], of_col);
    }
  }

 private:
  Shrinkage rows_[2], cols_[kTile / 32];
};

template <class Functor, class Schedule>
__device__ __forceinline__ void run_multiplier(Storage& shared, const Problem& p,
                                               const Workspace& w, const Schedule& schedule,
                                               int warp) {
  const int lane = threadIdx.x % 32;
  Ring::Cursor cursor;
  for (unsigned tile = blockIdx.x, parity = 0; tile < schedule.tiles();
       tile += gridDim.x, parity ^= 1) {
    Accumulator total = {};
    const TileWork work = schedule.work(p, w, tile);
    const TileShrinkage shrinkage(work, warp);
    multiply_tile(shared, cursor, work.steps, warp / 4 * 64, shrinkage, total);
    shared.tile_free.wait(parity ^ 1);
#pragma unroll
    for (int i = 0; i < kTile / 8; ++i) {
      float* upper = &shared.staged.at(16 * warp + lane / 4, i % 4 * 8 + lane % 4 * 2) + i / 4 * 32;
      *reinterpret_cast<float2*>(upper) = {total[i][0], total[i][1]};
      *reinterpret_cast<float2*>(upper + 8 * kTile) = {total[i][2], total[i][3]};
    }
    __syncwarp();
    const bool is_last = !goes_to_certifiers(schedule, tile);
    if (!is_last || Schedule::kMirrors) shared.tile_full.arrive();
    if (is_last) {
      const int first = kGroups / kMultipliers * warp, end = first + kGroups / kMultipliers;
      Certifier<Functor>(schedule.work(p, w, tile), w, shared.staged, first, end).store();
      if (Schedule::kMirrors) shared.tile_full.wait(parity);
      store_mirror<Functor>(p, w, schedule, tile, shared.staged, first, end);
    }
  }
}

template <class Functor, class Schedule>
__device__ __forceinline__ void run_certifier(Storage& shared, const Problem& p, const Workspace& w,
                                              const Schedule& schedule, int warp) {
  const int groups = schedule.tile_rows() / kGroupRows;
  const int first = groups * warp / kCertifiers, end = groups * (warp + 1) / kCertifiers;
  for (unsigned tile = blockIdx.x, parity = 0; goes_to_certifiers(schedule, tile);
       tile += gridDim.x, parity ^= 1) {
    Certifier<Functor> certifier(schedule.work(p, w, tile), w, shared.staged, first, end);
    shared.tile_full.wait(parity);
    certifier.store();
    store_mirror<Functor>(p, w, schedule, tile, shared.staged, first, end);
    shared.tile_free.arrive();
    __syncwarp();  // before the next tile's scales replace these
  }
}

#endif  // sm_90a

template <class Functor, class Schedule>
__global__ void __launch_bounds__(kThreads, 1)
    multiply(const __grid_constant__ Problem p, const __grid_constant__ Workspace w,
             const __grid_constant__ Schedule schedule) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Storage& shared = dynamic_shared<Storage>();
  const int multipliers = schedule.tile_rows() / 16;
  if (threadIdx.x == 0) {
    shared.ring.init(multipliers);
    shared.tile_full.init(32 * multipliers);
    shared.tile_free.init(32 * kCertifiers);
    shared.staged.any_failed = false;
    publish_barriers();
  }
  __syncthreads();
  let_next_kernel_start();
  wait_for_previous_kernel();

  constexpr int kMultipliersWait = 1, kOthersWait = 2;  // until all is stored
  constexpr int kEvenShare = 168;                       // registers
  const auto needs_repair = [&](int own_barrier, int other_barrier) {
    meet_other_branch(own_barrier, other_barrier, kThreads);
    return __any_sync(~0u, shared.staged.any_failed);
  };
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  // The compiler lays these out in reverse, and a block with one tile needs no certifier. Its code
  // is then all within the first 40 KB or so, which the GPU fetches ahead.
  if (warp >= kMultipliers) {
    shrink_registers_to<72>();
    if (warp < kMultipliers + kCertifiers) {
      run_certifier<Functor>(shared, p, w, schedule, warp - kMultipliers);
    } else if (threadIdx.x % 32 == 0) {
      run_loader(shared, p, w, schedule);
    }
    __syncwarp();
    if (!needs_repair(kOthersWait, kMultipliersWait)) return;
    grow_registers_to<kEvenShare>();
  } else {
    grow_registers_to<216>();
    if (warp < multipliers) run_multiplier<Functor>(shared, p, w, schedule, warp);
    if (!needs_repair(kMultipliersWait, kOthersWait)) return;
    shrink_registers_to<kEvenShare>();
  }
  repair_failures<Functor>(shared.repair, p, w, schedule);
#endif
}

template <class Functor, class Schedule>
void launch_tiles(const Problem& p, const Workspace& w, const Schedule& schedule, int64_t tiles,
                  const Context& context) {
  Grid grid{at_most(tiles, context.device.sm_count), dim3(kThreads), sizeof(Storage)};
  grid.starts_early = true;
  launch(multiply<Functor, Schedule>, grid, context, p, w, schedule);
}

}  // namespace

void launch_multiply(const Problem& p, const Workspace& w, const Context& context) {
  with_schedule<kBand>(p, w, context, [&](const auto& schedule, auto functor) {
    launch_tiles<decltype(functor)>(p, w, schedule, schedule.tiles(), context);
  });
}

void launch_multiply_groups(const GroupPanel& panel, const Workspace& w, const Context& context) {
  const GroupSchedule schedule(panel, context);
  launch_tiles<Identity>(panel.as_computed(), w, schedule, schedule.most_tiles(panel), context);
}

}  // namespace sgemm::fp16x3
