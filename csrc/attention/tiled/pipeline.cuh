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
#include "kit/copy/stage_ring.cuh"
#include "kit/lanes.cuh"
#include "kit/schedule/divisor.cuh"
#include "kit/team.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/grid_dependency.cuh"
#include "runtime/launch.cuh"

namespace sgemm::attention {

// Gives each block its head and tiles. Blocks of one head run together, so that they share the
// passing tiles in L2. Under a causal mask, the longest blocks of a section of heads start first.
struct Schedule {
  int first_head, heads, first_tile, end_tile;
  int blocks_per_head, section_heads;
  Divisor group;  // the heads of Q that share one of K
  Divisor per_section, per_batch;

  template <class S>
  static Schedule of(S, Owns owns, const Problem& p, Window window, const Device& device) {
    const int first_tile = window.first_query / kTile, tiles = ceil_div(window.queries, kTile);
    const int blocks = ceil_div(tiles, S::kGroups);
    // A long mask that differs between queries is most often the causal one, written out.
    const bool is_uneven =
        p.is_causal || (tiles >= 16 && (p.bias.row_stride || p.allowed.row_stride));
    const int section = is_uneven ? ceil_div(2 * S::kResident * device.sm_count, blocks) : 1;
    return {window.first_head,
            window.heads,
            first_tile,
            first_tile + tiles,
            blocks,
            section,
            Divisor(p.heads / p.kv_heads),
            Divisor(section * blocks),
            Divisor(owns == Owns::kQueries ? p.heads : p.kv_heads)};
  }

  SGEMM_HOST_DEVICE int64_t blocks() const { return int64_t{heads} * blocks_per_head; }
};

struct Pass {
  Problem p;
  Workspace w;
  Schedule schedule;
  Losses losses;
  Operand own[2], passing[2];
  bool visits_hidden;  // tiles that are wholly masked
};

struct Step {
  TilePair at;
  Coverage coverage;
};

// How a step uses its two passing tiles: one after the other, the first still while it takes the
// second, or the second operand's first. Bulk copies need not know, and keep the order.
enum class Use { kInTurn, kTogether, kReversed };

// kOwnTiles is 2 where a warpgroup owns the same tokens of two operands.
template <class S, Owns kOwns, int kOwnTiles, Use kUse = Use::kInTurn>
class Pipeline {
  using Ring = StageRing<S::kSlots>;
  static constexpr int kSize = S::kSize;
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
  using Storage = std::conditional_t<S::kUsesWgmma, TilesAndBarriers,
                                     std::conditional_t<S::kCopiesOwn, Tiles, Slots>>;
  static_assert(S::kUsesWgmma || sizeof(Storage) <= kNeedsOfTiled.shared_bytes);

  static Grid grid_of(int64_t blocks) {
    return starting_early({blocks, dim3(S::kThreads), sizeof(Storage)});
  }

  // Blocks count backwards, so that a section with fewer heads is not the last.
  __device__ __forceinline__ explicit Pipeline(const Pass& pass,
                                               unsigned block = gridDim.x - 1 - blockIdx.x)
      : pass_(pass), shared_(dynamic_shared<Storage>()) {
    const Schedule& schedule = pass.schedule;
    unsigned section = block;
    const unsigned inside = schedule.per_section.divide(section);
    const unsigned earlier_heads = section * schedule.section_heads;
    const unsigned heads = min(schedule.section_heads, int(schedule.heads - earlier_heads));
    const int length = heads == 1 ? inside : inside / heads;
    batch_ = head_ = schedule.first_head + earlier_heads + inside - length * heads;
    head_in_batch_ = schedule.per_batch.divide(batch_);
    first_tile_ =
        schedule.first_tile +
        S::kGroups * (kOwns == Owns::kQueries ? length : schedule.blocks_per_head - 1 - length);
    unsigned kv_head = head_;
    if (kOwns == Owns::kQueries) schedule.group.divide(kv_head);
    kv_head_ = kv_head;
    if constexpr (S::kResident >= 4) {  // short of registers, it would find these in every step
      kv_head_ = uniform(kv_head_), batch_ = uniform(batch_);
      head_in_batch_ = uniform(head_in_batch_);
    }
    warp_ = uniform(threadIdx.x / 32);
    if constexpr (S::kUsesWgmma) {
      if (threadIdx.x == 0) {
        shared_.ring.init(S::kThreads);
        shared_.own_are_in.init(1);
        publish_barriers();
      }
      __syncthreads();
    }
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

  // Of the own tokens, and numbered through the batch.
  __device__ __forceinline__ int head() const { return head_; }
  __device__ __forceinline__ Output own_matrix_of(Heads<float> x) const {
    return x.of(batch_, head_in_batch_);
  }
  __device__ __forceinline__ int tile() const { return first_tile_ + group(); }
  __device__ __forceinline__ bool has_tile() const { return tile() < pass_.schedule.end_tile; }
  __device__ __forceinline__ bool is_plain() const {
    return __any_sync(~0u, pass_.w.verdicts[kv_head_] & kIsPlain);
  }

  __device__ __forceinline__ const Entries<kSize>& own(int which) const {
    if constexpr (S::kCopiesOwn) {
      return shared_.own[group()][which];
    } else {
      return pass_.own[which].at<kSize>(head_, tile()).entries;
    }
  }
  __device__ __forceinline__ RowNotes own_notes(int which) const {
    return has_tile() ? RowNotes(pass_.own[which].at<kSize>(head_, tile()).notes) : RowNotes();
  }

  __device__ __forceinline__ void start_loading() {
    const int tiles = min(S::kGroups, pass_.schedule.end_tile - first_tile_);
    const auto own_tile = [&](int i) {
      return &pass_.own[i % kOwnTiles].at<kSize>(head_, first_tile_ + i / kOwnTiles).entries;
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
      failed_[kWhich] = audit(totals, d, pass_.passing[kWhich].scrutiny[kv_head_]);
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
        work(Step{place_of(walk.step, tile()),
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
    const Problem& p = pass_.p;
    const int first = kTile * (kAreKeys ? at.key_tile : at.query_tile);
    const int head = kAreKeys ? kv_head_ - at.batch * p.kv_heads : at.head;
    const float* inverse_sums =
        !kAreKeys && kWhich == 0 ? pass_.w.inverse_sums_of(at.batch * p.heads + head, at.query_tile)
                                 : nullptr;
    return {tile,
            failed_[kWhich],
            x.of(at.batch, head).from(0, first, 0),
            (kAreKeys ? p.keys : p.queries) - first,
            size,
            inverse_sums};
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

  // Queries pass from the last to the first, so that causal blocks keep in step.
  __device__ __forceinline__ TilePair place_of(unsigned step, int own_tile) const {
    if (kOwns == Owns::kQueries) return {int(batch_), head_in_batch_, own_tile, int(step)};
    const int member = pass_.schedule.group.divide(step);
    return {int(batch_), head_in_batch_ * int(pass_.schedule.group.value()) + member,
            pass_.w.q.tiles - 1 - int(step), own_tile};
  }

  __device__ __forceinline__ void advance(Walk& walk) const {
    const int steps =
        pass_.passing[0].tiles * (kOwns == Owns::kKeys ? pass_.schedule.group.value() : 1);
    for (; !walk.needed && walk.seen < steps; walk.seen += 32) {
      const int step = walk.seen + threadIdx.x % 32;
#pragma unroll 1
      for (int i = 0; i < S::kGroups; ++i) {
        Coverage coverage = Coverage::kHidden;
        if (step < steps && first_tile_ + i < pass_.schedule.end_tile) {
          coverage = coverage_of<kOwns>(pass_.p, pass_.w, place_of(step, first_tile_ + i));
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
    const TilePair at = place_of(ahead_.step, 0);
    const Operand& from = pass_.passing[which];
    return kOwns == Owns::kKeys ? &from.at<kSize>(at.batch * pass_.p.heads + at.head, at.query_tile)
                                : &from.at<kSize>(kv_head_, at.key_tile);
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
  unsigned batch_;
  int head_, kv_head_, head_in_batch_, first_tile_, warp_;
  typename Ring::Cursor taking_, filling_;
  Walk ahead_;
  unsigned failed_[2] = {};  // what audit() gave for each passing operand
};

}  // namespace sgemm::attention
