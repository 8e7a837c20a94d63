// One block surveys and splits one row of a correlation's weights.
#pragma once

#include "conv/patch.cuh"
#include "conv/products.cuh"
#include "conv/survey.cuh"

namespace sgemm::conv {

// It lies in shared memory.
class WeightRow {
 public:
  __device__ __forceinline__ void split(const Correlation& product, unsigned group, unsigned row) {
    if (threadIdx.x == 0) note_ = {}, tally_ = {};
    wait_for_previous_kernel();
    Survey seen;
    for (unsigned first = 0; first < product.steps; first += kWindow) {
      gather(product, group, row, first);
      survey(steps_from(product, first), seen);
    }
    atomicMax(&note_.largest, __float_as_uint(seen.largest));
    seen.add_to(product.tiles.tallies[0], tally_);

    for (unsigned first = 0; first < product.steps; first += kWindow) {
      if (product.steps > kWindow) gather(product, group, row, first);
      write(product, group, row, first);
    }
    __syncthreads();
    if (threadIdx.x == 0) product.of_rows.at(group, row) = note_;
  }

 private:
  static constexpr unsigned kWindow = 256;  // steps; a longer row is read twice

  static __device__ __forceinline__ unsigned steps_from(const Correlation& product,
                                                        unsigned first) {
    return min(product.steps - first, unsigned{kWindow});
  }

  __device__ __forceinline__ void gather(const Correlation& product, unsigned group, unsigned row,
                                         unsigned first) {
    __syncthreads();
#pragma unroll 2
    for (unsigned i = threadIdx.x; i < steps_from(product, first) * kStepK; i += kThreads) {
      const float* entry = product.weight_at(group, row, first * kStepK + i);
      copy_async<1>(&values_[i / kStepK][i % kStepK], entry, entry != nullptr);
    }
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  __device__ __forceinline__ void survey(unsigned steps, Survey& seen) const {
    const int lane = threadIdx.x % 32;
    for (unsigned chunk = threadIdx.x / 32; chunk < steps / 2; chunk += kThreads / 32) {
      unsigned busy = 0;  // of the chunk's four instructions
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const float x = values_[2 * chunk + step][lane];
        const unsigned nonzero = __ballot_sync(~0u, x != 0);
        busy += (nonzero << 16 != 0) + (nonzero >> 16 != 0);
        seen.add(x);
      }
      if (lane < 16) seen.entries += busy;
      seen.spared += busy * (4 - busy);
    }
  }

  __device__ __forceinline__ void write(const Correlation& product, unsigned group, unsigned row,
                                        unsigned first) {
    const RowScaling scaled(note_.largest);
    const unsigned piece = threadIdx.x % 4;
    for (unsigned step = threadIdx.x / 4; step < steps_from(product, first); step += kThreads / 4) {
      const auto octet = *reinterpret_cast<const fp16x3::Octet*>(&values_[step][8 * piece]);
      product.weights.from(group, first + step, 0).write(octet, scaled, row, piece);
      if (const unsigned tiny = count_tiny(octet, scaled)) atomicAdd(&note_.tiny, tiny);
    }
  }

  alignas(16) float values_[kWindow][kStepK];
  Note note_;
  Tally tally_;
};

}  // namespace sgemm::conv
