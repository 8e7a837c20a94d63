// fp16x3's second pass, where both operands come as slabs: a job for the tile kernel.
#include <type_traits>

#include "gemm/fp16x3/job.cuh"
#include "gemm/fp16x3/short_k.cuh"

namespace sgemm::fp16x3 {
namespace {

// What the epilogue warps do. With little K, they would take longer to certify a tile than the
// consumers need to compute it and certify it themselves.
enum class Help { kCertify, kCopy, kNone };

// Help::kCopy has a kernel of its own, so that the others' producer lies within the code that the
// GPU fetches ahead.
template <class Functor, class Schedule, bool kCopies = false>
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
    bool is_finished[kConsumers];  // each one's rows of the staged tile; see short_k.cuh
    StageRing<kStages> ring;
  };

  __device__ __forceinline__ int consumers() const { return schedule.tile_rows() / 16; }

  __device__ __forceinline__ Help help() const {
    if (kCopies) return Help::kCopy;
    return Schedule::kMirrors || w.steps > count_steps(192) ? Help::kCertify : Help::kNone;
  }

  __device__ __forceinline__ void init(Storage& shared) const {
    shared.ring.init(consumers());
    shared.handover.init(consumers(), kEpilogueWarps);
    shared.staged.any_failed = false;
  }

  __device__ __forceinline__ void produce(Storage& shared) const {
    if (threadIdx.x % 32 > 0) return;
    Cursor cursor;
    for (Turn turn; turn.tile < schedule.tiles(); turn.advance()) {
      const TileWork work = schedule.work(p, w, turn.tile);
      const Slab *a = work.a.slabs, *b = work.b.slabs;
      const int first = work.a.first_row / 8;
      for (int step = 0; step < work.steps; ++step, ++a, ++b, cursor.advance()) {
        const StepRows of_b[] = {{&b->high, &b->low}};
        fill_stage(shared, cursor, {a->high.core_matrices[first], a->low.core_matrices[first]},
                   schedule.tile_rows(), of_b);
      }
    }
  }

  __device__ __forceinline__ void consume(Storage& shared, int warp) const {
    if (warp >= consumers()) return;
    const int lane = threadIdx.x % 32;
    const Help help = this->help();
    Cursor cursor;
    for (Turn turn; turn.tile < schedule.tiles(); turn.advance()) {
      Accumulator total = {};
      const TileWork work = schedule.work(p, w, turn.tile);
      TileShrinkage shrinkage(work.b.scales);  // fetched before the K loop
#pragma unroll
      for (int i = 0; i < 2; ++i)
        shrinkage.rows[i] = work.a.scales[16 * warp + lane / 4 + 8 * i].shrinkage;
      multiply_tile(shared, cursor, work.steps, warp / 4 * 64, shrinkage, total);
      const bool is_finished =
          help == Help::kCopy && finish_strip<Functor>(schedule.work(p, w, turn.tile), warp, total);
      if (help != Help::kNone) shared.handover.wait_until_free(turn);
      __syncwarp();  // this warp may have read the last tile's strip itself
#pragma unroll
      for (int i = 0; i < kTile / 8; ++i) {
        float* upper = &shared.staged.at(16 * warp + lane / 4, 8 * i + lane % 4 * 2);
        *reinterpret_cast<float2*>(upper) = {total[i][0], total[i][1]};
        *reinterpret_cast<float2*>(upper + StagedTile::kEightRows) = {total[i][2], total[i][3]};
      }
      if (help == Help::kCopy) {
        if (lane == 0) shared.is_finished[warp] = is_finished;
        publish_shared_writes();
      }
      __syncwarp();
      const bool stores = help == Help::kCertify ? turn.is_last(schedule) : !is_finished;
      if (!stores || help == Help::kCopy || Schedule::kMirrors) shared.handover.mark_full();
      if (stores) {
        const int first = kGroups / kConsumers * warp, end = first + kGroups / kConsumers;
        Epilogue<Functor>(schedule.work(p, w, turn.tile), w, shared.staged, first, end).store();
        if (Schedule::kMirrors) shared.handover.wait_until_full(turn);
        store_mirror<Functor>(p, w, schedule, turn.tile, shared.staged, first, end);
      }
    }
  }

  __device__ __forceinline__ void finish(Storage& shared, int warp) const {
    if (help() == Help::kCopy) return copy_tiles(shared, warp);
    if (help() == Help::kNone) return;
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

  __device__ __forceinline__ void copy_tiles(Storage& shared, int warp) const {
    for (Turn turn; turn.tile < schedule.tiles(); turn.advance()) {
      const TileWork work = schedule.work(p, w, turn.tile);
      shared.handover.wait_until_full(turn);
      copy_strips(work, w, schedule.tile_rows(), shared.staged, shared.is_finished, warp);
      shared.handover.mark_free();
    }
  }
};

}  // namespace

void launch_multiply(const Problem& p, const Workspace& w, const Context& context) {
  with_schedule<kBand>(p, w, context, [&](const auto& schedule, auto functor) {
    using Functor = decltype(functor);
    using Schedule = std::decay_t<decltype(schedule)>;
    if constexpr (!Schedule::kMirrors) {
      if (w.steps <= count_steps(384) && takes_finished_strips(p))
        return launch_tiles(SlabJob<Functor, Schedule, true>{{p, w, schedule}}, schedule.tiles(),
                            context);
    }
    launch_tiles(SlabJob<Functor, Schedule>{{p, w, schedule}}, schedule.tiles(), context);
  });
}

void launch_multiply_groups(const GroupPanel& panel, const Workspace& w, const Context& context) {
  const GroupSchedule schedule(panel, context);
  launch_tiles(SlabJob<Identity, GroupSchedule>{{panel.as_computed(), w, schedule}},
               schedule.most_tiles(panel), context);
}

}  // namespace sgemm::fp16x3
