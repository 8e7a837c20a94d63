// tf32x3: a float32 product from three TF32 products, in one pass and with no workspace.
//
// TF32 has float32's exponent, so no row needs a scale and the operands can be split on their way
// to the tensor cores. That wins wherever fp16x3's split pass would cost more than it saves.
// Four warps load both operands and split B; the others split A in registers and multiply.
#include <type_traits>

#include "gemm/tf32x3/census.cuh"
#include "gemm/tf32x3/epilogue.cuh"
#include "gemm/tf32x3/producer.cuh"
#include "gemm/tf32x3/products.cuh"
#include "kit/copy/copy_ring.cuh"
#include "kit/copy/streaming.h"
#include "ptx/grid_dependency.cuh"
#include "ptx/named_barrier.cuh"
#include "ptx/pinned.cuh"
#include "ptx/registers.cuh"
#include "runtime/launch.cuh"

namespace sgemm {
namespace tf32x3 {
namespace {

// Producers and consumers hand each step over with two barriers, and each tile with a third:
//   ready      the step's A has landed and its B is split. Each warpgroup has its own, so that one
//              can use the tensor cores while the other adds up or stores;
//   taken      every consumer has begun the step, and so is done with the one before it;
//   concluded  the census of the tile's columns is done, which happens beside its last products.
constexpr int kTaken = 1, kReady = 2, kReadyThreads = kProducers + 128;

// Calls use(the id of `concluded`). Tiles alternate between two, as the producers may be one ahead.
template <class Use>
__device__ __forceinline__ void with_concluded(int group, bool odd, Use use) {
  const int first = group == 0 ? 4 : Warpgroup::kEndOfBarriers;
  odd ? use(first + 1) : use(first);
}

template <class S, class Scheduler>
__device__ __forceinline__ DenseRow dense_row_of(const Arguments<S, Scheduler>& args,
                                                 unsigned tile) {
  if constexpr (std::is_same_v<Scheduler, GroupScheduler>) {
    return DenseRow(args.scheduler.problem(args.problem, tile).k, kSummation, args.dense_row.adder);
  }
  return args.dense_row;
}

template <class S, class Scheduler, class Copiers>
__device__ __forceinline__ void run_producers(Storage<S>& shared,
                                              const Arguments<S, Scheduler>& args, Round<S>& round,
                                              Copiers copiers) {
  Producer<S> producer(round, args.scheduler.tiles());
  unsigned counted_tile = round.tile();
  ColumnCensus<S::kN> census;
  ColumnPieces<S::kN> pieces(args.b.along_k);
  // A stage of A is read a step later than one of B, so two stages are in use.
  CopyRing<S::kStages, S::kStages - 2> ring;
  for (int buffer = 0, odd = 0;;) {
    producer.load_next(copiers, shared.failures, ring.free_stage());
    ring.commit();
    if (ring.is_filling()) continue;

    const int oldest = ring.wait_for_oldest();
    barrier_sync(kTaken, S::kThreads);
    if (producer.is_drained()) return copiers.end();
    copiers.wait(oldest);
    pieces.read(shared.operands.b[oldest], args.b.along_k);
    pieces.split_into(shared.operands.split_b[buffer]);
    buffer ^= 1;
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
    Warpgroup::sync_first();  // only for racecheck; see docs/testing.md
#endif
    for (int group = 0; group < S::kM / 64; ++group) barrier_arrive(kReady + group, kReadyThreads);

    census.add_step(pieces);
    if (!producer.pop()) continue;
    census.finish([&] { return args.scheduler.problem(args.problem, counted_tile); },
                  dense_row_of(args, counted_tile), shared.partial_census, shared.of_columns[odd]);
    counted_tile += gridDim.x;
    for (int group = 0; group < S::kM / 64; ++group) {
      with_concluded(group, odd, [](int id) { barrier_arrive(id, kReadyThreads); });
    }
    odd ^= 1;
  }
}

template <class S, class Scheduler>
__device__ __forceinline__ void run_producers(Storage<S>& shared,
                                              const Arguments<S, Scheduler>& args,
                                              Round<S>& round) {
  if constexpr (kHasBoxCopies && kTakesBoxes<S, Scheduler>) {
    if (args.boxes.are_used) {
      return run_producers(shared, args, round, BoxCopier<S>(args.boxes, args.scheduler, shared));
    }
  }
  run_producers(shared, args, round, LineCopiers<S, Scheduler>(args, shared));
}

// Returns whether any of this warp's results failed.
template <class Functor, class S, class Scheduler>
__device__ __forceinline__ bool run_consumers(Storage<S>& shared,
                                              const Arguments<S, Scheduler>& args,
                                              Round<S>& round) {
  // An id that is no constant reserves all 16 barriers, which is harmless with one block to an SM.
  static_assert(S::kM == 64 || S::kResident == 1);
  const int group = S::kM > 64 && __any_sync(~0u, threadIdx.x >= kReadyThreads);
  int stage = 0, buffer = 0, odd = 0;
  bool any_failed = false;
  barrier_arrive(kTaken, S::kThreads);
  for (; round.goes_on(shared.failures, args.scheduler.tiles()); round.advance()) {
    const Problem p = args.scheduler.problem(args.problem, round.tile());
    Results<S::kN / 8> total{};
    RowCensus census;
    const auto multiply_steps = [&](auto along_k) {
      for (int64_t k_left = p.k; k_left > 0; k_left -= kStepK) {
        const auto& b = shared.operands.split_b[uniform(buffer)];
        barrier_sync(kReady + group, kReadyThreads);
        barrier_arrive(kTaken, S::kThreads);
        Fragments a;
        read_fragments<decltype(along_k)::value>(shared.operands.a[stage], a);
        census.add_step(a);
        add_product(a, b, total.at);
        stage = stage + 1 == S::kStages ? 0 : stage + 1;
        buffer ^= 1;
      }
    };
    args.a.along_k ? multiply_steps(std::true_type{}) : multiply_steps(std::false_type{});
    Shrinkage of_rows[2];
    census.finish(p, dense_row_of(args, round.tile()), of_rows);
    with_concluded(group, odd, [](int id) { barrier_sync(id, kReadyThreads); });
    restore(total, of_rows, shared.of_columns[odd]);
    keep_exact(p, total, of_rows, shared.of_columns[odd]);
    odd ^= 1;
    const Failed failed = log_failures(total, shared.failures, round.slot());
    any_failed |= failed != Failed::kNone;
    if (failed == Failed::kAll) continue;
    store_tile<Functor, S>(p, total, shared.operands.b[(stage > 0 ? stage : S::kStages) - 1]);
  }
  return any_failed;
}

template <class S, class Functor, class Scheduler>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    multiply(const __grid_constant__ Arguments<S, Scheduler> args) {
  Storage<S>& shared = pinned_shared(dynamic_shared<Storage<S>>());
  // The square tiles have the most results for a thread, and take registers from the producers.
  constexpr bool kTradesRegisters = S::kM == S::kN;
  constexpr int kEvenShare = 65536 / (S::kThreads * S::kResident) / 8 * 8;
  let_next_kernel_start();
  const bool is_producer = uniform(threadIdx.x) < kProducers;
  Round<S> round(blockIdx.x);
  bool any_failed;
  // Never taken. The loop rarely repeats, and with this second way in, the compiler hoists nothing
  // out of it into registers that both roles need.
  if (gridDim.y > 1) goto repaired;
  for (;; round = Round<S>(round.tile())) {
    any_failed = false;
    // The compiler lays these out in reverse, so the code that has to run first comes first.
    if (!is_producer) {
      if constexpr (kTradesRegisters) grow_registers_to<S::kM == 128 ? 208 : 168>();
      any_failed = run_consumers<Functor>(shared, args, round);
      if constexpr (kTradesRegisters) shrink_registers_to<kEvenShare>();
    } else {
      if constexpr (kTradesRegisters) shrink_registers_to<88>();
      run_producers(shared, args, round);
      if constexpr (kTradesRegisters) grow_registers_to<kEvenShare>();
    }
    if (!__syncthreads_or(any_failed)) return;
    __syncthreads();  // only for racecheck; see docs/testing.md
    // After both branches, so that its code comes last. Profiles suggest that the GPU fetches about
    // 40 KB of a kernel ahead, and each jump beyond that costs a short product a microsecond.
    round.template repair<Functor>(shared, args.problem, args.scheduler);
  repaired:
    if (round.tile() >= args.scheduler.tiles()) return;
    __syncthreads();
  }
}

}  // namespace
}  // namespace tf32x3

void launch_tf32x3(const Problem& p, const Context& context) {
  using namespace tf32x3;
  for_each_shape([&](auto shape) {
    using S = decltype(shape);
    if (!(context.tile == Tile{S::kM, S::kN, kStepK})) return;
    const PlainScheduler scheduler(p, context);
    const int blocks = at_most(scheduler.tiles(), context.device.sm_count * S::kResident);
    // Streaming pays where a long-K matrix passes by a few rows, and loses a little elsewhere.
    const bool streams = streams_a(p, context) && p.m > S::kM && p.k >= 8 * kStepK;
    with_functor(p, [&](auto functor) {
      launch(multiply<S, decltype(functor), PlainScheduler>,
             {blocks, dim3(S::kThreads), sizeof(Storage<S>)}, context,
             {p,
              {p.a, p.m, p.k, streams},
              {p.b.transposed(), p.n, p.k, false},
              scheduler,
              DenseRow(context.slices.length, kSummation, adder_of(context.device)),
              {p, streams, context.device}});
    });
  });
}

void launch_tf32x3_groups(const GroupPanel& panel, const Context& context) {
  using namespace tf32x3;
  const Problem p = panel.as_computed();
  bool cuts_a = panel.cuts_runs_of_a(), cuts_b = panel.cuts_runs_of_b();
  if (panel.transposed) std::swap(cuts_a, cuts_b);
  for_each_shape([&](auto shape) {
    using S = decltype(shape);
    if constexpr (S::kTakesGroups) {
      if (!(context.tile == Tile{S::kM, S::kN, kStepK})) return;
      const GroupScheduler scheduler(panel, context);
      const int blocks =
          at_most(scheduler.most_tiles(panel), context.device.sm_count * S::kResident);
      launch(multiply<S, Identity, GroupScheduler>, {blocks, dim3(S::kThreads), sizeof(Storage<S>)},
             context,
             {p,
              {p.a, p.m, p.k, false, cuts_a},
              {p.b.transposed(), p.n, p.k, false, cuts_b},
              scheduler,
              DenseRow(p.k, kSummation, adder_of(context.device))});
    }
  });
}

}  // namespace sgemm
