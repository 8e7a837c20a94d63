// fp16x3's second pass on GPUs without wgmma.
#include <type_traits>

#include "gemm/fp16x3/repair.cuh"
#include "kit/mma/ampere.cuh"

namespace sgemm::fp16x3 {
namespace {

using ampere::Sums;

// Adds what truncation took to the last chunk, before that is rounded. A warp's lanes share the
// estimates of its results.
template <int kRows>
class Correction {
 public:
  __device__ __forceinline__ explicit Correction(const TileWork& work)
      : last_step_(work.steps - 2),
        col_(work.b.scales[ampere::first_col() + ampere::lane()].shrinkage) {
#pragma unroll
    for (int i = 0; i < kRows / 64; ++i)
      rows_[i] = work.a.scales[ampere::first_row<kRows>() + 32 * i + ampere::lane()].shrinkage;
  }

  __device__ __forceinline__ bool takes(int step) const { return step == last_step_; }

  __device__ __forceinline__ void add(int, int block, const Sums& high, const Sums& cross,
                                      Sums& total) const {
    const auto of_lane = [](Shrinkage x, int lane) {
      return Shrinkage{__shfl_sync(~0u, x.signed_share, lane)};
    };
    ampere::for_each([&](int j, int e) {
      float share = share_to_add(of_lane(rows_[block / 2], block % 2 * 16 + ampere::row_of(e)),
                                 of_lane(col_, ampere::col_of(j, e)));
      // After a chunk of zeros, no rounding is left that could take in a part of an ulp.
      constexpr float kUnit = kUnitRoundoff * kLowScale;
      if (high[j][e] == 0 && cross[j][e] == 0) share = share_for_rounded(share / kUnit) * kUnit;
      const float small = fmaf(share, total[j][e] + high[j][e], cross[j][e]);
      total[j][e] += fmaf(small, 1 / kLowScale, high[j][e]);
    });
  }

 private:
  const int last_step_;
  Shrinkage col_, rows_[kRows / 64];
};

template <class Functor, class Schedule, int kRows>
struct ProductJob {
  static constexpr int kTileRows = kRows;
  using Staged = StagedRows<kRows>;
  // A short tile's two patches lie side by side.
  using PatchRepair = Repair<kRows, FmaTiles<3>::Block>;

  union Storage {
    ampere::Buffers<kRows> buffers;
    Staged staged;
    typename PatchRepair::Storage repair[ampere::kThreads / Warpgroup::kThreads];
  };

  Problem p;
  Workspace w;
  Schedule schedule;

  __device__ __forceinline__ void multiply(Storage& shared, const TileWork& work) const {
    const auto feed = [a = work.a, b = work.b.slabs](int step, int half) -> ampere::StepSources {
      const auto from = [](const Slab& x, int row) -> StepRows {
        return {x.high.core_matrices[row / 8], x.low.core_matrices[row / 8]};
      };
      return {from(a.slabs[step], a.first_row), from(b[step], half * kTile / 2)};
    };
    ampere::Mainloop<kRows, true, decltype(feed)> mainloop(shared.buffers, feed, work.steps);
    Sums total[kRows / 32] = {};
    mainloop.run(Correction<kRows>(work), total);
    float* first = &shared.staged.at(ampere::first_row<kRows>() + ampere::row_of(0),
                                     ampere::first_col() + ampere::col_of(0, 0));
#pragma unroll
    for (int eight = 0; eight < kRows / 16; ++eight) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* pair = &total[eight / 2][j][eight % 2 * 2];
        *reinterpret_cast<float2*>(first + eight * Staged::kEightRows + 8 * j) = {pair[0], pair[1]};
      }
    }
  }

  __device__ __forceinline__ void run(Storage& shared) const {
    constexpr int kEach = kRows / kGroupRows / ampere::kWarps;
    const int first = kEach * uniform(threadIdx.x / 32), end = first + kEach;
    bool has_failures = false;
    for (unsigned tile = blockIdx.x; tile < schedule.tiles(); tile += gridDim.x) {
      multiply(shared, schedule.work(p, w, tile));
      Epilogue<Functor, false, Staged> epilogue(schedule.work(p, w, tile), w, shared.staged, first,
                                                end);
      __syncthreads();
      has_failures |= epilogue.store();
      has_failures |= store_mirror<Functor>(p, w, schedule, tile, shared.staged, first, end);
      has_failures = __syncthreads_or(has_failures);
    }
    if (has_failures) repair_failures<Functor, PatchRepair>(shared.repair, p, w, schedule);
  }
};

}  // namespace

void launch_multiply_ampere(const Problem& p, const Workspace& w, const Context& context) {
  with_schedule<kBand>(p, w, context, [&](const auto& schedule, auto functor) {
    using Functor = decltype(functor);
    using Schedule = std::decay_t<decltype(schedule)>;
    if constexpr (!Schedule::kMirrors) {
      if (context.tile.m < kTile) {
        return ampere::launch_tiles(ProductJob<Functor, Schedule, kTile / 2>{p, w, schedule},
                                    schedule.tiles(), context);
      }
    }
    ampere::launch_tiles(ProductJob<Functor, Schedule, kTile>{p, w, schedule}, schedule.tiles(),
                         context);
  });
}

void launch_multiply_groups_ampere(const GroupPanel& panel, const Workspace& w,
                                   const Context& context) {
  const GroupSchedule schedule(panel, context);
  ampere::launch_tiles(ProductJob<Identity, GroupSchedule, kTile>{panel.as_computed(), w, schedule},
                       schedule.most_tiles(panel), context);
}

}  // namespace sgemm::fp16x3
