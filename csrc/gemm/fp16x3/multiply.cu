// fp16x3's second pass, where both operands come as slabs: a job for the tile kernel.
#include <type_traits>

#include "gemm/fp16x3/job.cuh"

namespace sgemm::fp16x3 {
namespace {

template <class Functor, class Schedule>
struct SlabJob : ProductJob<Functor, Schedule> {
  using Base = ProductJob<Functor, Schedule>;
  using Base::p, Base::w, Base::schedule;
  static constexpr bool kWaitsItself = false;
  static constexpr int kStages = 5;
  using Cursor = StageRing<kStages>::Cursor;

  struct Storage {
    union {
      Stage stages[kStages];
      TileRepair::Storage repair[kRepairGroups];
    };
    StagedTile staged;
    Handover handover;
    StageRing<kStages> ring;
  };

  __device__ __forceinline__ int consumers() const { return schedule.tile_rows() / 16; }

  // With little K, the epilogue warps would take longer to certify a tile than the consumers need
  // to compute it and certify it themselves.
  __device__ __forceinline__ bool has_help() const {
    return Schedule::kMirrors || w.steps > count_steps(128);
  }

  __device__ __forceinline__ void init(Storage& shared) const {
    shared.ring.init(consumers());
    shared.handover.init(consumers(), kEpilogueWarps);
    shared.staged.any_failed = false;
  }

  __device__ __forceinline__ void produce(Storage& shared) const {
    Base::template stream_slabs<kStages>(shared, /*skips_held_b=*/false);
  }

  __device__ __forceinline__ void consume(Storage& shared, int warp) const {
    if (warp >= consumers()) return;
    const int lane = threadIdx.x % 32;
    Cursor cursor;
    for (Turn turn; turn.tile < schedule.tiles(); turn.advance()) {
      Accumulator total = {};
      const TileWork work = schedule.work(p, w, turn.tile);
      TileShrinkage shrinkage(work.b.scales);  // fetched before the K loop
#pragma unroll
      for (int i = 0; i < 2; ++i)
        shrinkage.rows[i] = work.a.scales[16 * warp + lane / 4 + 8 * i].shrinkage;
      multiply_tile(shared, cursor, work.steps, warp / 4 * 64, shrinkage, total);
      if (has_help()) shared.handover.wait_until_free(turn);
      stage_strip(total, shared.staged, warp);
      __syncwarp();
      const bool stores = !has_help() || turn.is_last(schedule);
      if (!stores || Schedule::kMirrors) shared.handover.mark_full();
      if (stores) {
        const int first = kGroups / kConsumers * warp, end = first + kGroups / kConsumers;
        Epilogue<Functor>(schedule.work(p, w, turn.tile), w, shared.staged, first, end).store();
        if (Schedule::kMirrors) shared.handover.wait_until_full(turn);
        store_mirror<Functor>(p, w, schedule, turn.tile, shared.staged, first, end);
      }
    }
  }

  __device__ __forceinline__ void finish(Storage& shared, int warp) const {
    if (!has_help()) return;
    const int groups = schedule.tile_rows() / kGroupRows;
    const int first = groups * warp / kEpilogueWarps, end = groups * (warp + 1) / kEpilogueWarps;
    for (Turn turn; !turn.is_last(schedule); turn.advance()) {
      Epilogue<Functor> epilogue(schedule.work(p, w, turn.tile), w, shared.staged, first, end);
      shared.handover.wait_until_full(turn);
      epilogue.store();
      store_mirror<Functor>(p, w, schedule, turn.tile, shared.staged, first, end);
      shared.handover.mark_free();
      __syncwarp();  // before the next tile's scales replace these
    }
  }
};

}  // namespace

void launch_multiply(const Problem& p, const Workspace& w, const Context& context) {
  with_schedule<kBand>(p, w, context, [&](const auto& schedule, auto functor) {
    using Job = SlabJob<decltype(functor), std::decay_t<decltype(schedule)>>;
    launch_tiles(Job{{p, w, schedule}}, schedule.tiles(), context);
  });
}

void launch_multiply_groups(const GroupPanel& panel, const Workspace& w, const Context& context) {
  const GroupSchedule schedule(panel, context);
  launch_tiles(SlabJob<Identity, GroupSchedule>{{panel.as_computed(), w, schedule}},
               schedule.most_tiles(panel), context);
}

}  // namespace sgemm::fp16x3
