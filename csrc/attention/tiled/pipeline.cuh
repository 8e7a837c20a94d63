// The skeleton of forward and of both backward passes. Each warpgroup of a block owns a tile of
// tokens, and the other side's tiles pass through a ring of slots, two for each step.
//
// There is no producer warp, which would cost the others registers. With wgmma, one warp refills a
// slot by a bulk copy as it releases it. With mma.sync, all threads copy the next tile by cp.async,
// after the barrier that hands them the present one.
#pragma once

#include <cuda_runtime.h>

#include "attention/mask.cuh"
#include "attention/tiled/products.cuh"
#include "attention/tiled/schedule.cuh"
#include "kit/copy/stage_ring.cuh"
#include "kit/lanes.cuh"
#include "kit/team.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/pinned.cuh"
#include "runtime/launch.cuh"

namespace sgemm::attention {

struct Pass {
  Problem p;
  Workspace w;
  Schedule schedule;
  Losses losses;
  Operand own[2], passing[2];
  bool visits_hidden;  // tiles that are wholly masked
};

// How a step uses its two passing tiles: one after the other, the first still while it takes the
// second, or the second operand's first. Bulk copies need not know, and keep the order.
enum class Use { kInTurn, kTogether, kReversed };

// kOwnTiles is 2 where a warpgroup owns the same tokens of two operands.
template <class S, int kOwnTiles, Use kUse = Use::kInTurn>
class Pipeline {
  using Ring = StageRing<S::kSlots>;
  static constexpr int kSize = S::kSize;
  static constexpr Owns kOwns = S::kOwns;
  static_assert(S::kUsesWgmma || (S::kSlots == 2 && S::kGroups <= 2) ||
                (S::kSlots == 1 && S::kGroups == 1 && kUse != Use::kTogether));

  struct Slots {
    Tokens<kSize> slots[S::kSlots];
  };
  struct Tiles {
    Entries<kSize> own[S::kGroups][kOwnTiles];
    Tokens<kSize> slots[S::kSlots];
  };
  struct TilesAndBarriers : Tiles {
    Ring ring;
    Barrier own_are_in;
  };

 public:
  struct Storage : std::conditional_t<S::kUsesWgmma, TilesAndBarriers,
                                      std::conditional_t<S::kCopiesOwn, Tiles, Slots>> {
    Task task;  // which would otherwise take registers from every step
  };
  static_assert(S::kUsesWgmma || sizeof(Storage) <= kNeedsOfTiled.shared_bytes);

  struct Step {
    const Pipeline& pipeline;
    int number;
    Coverage coverage;

    __device__ __forceinline__ TilePair at() const {
      return pipeline.place_of(number, pipeline.tile());
    }
    __device__ __forceinline__ const Sequence& sequence() const { return pipeline.task_.sequence; }
  };

  static Grid grid_of(int64_t blocks) {
    return starting_early({blocks, dim3(S::kThreads), sizeof(Storage)});
  }

  // Blocks count backwards, so that a section with fewer heads is not the last.
  __device__ __forceinline__ explicit Pipeline(const Pass& pass,
                                               unsigned block = gridDim.x - 1 - blockIdx.x)
      : pass_(pass),
        shared_(dynamic_shared<Storage>()),
        task_(pinned_shared(shared_.task)),
        warp_(uniform(threadIdx.x / 32)) {
    if (threadIdx.x == 32) shared_.task = pass.schedule.task_of<kOwns, S::kGroups>(pass.p, block);
    if constexpr (S::kUsesWgmma) {
      if (threadIdx.x == 0) {
        shared_.ring.init(S::kThreads);
        shared_.own_are_in.init(1);
        publish_barriers();
      }
    }
    __syncthreads();
    let_next_kernel_start();
    wait_for_previous_kernel();
  }

  // The whole block calls it, before it makes another Pipeline.
  __device__ __forceinline__ void end() {
    if constexpr (!S::kUsesWgmma) wait_for_copies<0>();
    __syncthreads();
    if constexpr (S::kUsesWgmma) {
      if (threadIdx.x == 0) shared_.ring.invalidate(), shared_.own_are_in.invalidate();
    }
  }

  __device__ __forceinline__ const Task& task() const { return task_; }
  __device__ __forceinline__ bool is_spare() const { return task_.end_tile == 0; }
  __device__ __forceinline__ bool is_plain() const {
    return __any_sync(~0u, pass_.w.verdicts[task_.kv_head] & kIsPlain);
  }

  // The warpgroup's own, in its head and in the workspace.
  __device__ __forceinline__ int tile() const { return task_.first_tile + group(); }
  __device__ __forceinline__ unsigned stored_tile() const { return own_span().first_tile + tile(); }
  __device__ __forceinline__ bool has_tile() const { return tile() < task_.end_tile; }

  // The own tokens from that tile on.
  __device__ __forceinline__ int rows() const {
    return has_tile() ? own_span().tokens - tile() * kTile : 0;
  }
  __device__ __forceinline__ Output rows_of(Heads<float> x) const {
    return x.of(task_.batch, task_.head).from(0, own_span().first_token + tile() * kTile, 0);
  }
  __device__ __forceinline__ float loss_of_weighted() const {
    return pass_.losses.of_weighted(passing_span().tokens);
  }

  __device__ __forceinline__ const Entries<kSize>& own(int which) const {
    if constexpr (S::kCopiesOwn) {
      return shared_.own[group()][which];
    } else {
      return pass_.own[which].at<kSize>(stored_tile()).entries;
    }
  }
  __device__ __forceinline__ RowNotes own_notes(int which) const {
    return has_tile() ? RowNotes(pass_.own[which].at<kSize>(stored_tile()).notes) : RowNotes();
  }

  __device__ __forceinline__ void start_loading() {
    const int tiles = S::kGroups == 1 ? 1 : min(S::kGroups, task_.end_tile - task_.first_tile);
    const unsigned first = own_span().first_tile + task_.first_tile;
    const auto own_tile = [&](int i) {
      return &pass_.own[i % kOwnTiles].at<kSize>(first + i / kOwnTiles).entries;
    };
    if constexpr (S::kUsesWgmma) {
      if (loads() && threadIdx.x % 32 == 0) {
        shared_.own_are_in.arrive_and_expect(tiles * sizeof(shared_.own[0]));
        for (int i = 0; i < tiles * kOwnTiles; ++i) {
          bulk_copy(&shared_.own[i / kOwnTiles][i % kOwnTiles], own_tile(i), sizeof(Entries<kSize>),
                    shared_.own_are_in);
        }
      }
    } else if constexpr (S::kCopiesOwn) {
      for (int i = 0; i < tiles * kOwnTiles; ++i)
        copy_together(&shared_.own[i / kOwnTiles][i % kOwnTiles], own_tile(i));
    }
    fill_ring();
  }

  // Stores the weighted sums of a passing operand, and audits those from the halves.
  template <class Products, int kWhich>
  __device__ __forceinline__ void deliver(Totals<kSize>& totals, const Destination& d) {
    if constexpr (Products::kIsPlain || Products::kRepeats) {
      totals.store(d.to, d.rows, d.cols, d.factor, Products::kRepeats ? failed_[kWhich] : ~0u);
    } else {
      const float lost[2] = {d.factor[0] * d.loss[0], d.factor[1] * d.loss[1]};
      Fragment<kSize> restored = totals;
      restored.for_each([&](float& x, int row, int) { x = fmaf(x, d.factor[row], x * lost[row]); });
      restored.store(d.to, d.rows, d.cols, {1, 1});
      failed_[kWhich] = audit(totals, d, pass_.passing[kWhich].scrutiny[task_.kv_head]);
    }
  }

  __device__ __forceinline__ bool has_failed_audit() const { return failed_[0] || failed_[1]; }

  // The whole block calls it. If any thread asks, the same tiles pass again.
  __device__ __forceinline__ bool rewinds_if(bool is_asked) {
    if (!__syncthreads_or(is_asked)) return false;
    filling_ = taking_, ahead_ = {};
    fill_ring();
    return true;
  }

  // Calls work(step) for each step that this warpgroup has a part in. It must take() the two
  // passing tiles and release() them, each in their order.
  template <class Work>
  __device__ __forceinline__ void for_each_step(Work work) {
    Walk walk;
    advance(walk);
    if constexpr (S::kUsesWgmma) shared_.own_are_in.wait(0);
    for (; walk.step >= 0; advance(walk)) {
      if (S::kGroups == 1 || walk.own >> walk.step % 32 & 1) {
        work(Step{*this, walk.step,
                  walk.mixed >> walk.step % 32 & 1 ? Coverage::kMixed : Coverage::kClear});
      } else if constexpr (!S::kUsesWgmma && kUse == Use::kTogether) {
        take<0>(), take<1>(), release<0>(), release<1>();
      } else {
        take<0>(), release<0>(), take<1>(), release<1>();
      }
    }
  }

  template <int kWhich>
  __device__ __forceinline__ const Tokens<kSize>& take() {
    if constexpr (S::kUsesWgmma) {
      shared_.ring.wait_until_full(taking_);
      const unsigned slot = uniform(taking_.stage);
      taking_.advance();
      return shared_.slots[slot];
    } else {
      if (S::kSlots == 1) meet(kWhich), refill(kWhich);
      wait_for_copies<0>();
      meet(kWhich);
      if (S::kSlots == 2 && (kWhich == 0 || kUse != Use::kTogether)) refill(1 - kWhich);
      return shared_.slots[kWhich % S::kSlots];
    }
  }

  // A tile that take() gave, which was split from x.
  template <int kWhich>
  __device__ __forceinline__ Passing<kSize> passing(const Tokens<kSize>& tile, TilePair at,
                                                    Heads<const float> x, int size) const {
    constexpr bool kAreKeys = kOwns == Owns::kQueries;
    const int first = passing_span().first_token + kTile * (kAreKeys ? at.key_tile : at.query_tile);
    const int head = kAreKeys ? task_.kv_head - at.batch * pass_.p.kv_heads : at.head;
    return {tile,
            failed_[kWhich],
            x.of(at.batch, head).from(0, first, 0),
            columns_of<kOwns>(task_.sequence, at),
            size,
            !kAreKeys && kWhich == 0 ? pass_.w.inverse_sums_of(stored_passing_tile(at)) : nullptr};
  }

  template <int kWhich>
  __device__ __forceinline__ void release() {
    if constexpr (S::kUsesWgmma) {
      shared_.ring.release_for_thread(filling_.stage);
      refill((kWhich + S::kSlots) % 2);
    } else if constexpr (kUse == Use::kTogether && kWhich == 0) {
      meet(2), refill(0);
    }
  }

 private:
  // Goes through the steps that some warpgroup needs. Each lane looks at one of the next 32.
  struct Walk {
    int step = -1;  // negative at the end too
    int seen = 0;
    unsigned needed = 0, own = 0, mixed = 0;
  };

  __device__ __forceinline__ int group() const { return S::kGroups == 1 ? 0 : warp_ / 4; }
  __device__ __forceinline__ bool loads() const { return warp_ == S::kThreads / 32 - 1; }

  __device__ __forceinline__ const Span& own_span() const {
    return kOwns == Owns::kQueries ? task_.sequence.queries : task_.sequence.keys;
  }
  __device__ __forceinline__ const Span& passing_span() const {
    return kOwns == Owns::kQueries ? task_.sequence.keys : task_.sequence.queries;
  }

  // Queries pass from the last to the first, so that causal blocks keep in step.
  __device__ __forceinline__ TilePair place_of(unsigned step, int own_tile) const {
    if (kOwns == Owns::kQueries) return {task_.batch, task_.head, own_tile, int(step)};
    const int member = pass_.schedule.group.divide(step);
    return {task_.batch, first_member() + member, passing_span().tiles - 1 - int(step), own_tile};
  }

  // Of the heads of Q that share the own keys.
  __device__ __forceinline__ int first_member() const {
    return task_.head * pass_.schedule.group.value();
  }

  __device__ __forceinline__ unsigned stored_passing_tile(TilePair at) const {
    const Span& span = passing_span();
    if (kOwns == Owns::kQueries) return span.first_tile + at.key_tile;
    return span.first_tile + (at.head - first_member()) * span.tiles + at.query_tile;
  }

  __device__ __forceinline__ int steps() const {
    return passing_span().tiles * (kOwns == Owns::kKeys ? pass_.schedule.group.value() : 1);
  }

  __device__ __forceinline__ void advance(Walk& walk) const {
    for (; !walk.needed && walk.seen < steps(); walk.seen += 32) {
      const int step = walk.seen + threadIdx.x % 32;
#pragma unroll 1
      for (int i = 0; i < S::kGroups; ++i) {
        Coverage coverage = Coverage::kHidden;
        if (const int tile = task_.first_tile + i; step < steps() && tile < task_.end_tile) {
          coverage = coverage_of<kOwns>(pass_.p, pass_.w, task_.sequence, place_of(step, tile));
          if (pass_.visits_hidden && coverage == Coverage::kHidden) coverage = Coverage::kMixed;
        }
        const unsigned needed = __ballot_sync(~0u, coverage != Coverage::kHidden);
        const unsigned mixed = __ballot_sync(~0u, coverage == Coverage::kMixed);
        walk.needed |= needed;
        if (i == group()) walk.own = needed, walk.mixed = mixed;
      }
    }
    walk.step = walk.needed ? walk.seen - 33 + __ffs(walk.needed) : -1;
    walk.needed &= walk.needed - 1;
  }

  __device__ __forceinline__ void fill_ring() {
#pragma unroll 1
    for (int slot = 0; slot < S::kSlots - !S::kUsesWgmma; ++slot) refill(slot % 2);
  }

  __device__ __forceinline__ const Tokens<kSize>* tile_ahead(int which) const {
    return &pass_.passing[which].at<kSize>(stored_passing_tile(place_of(ahead_.step, 0)));
  }

  __device__ __forceinline__ void refill(int which) {
    if constexpr (S::kUsesWgmma) {
      if (loads()) {
        if (which == 0) advance(ahead_);
        if (ahead_.step >= 0 && threadIdx.x % 32 == 0) {
          const Tokens<kSize>* from = tile_ahead(which);
          bulk_copy(&shared_.slots[filling_.stage], from, sizeof *from,
                    shared_.ring.begin_filling(filling_, sizeof *from));
        }
        __syncwarp();
      }
      filling_.advance();
    } else {
      if (which == 0) advance(ahead_);
      if (ahead_.step < 0) return;
      copy_together(&shared_.slots[which % S::kSlots],
                    tile_ahead(kUse == Use::kReversed ? 1 - which : which));
    }
  }

  template <class T>
  static __device__ __forceinline__ void copy_together(T* to, const T* from) {
    constexpr int kPieces = sizeof(T) / sizeof(uint4);
#pragma unroll
    for (int first = 0; first < kPieces; first += S::kThreads) {
      if (first + S::kThreads > kPieces && first + threadIdx.x >= kPieces) break;
      copy_16_bytes_async(reinterpret_cast<uint4*>(to) + threadIdx.x + first,
                          reinterpret_cast<const uint4*>(from) + threadIdx.x + first);
    }
    commit_copies();
  }

  // A warpgroup that skips a step comes here from another place than one that works. Each of a
  // step's meetings has its own barriers, since one warpgroup may arrive at the next before the
  // other has left this one.
  __device__ __forceinline__ void meet(int meeting) const {
    if constexpr (S::kGroups == 1) return __syncthreads();
    const int first = 1 + 2 * meeting;
    meet_other_branch(first + group(), first + 1 - group(), S::kThreads);
  }

  const Pass& pass_;
  Storage& shared_;
  // Pinned, or the address of all shared memory would leave its uniform register.
  const Task& task_;
  const int warp_;
  typename Ring::Cursor taking_, filling_;
  Walk ahead_;
  unsigned failed_[2] = {};  // what audit() gave for each passing operand
};

}  // namespace sgemm::attention
