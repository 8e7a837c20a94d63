// Forward for a few queries, which is bound by reading K and V, and so runs in plain float32 with
// no split pass. The queries of all heads that share a head of K are the rows. A warp takes four
// rows through a slice of the keys, and a second kernel merges the slices in a fixed order.
#include "attention/decoding.h"

#include "attention/channels.cuh"
#include "attention/mask.cuh"
#include "kit/warp_sum.cuh"
#include "ptx/exponential.cuh"
#include "ptx/grid_dependency.cuh"
#include "runtime/launch.cuh"

namespace sgemm::attention {
namespace {

constexpr int kRows = Slicing::kRows, kKeysAtOnce = 4;  // for each lane
constexpr int kWarps = Slicing::kWarps;

__device__ __forceinline__ float weight_of(float logit, float peak) {
  return flushed_exp(logit - (peak == -INFINITY ? 0 : peak));
}

// kSize / 8 lanes share a token, and each has four channels of either half.
template <int kSize>
__device__ __forceinline__ int channel_of(int i) {
  return i / 4 * (kSize / 2) + threadIdx.x % (kSize / 8) * 4 + i % 4;
}

template <int kSize>
__device__ __forceinline__ void read_channels(Input token, bool is_aligned, int size,
                                              float (&to)[8]) {
  read_four(token, is_aligned, channel_of<kSize>(0), size, to);
  read_four(token, is_aligned, channel_of<kSize>(4), size, to + 4);
}

// One row's softmax and totals over the keys that a lane has seen.
struct Row {
  float peak = -INFINITY, sum = 0, totals[8] = {};

  __device__ __forceinline__ void raise_peak(float to) {
    const float fade = weight_of(peak, to);
    peak = to, sum *= fade;
    for (float& total : totals) total *= fade;
  }

  __device__ __forceinline__ void merge_with_lane(int distance) {
    raise_peak(fmaxf(peak, __shfl_xor_sync(~0u, peak, distance)));
    sum += __shfl_xor_sync(~0u, sum, distance);
    for (float& total : totals) total += __shfl_xor_sync(~0u, total, distance);
  }
};

template <int kSize>
__global__ void __launch_bounds__(32 * kWarps, Slicing::kResident)
    attend_slice(const __grid_constant__ Problem p, const __grid_constant__ Slicing s) {
  constexpr int kLanes = kSize / 8, kSideBySide = 32 / kLanes;
  static_assert(kKeysAtOnce * kSideBySide * kSize == Slicing::kFloatsInStep);
  let_next_kernel_start();
  const int64_t warp = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (warp >= s.warps) return;
  const int first_row = warp % s.row_sets * kRows, slice = warp / s.row_sets % s.slices;
  const int kv_head = warp / s.row_sets / s.slices, batch = kv_head / p.kv_heads;
  const Input k = p.k.of(batch, kv_head % p.kv_heads), v = p.v.of(batch, kv_head % p.kv_heads);
  const bool is_aligned = k.has_rows_of_fours(p.head_size) && v.has_rows_of_fours(p.value_size);
  const int end = min(s.keys - slice * s.slice_keys, s.slice_keys) + slice * s.slice_keys;

  float q[kRows][8];
  int64_t mask_rows[kRows];
  int ends[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int row = min(first_row + i, s.rows - 1), query = row % p.queries;
    const int head = kv_head % p.kv_heads * s.group + row / p.queries;
    read_channels<kSize>(p.q.of(batch, head).from(0, query, 0), false, p.head_size, q[i]);
    const auto offset = [&](auto mask) {
      return batch * mask.batch_stride + head * mask.head_stride + query * mask.row_stride;
    };
    mask_rows[i] = p.bias.data ? offset(p.bias) : offset(p.allowed);
    ends[i] = p.is_causal ? min(end, query + 1) : end;
  }

  Row rows[kRows];
  for (int first = slice * s.slice_keys; first < end; first += kKeysAtOnce * kSideBySide) {
    const auto key_of = [&](int j) {
      return first + j * kSideBySide + int(threadIdx.x % 32 / kLanes);
    };
    float logits[kRows][kKeysAtOnce];
    const auto start_logits = [&](auto addend) {
      bool hides_all = true;
#pragma unroll
      for (int n = 0; n < kRows * kKeysAtOnce; ++n) {
        const int i = n % kRows, j = n / kRows;
        logits[i][j] = key_of(j) < ends[i] ? addend(mask_rows[i], key_of(j)) : -INFINITY;
        hides_all &= logits[i][j] == -INFINITY;
      }
      return !__all_sync(~0u, hides_all);
    };
    const auto reading = [](const auto& mask) {
      return
          [&](int64_t row, int key) { return addend_of(mask.data[row + key * mask.col_stride]); };
    };
    if (!(p.bias.data      ? start_logits(reading(p.bias))
          : p.allowed.data ? start_logits(reading(p.allowed))
                           : start_logits([](int64_t, int) { return 0.f; }))) {
      continue;
    }

    float keys[kKeysAtOnce][8], values[kKeysAtOnce][8];
    const auto read_tokens = [&](bool aligned) {
#pragma unroll
      for (int j = 0; j < kKeysAtOnce; ++j) {
        const bool exists = key_of(j) < end;
        read_channels<kSize>(k.from(0, key_of(j), 0), aligned, exists * p.head_size, keys[j]);
        read_channels<kSize>(v.from(0, key_of(j), 0), aligned, exists * p.value_size, values[j]);
      }
    };
    is_aligned ? read_tokens(true) : read_tokens(false);

#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float peak = rows[i].peak;
#pragma unroll
      for (int j = 0; j < kKeysAtOnce; ++j) {
        float dot = 0;
#pragma unroll
        for (int c = 0; c < 8; ++c) dot = fmaf(q[i][c], keys[j][c], dot);
        dot = sum_over_warp<kLanes>(dot);
        if (logits[i][j] != -INFINITY) logits[i][j] = fmaf(dot, p.scale, logits[i][j]);
        peak = fmaxf(peak, logits[i][j]);
      }
      rows[i].raise_peak(peak);
#pragma unroll
      for (int j = 0; j < kKeysAtOnce; ++j) {
        const float weight = weight_of(logits[i][j], peak);
        rows[i].sum += weight;
#pragma unroll
        for (int c = 0; c < 8; ++c) rows[i].totals[c] += weight * values[j][c];
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int distance = kLanes; distance < 32; distance *= 2) rows[i].merge_with_lane(distance);
    if (first_row + i >= s.rows || threadIdx.x % 32 >= kLanes) continue;
    const int64_t index = (int64_t{kv_head} * s.rows + first_row + i) * s.slices + slice;
    if (threadIdx.x % 32 == 0) s.softmaxes[index] = {rows[i].peak, rows[i].sum};
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      const int channel = channel_of<kSize>(c);
      if (channel < p.value_size) s.totals[index * p.value_size + channel] = rows[i].totals[c];
    }
  }
}

// A block for each query, and a thread for each channel.
__global__ void merge_slices(const __grid_constant__ Problem p, const __grid_constant__ Slicing s) {
  wait_for_previous_kernel();
  const SliceSoftmax* softmaxes = s.softmaxes + int64_t{blockIdx.x} * s.slices;
  float peak = -INFINITY;
  for (int i = threadIdx.x % 32; i < s.slices; i += 32) peak = fmaxf(peak, softmaxes[i].peak);
  for (int distance = 1; distance < 32; distance *= 2) {
    peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, distance));
  }
  if (threadIdx.x >= p.value_size) return;
  const float* totals = s.totals + int64_t{blockIdx.x} * s.slices * p.value_size + threadIdx.x;
  double sum = 0, total = 0;  // there may be thousands of slices
#pragma unroll 8
  for (int i = 0; i < s.slices; ++i) {
    const double weight = weight_of(softmaxes[i].peak, peak);
    sum += weight * softmaxes[i].sum, total += weight * totals[int64_t{i} * p.value_size];
  }
  const int head = blockIdx.x / p.queries;
  p.out.of(head / p.heads, head % p.heads)(blockIdx.x % p.queries, threadIdx.x) =
      sum == 0 ? 0 : total / sum;
}

}  // namespace

void launch_decoding(const Problem& p, const Context& context) {
  const Slicing slicing = slice_keys(p, context.device, {context.workspace});
  with_padded_size(p, [&](auto size) {
    launch(attend_slice<size>, {ceil_div(slicing.warps, kWarps), dim3(32 * kWarps)}, context, p,
           slicing);
  });
  const Grid grid{int64_t{p.batch} * p.heads * p.queries, dim3(round_up(p.value_size, 32))};
  launch(merge_slices, starting_early(grid), context, p, slicing);
}

}  // namespace sgemm::attention
