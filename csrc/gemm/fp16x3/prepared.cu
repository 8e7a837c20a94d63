// A B that is split once and kept, and the check that it is still the B in memory.
//
// The host cannot tell: fused optimisers and writes through `.data` leave no trace there. So each
// product first hashes B, which is half the traffic of splitting it. If anything changed, every
// column's floor becomes NaN: nothing certifies, and all results come from the B in memory.
#include <cmath>

#include "gemm/fp16x3/fp16x3.h"
#include "kit/warp_sum.cuh"
#include "runtime/launch.cuh"

namespace sgemm {
namespace fp16x3 {
namespace {

constexpr int kThreads = 256, kLoads = 8, kWarps = kThreads / 32;
constexpr int kWarpFloats = 32 * kLoads * 4;  // that one hash covers

struct alignas(16) FourFloats {
  uint64_t pairs[2];
};

struct Prepared {
  SplitOperand b;
  int** changed;  // where to tell the host
  uint64_t* hashes;
  size_t bytes;
};

Prepared lay_out_prepared(int64_t k, int64_t n, const void* memory) {
  Arena arena{memory};
  return {lay_out_operand(1, n, count_steps(k), arena), arena.take<int*>(1),
          arena.take<uint64_t>(ceil_div(n * k, kWarpFloats)), arena.bytes};
}

// One to one, so a single changed pair always changes the sum.
__device__ __forceinline__ uint64_t scramble(uint64_t x) {
  constexpr uint64_t kOdd = 0xD6E8FEB86659FD93;
  x = (x ^ x >> 32) * kOdd;
  x = (x ^ x >> 32) * kOdd;
  return x ^ x >> 32;
}

// Records the hashes if `changed` is given, and otherwise compares them.
__global__ void __launch_bounds__(kThreads)
    hash_b(const FourFloats* b, int64_t count, Prepared prepared, int* changed) {
  constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
  const int lane = threadIdx.x % 32;
  const int64_t warp = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32, first = warp * 32 * kLoads;
  if (first >= count) return;
  FourFloats loaded[kLoads] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    if (first + 32 * i + lane < count) loaded[i] = b[first + 32 * i + lane];
  }
  uint64_t hash = 0;
#pragma unroll
  for (int i = 0; i < 2 * kLoads; ++i) {
    hash += scramble(loaded[i / 2].pairs[i % 2] + (32 * i + lane) * kGolden);
  }
  hash = sum_over_warp(hash);

  if (changed) {
    if (lane == 0) prepared.hashes[warp] = hash;
    if (lane == 0 && warp == 0) *prepared.changed = changed;
  } else if (hash != prepared.hashes[warp]) {
    // The first warp to get here does the marking; the multiply waits for all of this kernel.
    const int64_t columns = int64_t{prepared.b.tiles} * kTile;
    const float last_floor = prepared.b.scales[columns - 1].floor;
    if (__any_sync(~0u, last_floor != last_floor)) return;
    for (int64_t col = lane; col < columns - 1; col += 32) prepared.b.scales[col].floor = NAN;
    __threadfence();
    __syncwarp();
    if (lane == 0) {
      prepared.b.scales[columns - 1].floor = NAN;
      **prepared.changed = 1;
    }
  }
}

void launch_hash(const Problem& p, const void* memory, int* changed, const Context& context) {
  launch(hash_b, {ceil_div(p.n * p.k, kWarps * kWarpFloats), dim3(kThreads)}, context,
         reinterpret_cast<const FourFloats*>(p.b.data), p.n * p.k / 4,
         lay_out_prepared(p.k, p.n, memory), changed);
}

}  // namespace

}  // namespace fp16x3

void launch_fp16x3_check_prepared(const Problem& p, const Context& context) {
  fp16x3::launch_hash(p, context.prepared_b, nullptr, context);
}

size_t fp16x3_prepared_bytes(Input b, int64_t k, int64_t n) {
  const bool dense =
      (b.col_stride == 1 && b.row_stride == n) || (b.row_stride == 1 && b.col_stride == k);
  const bool in_fours = reinterpret_cast<uintptr_t>(b.data) % 16 == 0 && n * k % 4 == 0;
  const bool indexable = n > 0 && k > 0 && n <= 1 << 30 && k <= 1 << 30;
  return dense && in_fours && indexable ? fp16x3::lay_out_prepared(k, n, nullptr).bytes : 0;
}

void launch_fp16x3_prepare(Input b, int64_t k, int64_t n, void* memory, int* changed,
                           Context context) {
  const Problem only_b{1, 0, n, k, 1, 0, {}, b};
  context.slices = {1, k};
  const auto workspace = fp16x3::lay_out_workspace(only_b, context.slices, {}, {{memory}});
  fp16x3::launch_split(only_b, workspace, context);
  fp16x3::launch_hash(only_b, memory, changed, context);
}

}  // namespace sgemm
