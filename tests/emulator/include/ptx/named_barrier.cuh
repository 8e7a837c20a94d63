#pragma once

#include <cuda_runtime.h>

namespace sgemm {

inline void barrier_arrive(int id, int threads) {
  emulator::arrive_at_named_barrier(id, threads, false);
}

inline void barrier_sync(int id, int threads) {
  emulator::arrive_at_named_barrier(id, threads, true);
}

}  // namespace sgemm
