// Runs a CUDA grid on one CPU thread: one block at a time, and a fiber for each of its threads.
#pragma once

#include <cstddef>
#include <functional>

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace emulator {

constexpr int kMostThreads = 1024;

// Ends the process with a message that names the running thread.
[[noreturn]] void fault(const char* message);

// The blocks of a cooperative grid take turns, and may have only dynamic shared memory.
void run_grid(unsigned blocks, dim3 threads, size_t shared_bytes, bool is_cooperative,
              const std::function<void()>& kernel);

int thread_number();  // within the block
inline int lane_number() { return thread_number() % warpSize; }

struct Votes {
  int yes, all;
};

// __syncthreads, which also counts the threads whose `vote` is true.
Votes meet_block(bool vote);

// bar.sync if it `waits`, and otherwise bar.arrive.
void arrive_at_named_barrier(int id, int threads, bool waits);

// For a thread that waits for something in memory, and for one that has changed such a thing.
void sleep_until_woken();
void wake_sleepers();

// The same between the blocks of a cooperative grid.
void wait_for_other_blocks();
void wake_other_blocks();

// Waits for the lanes in `mask` that have not exited. Then one of them calls `resolve` with every
// lane's `record`, or null for a lane that takes no part.
using Resolver = void(void* const* records);
void meet_warp(unsigned mask, void* record, Resolver* resolve);

}  // namespace emulator
