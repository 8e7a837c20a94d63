// A bulk store reads its source at once.
#pragma once

#include "ptx/barrier.cuh"

namespace sgemm {

inline bool is_elected() { return threadIdx.x % 32 == 0; }
inline void bulk_store(void* to, const void* from, unsigned bytes) { move_bulk(to, from, bytes); }
inline void wait_for_bulk_stores() {}

}  // namespace sgemm
