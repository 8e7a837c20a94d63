// Dropout's mask is a function of the seed, the head, the query and the key, so no pass stores it.
#pragma once

#include <cuda_runtime.h>

#include "attention/scores.cuh"

namespace sgemm::attention {

// Salmon and others' Philox4x32-7.
__device__ __forceinline__ uint4 philox(uint4 x, uint64_t seed) {
  unsigned key_low = seed, key_high = seed >> 32;
#pragma unroll
  for (int round = 0; round < 7; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * x.x, second = uint64_t{0xCD9E8D57} * x.z;
    x = {unsigned(second >> 32) ^ x.y ^ key_low, unsigned(second),
         unsigned(first >> 32) ^ x.w ^ key_high, unsigned(first)};
    key_low += 0x9E3779B9, key_high += 0xBB67AE85;
  }
  return x;
}

__device__ __forceinline__ float scale_of_kept(const Problem& p) {
  return 1 / (1 - p.dropout.probability);
}

// Which of a thread's scores are kept. One draw serves two queries and two keys, each 8 apart,
// because a thread holds such a four whichever tokens it owns.
class Kept {
 public:
  template <Owns kOwns>
  static __device__ __forceinline__ Kept draw(const Problem& p, Place at) {
    constexpr bool kByQueries = kOwns == Owns::kQueries;
    const uint64_t seed = __ldg(p.dropout.seed);
    const uint64_t stream =
        p.dropout.first_stream + at.batch * p.dropout.streams_per_batch + at.head;
    const unsigned least = p.dropout.probability * 0x1p32f, row = Scores::first_row();
    Kept kept;
#pragma unroll 2
    for (int i = 0; i < kTile / 8; ++i) {
      const unsigned col = Scores::first_col() + i / 2 * 16 + i % 2;
      const uint4 x = philox({at.query_tile * kTile + (kByQueries ? row : col),
                              at.key_tile * kTile + (kByQueries ? col : row), unsigned(stream),
                              unsigned(stream >> 32)},
                             seed);
      const unsigned next_col = kByQueries ? x.y : x.z, next_row = kByQueries ? x.z : x.y;
      kept.bits_ |= unsigned((x.x >= least) | (next_col >= least) << 1 | (next_row >= least) << 2 |
                             (x.w >= least) << 3)
                    << 4 * i;
    }
    return kept;
  }

  __device__ __forceinline__ bool operator()(int row, int col) const {
    return bits_ >> (col / 16 * 8 + col % 2 * 4 + 2 * row + col / 8 % 2) & 1;
  }

  __device__ __forceinline__ void drop_others(Scores& scores) const {
    scores.for_each([&](float& x, int row, int col) { x = (*this)(row, col) ? x : 0; });
  }

 private:
  unsigned bits_ = 0;
};

}  // namespace sgemm::attention
