// A thread runs until it must wait, and a warp until all its lanes must, so threads drift as far
// apart as the barriers let them. Blocks take turns to start from the last thread and the first.
// A missing barrier then shows as a read of poison, or of data that came too early.
//
// Compiled without sanitizers, which would take a switch of stacks for an error.
#include "scheduler.h"

#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "memory.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {
namespace {

// Room for a sanitizer's report. The odd size spreads the stacks over the cache's sets.
constexpr size_t kStackBytes = 256 * 1024 + 576;

constexpr int kMostWarps = kMostThreads / warpSize;
constexpr int kNamedBarriers = 16;

using Registers = void* [5];  // of __builtin_setjmp, which unlike swapcontext makes no system call

struct Fiber {
  Registers registers;
  bool started = false;
  uint3 index;
  unsigned mask;  // of the warp meeting that it waits at
  void* record;
  Resolver* resolve;
};

// Sets of lanes. A live lane that is in neither of the others can run.
struct Warp {
  unsigned live, at_barrier, at_named_barrier, at_meeting, asleep, polling;
  unsigned runnable() const {
    return live & ~(at_barrier | at_named_barrier | at_meeting | asleep | polling);
  }
};

struct NamedBarrier {
  int expected, count;
  unsigned arrived[kMostWarps], waiting[kMostWarps];  // lanes
};

// A block that has started. Only a cooperative grid has several.
struct Resident {
  Fiber fibers[kMostThreads];
  Warp warps[kMostWarps];
  Votes counting, counted;
  std::vector<char> shared;  // its dynamic shared memory, while another one runs
};

std::deque<Resident> residents;
Resident* resident;
Fiber* fibers;
Warp* warps;
NamedBarrier named_barriers[kNamedBarriers];
Registers scheduler;
const std::function<void()>* body;
int running = -1;
bool has_new_mail;

// noipa: callers must not assume that these leave any scratch register alone.
[[gnu::noipa]] void jump(Registers& to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void switch_stacks(Registers& from, Registers& to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void yield() { switch_stacks(fibers[running].registers, scheduler); }

void resolve_if_complete(int warp_number, int lane) {
  Warp& warp = warps[warp_number];
  const Fiber* lanes = &fibers[warp_number * warpSize];
  const unsigned members = lanes[lane].mask & warp.live;
  if (members & ~warp.at_meeting) return;
  void* records[warpSize] = {};
  for (int other = 0; other < warpSize; ++other) {
    if (!(members >> other & 1)) continue;
    if (lanes[other].mask != lanes[lane].mask || lanes[other].resolve != lanes[lane].resolve)
      return;
    records[other] = lanes[other].record;
  }
  lanes[lane].resolve(records);
  warp.at_meeting &= ~members;
}

// Fibers outlive blocks, since making one costs system calls.
void run_threads_for_ever() {
  while (true) {
    (*body)();
    drop_copies();
    Warp& warp = warps[running / warpSize];
    warp.live &= ~(1u << lane_number());
    for (int lane = 0; lane < warpSize && warp.at_meeting; ++lane) {
      if (warp.at_meeting >> lane & 1) resolve_if_complete(running / warpSize, lane);
    }
    yield();
  }
}

[[gnu::noipa]] void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = kStackBytes;
  context.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  makecontext(&context, run_threads_for_ever, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

void resume(int thread) {
  Fiber& fiber = fibers[running = thread];
  threadIdx = fiber.index;
  if (fiber.started) return switch_stacks(scheduler, fiber.registers);
  fiber.started = true;
  start_fiber();
}

// Returns whether any thread could run.
bool run_each_warp(int warp_count, bool backward) {
  bool ran = false;
  for (int turn = 0; turn < warp_count; ++turn) {
    const int w = backward ? warp_count - 1 - turn : turn;
    while (const unsigned lanes = warps[w].runnable()) {
      resume(w * warpSize + (backward ? 31 - __builtin_clz(lanes) : __builtin_ctz(lanes)));
      ran = true;
    }
  }
  return ran;
}

int warp_count() { return (blockDim.x * blockDim.y * blockDim.z + warpSize - 1) / warpSize; }

void enter(unsigned slot) {
  if (slot == residents.size()) residents.emplace_back();
  resident = &residents[slot], fibers = resident->fibers, warps = resident->warps;
}

void start_block(size_t shared_bytes) {
  const dim3 size = blockDim;
  const unsigned threads = size.x * size.y * size.z;
  for (unsigned i = 0; i < threads; ++i) {
    fibers[i].index = {i % size.x, i / size.x % size.y, i / size.x / size.y};
  }
  for (int w = 0; w < warp_count(); ++w) {
    const int lanes = threads - w * warpSize;
    warps[w] = {lanes >= warpSize ? ~0u : (1u << lanes) - 1};
  }
  for (NamedBarrier& barrier : named_barriers) barrier = {};
  reset_shared_memory(shared_bytes);
}

// Returns whether the block has ended. If not, it waits for another.
bool run_block() {
  const int count = warp_count();
  for (int w = 0; w < count; ++w) warps[w].polling = 0;
  do {
    while (run_each_warp(count, blockIdx.x % 2 == 0)) continue;
    running = -1;
    if (std::any_of(warps, warps + count, [](const Warp& w) { return w.polling; })) return false;
    for (int w = 0; w < count; ++w) {
      if (warps[w].asleep) fault("deadlock: the phase of an mbarrier never ends");
      if (warps[w].at_meeting) fault("deadlock: some lanes never reach a warp operation");
      if (warps[w].at_named_barrier) fault("deadlock: too few threads reach a named barrier");
      warps[w].at_barrier = 0;
    }
    resident->counted = std::exchange(resident->counting, {});
  } while (resident->counted.all > 0);
  return true;
}

// Each block runs as far ahead of the others as it can.
void run_together(size_t shared_bytes) {
  char* const shared = static_cast<char*>(dynamic_shared_memory());
  for (bool is_first = true, have_ended = false; !have_ended; is_first = false) {
    have_ended = true, has_new_mail = false;
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
      enter(blockIdx.x);
      if (is_first) start_block(shared_bytes);
      if (!is_first) std::memcpy(shared, resident->shared.data(), shared_bytes);
      have_ended &= run_block();
      resident->shared.assign(shared, shared + shared_bytes);
    }
    if (!have_ended && !has_new_mail) fault("deadlock: blocks wait for each other");
  }
}

void name_the_thread() {
  if (running < 0) return;
  std::fprintf(stderr, "in block %u, thread (%u, %u, %u)\n", blockIdx.x, threadIdx.x, threadIdx.y,
               threadIdx.z);
}

}  // namespace

void fault(const char* message) {
  std::fprintf(stderr, "%s\n", message);
  name_the_thread();
  __sanitizer_print_stack_trace();
  _exit(1);
}

void run_grid(unsigned blocks, dim3 threads, size_t shared_bytes, bool is_cooperative,
              const std::function<void()>& kernel) {
  __sanitizer_set_death_callback(name_the_thread);
  const unsigned count = threads.x * threads.y * threads.z;
  if (count < 1 || count > kMostThreads) fault("a block must have 1 to 1,024 threads");
  body = &kernel;
  gridDim = blocks;
  blockDim = threads;
  if (is_cooperative) return run_together(shared_bytes);
  enter(0);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    start_block(shared_bytes);
    if (!run_block()) fault("a block waits for another, and the grid is not cooperative");
  }
}

int thread_number() { return running; }

Votes meet_block(bool vote) {
  resident->counting.yes += vote;
  resident->counting.all += 1;
  warps[running / warpSize].at_barrier |= 1u << lane_number();
  yield();
  return resident->counted;
}

void arrive_at_named_barrier(int id, int threads, bool waits) {
  if (id < 0 || id >= kNamedBarriers || threads % warpSize) fault("no such named barrier");
  meet_warp(~0u, nullptr, [](void* const*) {});  // a warp arrives as one
  NamedBarrier& barrier = named_barriers[id];
  const int warp = running / warpSize;
  const unsigned lane = 1u << lane_number();
  if (barrier.arrived[warp] & lane) fault("a warp arrives twice before a named barrier completes");
  if (barrier.count && barrier.expected != threads) fault("threads disagree on a barrier's count");
  barrier.expected = threads;
  barrier.arrived[warp] |= lane;
  if (waits) {
    barrier.waiting[warp] |= lane;
    warps[warp].at_named_barrier |= lane;
  }
  if (++barrier.count == threads) {
    for (int w = 0; w < kMostWarps; ++w) warps[w].at_named_barrier &= ~barrier.waiting[w];
    barrier = {};
  }
  if (waits) yield();
}

void sleep_until_woken() {
  warps[running / warpSize].asleep |= 1u << lane_number();
  yield();
}

void wake_sleepers() {
  for (int w = 0; w < kMostWarps; ++w) warps[w].asleep = 0;
}

void wait_for_other_blocks() {
  warps[running / warpSize].polling |= 1u << lane_number();
  yield();
}

void wake_other_blocks() { has_new_mail = true; }

void meet_warp(unsigned mask, void* record, Resolver* resolve) {
  const int lane = lane_number();
  if (!(mask >> lane & 1)) fault("a lane is not in the mask of its own warp operation");
  Fiber& fiber = fibers[running];
  fiber.mask = mask;
  fiber.record = record;
  fiber.resolve = resolve;
  warps[running / warpSize].at_meeting |= 1u << lane;
  resolve_if_complete(running / warpSize, lane);
  yield();
}

}  // namespace emulator
