// One block surveys and splits one row of a correlation's weights.
#pragma once

#include "conv/brick.cuh"
#include "conv/products.cuh"
#include "kit/warp_sum.cuh"

namespace sgemm::conv {

// It lies in shared memory.
class WeightRow {
 public:
  __device__ __forceinline__ void split(const Correlation& product, unsigned group, unsigned row) {
    if (threadIdx.x == 0) tally_ = {}, largest_ = busy_ = spared_ = 0;
    wait_for_previous_kernel();
    for (unsigned first = 0; first < product.steps; first += kWindow) {
      gather(product, group, row, first);
      survey(steps_from(product, first), product.adder);
    }
    __syncthreads();
    for (unsigned first = 0; first < product.steps; first += kWindow) {
      if (product.steps > kWindow) gather(product, group, row, first);
      write(product, group, row, first);
    }
    __syncthreads();
    if (threadIdx.x > 0) return;
    const Adder& adder = product.adder;
    const float per_busy = __fdividef(1, max(busy_, 1u));
    const float loss =
        tally_.loss(adder, __fdividef(tally_.nonzero() * per_busy, adder.step_k()), tally_.sign()) *
        (1 - product.loss_of_idle_pair * spared_ * per_busy) * product.front_loading;
    product.of_rows.at(group, row) =
        tally_.scale(largest_, share_for_rounded(loss) * kUnitRoundoff);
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

  __device__ __forceinline__ void survey(unsigned steps, const Adder& adder) {
    const int lane = threadIdx.x % 32;
    Tally seen{};
    float largest = 0;
    unsigned all_busy = 0, spared = 0;
    for (unsigned chunk = threadIdx.x / 32; chunk < steps / 2; chunk += kThreads / 32) {
      unsigned busy = 0;  // of the adder's steps in the chunk
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const float x = values_[2 * chunk + step][lane];
        const unsigned nonzero = __ballot_sync(~0u, x != 0);
        const bool leads = (lane & (adder.step_k() - 1)) == 0;
        busy += __popc(__ballot_sync(~0u, leads && nonzero >> lane << (32 - adder.step_k())));
        seen.add(x), largest = fmaxf(largest, finite_size(x));
      }
      all_busy += busy, spared += busy * (adder.chunk_steps - busy);
    }
    seen.counts = sum_over_warp(seen.counts), seen.bits = __reduce_or_sync(~0u, seen.bits);
    atomicMax(&largest_, __float_as_uint(largest));
    if (lane == 0) seen.add_to(tally_), atomicAdd(&busy_, all_busy), atomicAdd(&spared_, spared);
  }

  __device__ __forceinline__ void write(const Correlation& product, unsigned group, unsigned row,
                                        unsigned first) {
    const RowScaling scaled(largest_);
    const unsigned piece = threadIdx.x % 4;
    for (unsigned step = threadIdx.x / 4; step < steps_from(product, first); step += kThreads / 4) {
      const auto octet = *reinterpret_cast<const fp16x3::Octet*>(&values_[step][8 * piece]);
      product.weights.from(group, first + step, 0).write(octet, scaled, row, piece);
      if (const unsigned tiny = count_tiny(octet, scaled)) atomicAdd(&tally_.tiny, tiny);
    }
  }

  alignas(16) float values_[kWindow][kStepK];
  Tally tally_;
  unsigned largest_;
  // The adder's steps with a nonzero weight, and their pairs with idle ones.
  unsigned busy_, spared_;
};

}  // namespace sgemm::conv
