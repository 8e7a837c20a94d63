// fp16x3's second pass for a short K, where a tile takes as long to leave as to compute: a job for
// the tile kernel.
//
// Three warps could not certify the tiles fast enough. So each consumer finishes its strip of 16
// rows in registers, if nothing in it is unusual, and the epilogue warps only copy it out.
#include "gemm/fp16x3/job.cuh"
#include "gemm/fp16x3/line.cuh"
#include "ptx/bulk_store.cuh"

namespace sgemm::fp16x3 {
namespace {

constexpr int kStages = 4, kStripRows = kTile / kConsumers, kStripGroups = kStripRows / kGroupRows;

// If the blocks span whole rows of tiles, each can stay with one tile of B.
struct Schedule : PlainSchedule<kBand> {
  TileScheduler<1> by_rows;
  bool stays_in_column;

  __device__ __forceinline__ TileWork work(const Problem& p, const Workspace& w,
                                           unsigned tile) const {
    return work_at(p, w, stays_in_column ? by_rows.corner(tile) : corner(tile));
  }
};

// Bits, so that lines can be ORed.
constexpr unsigned kIsUnusual = 1, kIsExactInHalves = 2;

__device__ __forceinline__ unsigned kinds_of(Line line) {
  return isnan(line.factor) * kIsUnusual | (bits_of({line.share}) >> 31) * kIsExactInHalves;
}

// Each consumer keeps its own copy of a tile's.
struct alignas(16) Columns {
  Line lines[kTile];
  float bias[kTile];

  // Returns the kinds of this lane's.
  __device__ __forceinline__ unsigned fetch(const TileWork& work) {
    unsigned kinds = 0;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTile / 32; ++i) {
      const int col = 32 * i + threadIdx.x % 32;
      const Line line = line_of(work.b.scales[col]);
      lines[col] = line, kinds |= kinds_of(line);
      bias[col] = work.p.beta != 0 && col < work.p.n ? work.p.c.data[col] : 0;
    }
    __syncwarp();
    return kinds;
  }
};

// Joins a warp's sums. If all their lines are usual, it goes on to the results.
template <class Functor>
struct Finisher {
  const Problem& p;
  const Scale& of_row;  // the thread's upper one in even lanes, and its lower one in odd lanes
  const Columns& columns;
  unsigned kinds_of_columns;
  bool& is_finished;

  __device__ __forceinline__ void join(Accumulator& total, const Accumulator& cross) const {
    const Line own = line_of(of_row);
    const auto of_lane = [&](int lane) {
      return Line{__shfl_sync(~0u, own.share, lane, 2), __shfl_sync(~0u, own.factor, lane, 2)};
    };
    const Line rows[] = {of_lane(0), of_lane(1)};
    const auto update = [&](auto result_of) {
#pragma unroll
      for (int i = 0; i < kTile / 8; ++i) {
        const int first = 8 * i + threadIdx.x % 4 * 2;
        const float4 two = four_at(columns.lines[first].share);
        const float2 bias = reinterpret_cast<const float2&>(columns.bias[first]);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const Line col = j % 2 ? Line{two.z, two.w} : Line{two.x, two.y};
          total[i][j] =
              result_of(total[i][j], cross[i][j], rows[j / 2], col, j % 2 ? bias.y : bias.x);
        }
      }
    };
    const unsigned kinds = __reduce_or_sync(~0u, kinds_of_columns | kinds_of(own));
    is_finished = !(kinds & kIsUnusual);
    if (__builtin_expect(kinds == 0 && p.alpha == 1 && (p.beta == 0 || p.beta == 1), true)) {
      // The same bits as below, in five instructions.
      update([](float high, float cross, Line row, Line col, float bias) {
        const float small = fmaf(fminf(row.share, col.share), high, cross);
        return fmaf(fmaf(small, 1 / kLowScale, high), row.factor * col.factor, bias);
      });
    } else {
      update([&](float high, float cross, Line row, Line col, float bias) {
        const float sum = joined(high, cross, {row.share}, {col.share});
        return is_finished ? finish<Identity>(p, sum * (row.factor * col.factor), bias) : sum;
      });
    }
    if (is_finished) apply_to_all<Functor>(p, total);
  }
};

template <class Functor>
struct ShortJob : ProductJob<Functor, Schedule> {
  using Base = ProductJob<Functor, Schedule>;
  using Base::p, Base::w, Base::schedule;
  static constexpr bool kWaitsItself = false;

  struct Storage {
    union {
      struct {
        Stage stages[kStages];
        Columns columns[kConsumers];
      };
      TileRepair::Storage repair[kRepairGroups];
    };
    StagedTile staged;
    bool is_finished[kConsumers];
    Handover handovers[kConsumers / 4];  // each warpgroup has an epilogue warp
    StageRing<kStages> ring;
  };

  __device__ __forceinline__ int consumers() const { return schedule.tile_rows() / kStripRows; }

  __device__ __forceinline__ void init(Storage& shared) const {
    shared.ring.init(consumers());
    for (Handover& handover : shared.handovers) handover.init(4, 1);
    shared.staged.any_failed = false;
  }

  __device__ __forceinline__ void produce(Storage& shared) const {
    Base::template stream_slabs<kStages>(shared, /*skips_held_b=*/w.steps <= kStages);
  }

  __device__ __forceinline__ void consume(Storage& shared, int warp) const {
    if (warp >= consumers()) return;
    const int lane = threadIdx.x % 32, group = warp / 4;
    StageRing<kStages>::Cursor cursor;
    unsigned kinds = 0;
    for (Turn turn; turn.tile < schedule.tiles(); turn.advance()) {
      const TileWork work = schedule.work(p, w, turn.tile);
      const Scale row = work.a.scales[kStripRows * warp + lane / 4 + lane % 2 * 8];
      if (!schedule.stays_in_column || turn.tile == blockIdx.x)
        kinds = shared.columns[warp].fetch(work);

      Accumulator total = {};
      bool is_finished;
      const Finisher<Functor> finisher{p, row, shared.columns[warp], kinds, is_finished};
      multiply_tile(shared, cursor, work.steps, group * 64, finisher, total);
      shared.handovers[group].wait_until_free(turn);
      stage_strip(total, shared.staged, warp);
      if (lane == 0) shared.is_finished[warp] = is_finished;
      publish_shared_writes();
      __syncwarp();
      shared.handovers[group].mark_full();
      if (is_finished) continue;
      const int first = kStripGroups * warp, end = first + kStripGroups;
      Epilogue<Functor>(schedule.work(p, w, turn.tile), w, shared.staged, first, end).store();
    }
  }

  // Bulk copies beat ordinary stores here.
  __device__ __forceinline__ void finish(Storage& shared, int group) const {
    if (4 * group >= consumers()) return;
    const int lane = threadIdx.x % 32;
    for (Turn turn; turn.tile < schedule.tiles(); turn.advance()) {
      const TileWork work = schedule.work(p, w, turn.tile);
      // Uniform values, or the compiler would make a slow loop of each copy.
      const int rows = uniform(at_most(work.p.m, kTile));
      const int bytes = uniform(at_most(work.p.n, kTile)) * sizeof(float);
      const auto corner = uniform<unsigned long long>(reinterpret_cast<uintptr_t>(work.p.d.data));
      shared.handovers[group].wait_until_full(turn);
#pragma unroll 1
      for (int strip = 4 * group; strip < 4 * group + 4; ++strip) {
        if (!uniform<int>(shared.is_finished[strip])) continue;
        if (lane < kStripGroups) w.failure_counts[work.record + kStripGroups * strip + lane] = 0;
        float* to = reinterpret_cast<float*>(corner) + kStripRows * strip * p.d.row_stride;
        const auto store = [&](int row) {
          bulk_store(to, &shared.staged.at(row, 0) + kStripGroups * strip * kTile, bytes);
          to += p.d.row_stride;
        };
        if (is_elected()) {
          // Issuing the copies sets the kernel's pace, so a whole strip checks no row.
          if (kStripRows * (strip + 1) <= rows) {
#pragma unroll
            for (int row = 0; row < kStripRows; ++row) store(row);
          } else {
#pragma unroll 1
            for (int row = 0; kStripRows * strip + row < rows; ++row) store(row);
          }
        }
        // A burst of stores delays the producer's copies, which matters unless a tile fits the
        // ring.
        if (w.steps > kStages && strip % 4 < 3) __nanosleep(100 * (w.steps - 3));
        wait_for_bulk_stores();
      }
      __syncwarp();
      shared.handovers[group].mark_free();
    }
  }
};

}  // namespace

void launch_multiply_short(const Problem& p, const Workspace& w, const Context& context) {
  const PlainSchedule<kBand> banded(p, context);
  const int sms = context.device.sm_count, spare = sms % w.b.tiles;
  // That is worth a few idle SMs, unless they add a wave to a small number.
  const bool stays_in_column =
      w.b.parts == 1 && p.c.batch_stride == 0 && 24 * spare <= sms && banded.tiles() > 8 * sms;
  const Schedule schedule{banded, {p, context}, stays_in_column};
  const int blocks = at_most(schedule.tiles(), sms - stays_in_column * spare);
  with_functor(p, [&](auto functor) {
    launch_tiles(ShortJob<decltype(functor)>{{p, w, schedule}}, blocks, context);
  });
}

}  // namespace sgemm::fp16x3
