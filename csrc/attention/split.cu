// The first two passes. One writes each tile of Q, K, V and G as float16 halves, with a scale for
// each token. The other asks the guard, and overwrites the heads that it refuses with plain floats.
#include "attention/channels.cuh"
#include "attention/guard.cuh"
#include "ptx/grid_dependency.cuh"
#include "runtime/launch.cuh"
#include "tile/split.cuh"
#include "tile/warp_sum.cuh"

namespace sgemm::attention {
namespace {

constexpr int kThreads = 4 * kTile, kWarps = kThreads / 32;
enum Name { kQ, kK, kV, kG, kNames };

struct Source {
  Heads<const float> from;
  int heads, tokens, size;
  Operand to;
  unsigned tiles, tiles_for_kv_head;
};

struct Arguments {
  Problem p;
  Source sources[kNames];
  uint8_t* is_plain;
  Direction direction;
};

// A thread's share of a token: every fourth eight of its channels.
template <int kSize>
struct Share {
  static constexpr int kEights = kSize / 32;
  float at[kEights][8];

  static __device__ __forceinline__ int token() { return threadIdx.x / 4; }
  static __device__ __forceinline__ int eight(int i) { return 4 * i + threadIdx.x % 4; }

  // Padding is zeros or, if it `wraps`, the token a tile earlier.
  __device__ __forceinline__ Share(Heads<const float> x, const Source& source, int head, int tile,
                                   bool wraps = false) {
    int row = tile * kTile + token();
    if (wraps && tile > 0 && row >= source.tokens) row -= kTile;
    const int size = row < source.tokens ? source.size : 0;
    const Input matrix = x.of(head / source.heads, head % source.heads);
    const bool is_aligned = matrix.has_rows_of_fours(source.size);
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) {
      read_four(matrix.from(0, row, 0), is_aligned, 8 * eight(i / 2) + i % 2 * 4, size,
                at[i / 2] + i % 2 * 4);
    }
  }

  // Calls visit(the entry's size, its channel).
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 8 * kEights; ++i) visit(fabsf(at[i / 8][i % 8]), 8 * eight(i / 8) + i % 8);
  }

  // The token's product with its row of the result.
  __device__ __forceinline__ float times_result(const Arguments& args, int head, int tile) const {
    const Heads<float>& out = args.p.out;
    const Share other({out.data, out.batch_stride, out.head_stride, out.row_stride, out.col_stride},
                      args.sources[kG], head, tile);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8 * kEights; ++i) sum = fmaf(at[i / 8][i % 8], other.at[i / 8][i % 8], sum);
    return sum_over_warp<4>(sum);
  }
};

template <int kSize>
__device__ __forceinline__ void write_halves(const Share<kSize>& x, float unit,
                                             Entries<kSize>& to) {
  const float scale = scale_for_halves(unit);
#pragma unroll
  for (int i = 0; i < x.kEights; ++i) {
    alignas(16) __half2 halves[2][4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      split_to_fp16(x.at[i][2 * j] * scale, x.at[i][2 * j + 1] * scale, halves[0][j], halves[1][j],
                    1);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      reinterpret_cast<uint4&>(to.halves[half][x.token() / 8][x.eight(i)][x.token() % 8]) =
          reinterpret_cast<const uint4&>(halves[half]);
    }
  }
}

// All threads call it, once the census is zero. It looks at a whole tile's worth of tokens, or one
// faint entry in a short last tile would pass for a faint channel.
template <int kSize>
__device__ __forceinline__ bool loses_bits(const Source& source, int head, int tile,
                                           ChannelCensus (&channels)[kSize]) {
  const Share<kSize> x(source.from, source, head, tile, true);
  float floor = 0;  // under which an entry is faint
  x.for_each([&](float size, int) { floor = fmaxf(floor, size); });
  floor = most_of_four_lanes(floor) * kFaint;
  x.for_each([&](float size, int channel) {
    if (channel >= source.size || !(size < floor)) return;
    atomicAdd(&channels[channel].faint, 1);
    atomicMax(&channels[channel].highest_floor, __float_as_uint(floor));
  });
  __syncthreads();
  x.for_each([&](float size, int channel) {
    if (size == 0 || channels[channel].faint == 0) return;
    if (size >= floor) atomicAdd(&channels[channel].clear, 1);
    atomicMax(&channels[channel].largest, __float_as_uint(size));
  });
  __syncthreads();
  unsigned faint = 0, clear = 0;
  x.for_each([&](float size, int channel) {
    if (channel >= source.size || channels[channel].is_zero()) return;
    faint += size < floor, clear += size >= floor;
  });
  const bool of_token = are_many(sum_over_warp<4>(faint), sum_over_warp<4>(clear));
  return __syncthreads_or(of_token || (threadIdx.x < kSize && channels[threadIdx.x].loses_bits()));
}

// The whole warp calls it.
__device__ __forceinline__ Summary merged_over_warp(Summary summary, int first_distance = 1) {
#pragma unroll
  for (int distance = first_distance; distance < 32; distance *= 2) {
    const auto fetch = [&](unsigned x) { return __shfl_xor_sync(~0u, x, distance); };
    summary = merged(
        summary, {fetch(summary.largest), fetch(summary.largest_sum), fetch(summary.loses_bits)});
  }
  return summary;
}

template <int kSize>
__global__ void __launch_bounds__(kThreads) split(const __grid_constant__ Arguments args) {
  __shared__ ChannelCensus channels[kSize];
  __shared__ Summary of_warps[kWarps];
  let_next_kernel_start();
  unsigned index = blockIdx.x;
  int name = 0;
  while (index >= args.sources[name].tiles) index -= args.sources[name++].tiles;
  const Source& source = args.sources[name];
  const int head = index / source.to.tiles, tile = index % source.to.tiles;

  const Share<kSize> x(source.from, source, head, tile);
  unsigned largest = 0, least = ~0u;
  float sum = 0;
  x.for_each([&](float size, int channel) {
    largest = max(largest, __float_as_uint(size));
    if (channel < source.size) least = min(least, __float_as_uint(size));
    sum += size;
  });
  largest = most_of_four_lanes(largest);
  const float unit = unit_of(__uint_as_float(largest)), floor = __uint_as_float(largest) * kFaint;

  const int row = tile * kTile + x.token();
  Softmax softmax{};
  if (args.direction == Direction::kBackward && (name == kQ || name == kG) && row < source.tokens) {
    softmax = args.p.softmax[int64_t{head} * source.tokens + row];
  }
  const float extra = name != kG ? softmax.peak
                                 : x.times_result(args, head, tile) *
                                       (softmax.inverse_sum * kHalvesScale * kHalvesScale);
  Tokens<kSize>& to = source.to.at<kSize>(head, tile);
  write_halves(x, unit, to.entries);
  if (threadIdx.x % 4 == 0) {
    to.notes.unit[x.token()] = name == kG ? unit * softmax.inverse_sum : unit;
    to.notes.extra[x.token()] = extra;
  }

  Summary summary = merged_over_warp({largest, __float_as_uint(sum_over_warp<4>(sum)), false}, 4);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = summary;
  if (threadIdx.x < kSize) channels[threadIdx.x] = {};
  if (__syncthreads_or(least < __float_as_uint(floor))) {
    summary.loses_bits = loses_bits(source, head, tile, channels);
  }
  if (threadIdx.x > 0) return;
  for (const Summary& other : of_warps) summary = merged(summary, other);
  source.to.summaries[index] = summary;
}

template <int kSize>
__device__ __forceinline__ void write_plain(const Arguments& args, int name, unsigned index) {
  const Source& source = args.sources[name];
  const int head = index / source.to.tiles, tile = index % source.to.tiles;
  const Share<kSize> x(source.from, source, head, tile);
  const float extra = name == kG ? x.times_result(args, head, tile) : 0;
  Tokens<kSize>& to = source.to.at<kSize>(head, tile);
#pragma unroll
  for (int i = 0; i < x.kEights; ++i) {
    Eight<float> eight;
#pragma unroll
    for (int j = 0; j < 8; ++j) eight.at[j] = x.at[i][j];
    to.entries.plain[x.eight(i)][to.entries.plain_slot(x.token())] = eight;
  }
  if (threadIdx.x % 4 == 0) to.notes.unit[x.token()] = 1, to.notes.extra[x.token()] = extra;
}

// The whole warp calls it.
__device__ __forceinline__ bool needs_plain(const Arguments& args, unsigned kv_head) {
  Summary of[kNames] = {};
#pragma unroll
  for (int name = 0; name < kNames; ++name) {
    const Source& source = args.sources[name];
#pragma unroll 4
    for (unsigned i = threadIdx.x % 32; i < source.tiles_for_kv_head; i += 32) {
      of[name] = merged(of[name], source.to.summaries[kv_head * source.tiles_for_kv_head + i]);
    }
  }
  for (Summary& summary : of) summary = merged_over_warp(summary);
  return !halves_suffice(of[kQ], of[kK], of[kV], of[kG], args.p.scale, args.direction);
}

// Each warp judges a head of K. A team of blocks comes to the same verdicts, and shares the work.
template <int kSize>
__global__ void __launch_bounds__(kThreads)
    guard(const __grid_constant__ Arguments args, unsigned team) {
  __shared__ bool is_plain[kWarps];
  let_next_kernel_start();
  wait_for_previous_kernel();
  const unsigned first_head = blockIdx.x / team * kWarps, warp = threadIdx.x / 32;
  const bool has_head = first_head + warp < args.p.batch * args.p.kv_heads;
  const bool verdict = has_head && needs_plain(args, first_head + warp);
  if (threadIdx.x % 32 == 0) {
    is_plain[warp] = verdict;
    if (has_head && blockIdx.x % team == 0) args.is_plain[first_head + warp] = verdict;
  }
  if (!__syncthreads_or(verdict)) return;
#pragma unroll 1
  for (int name = 0; name < kNames; ++name) {
    const unsigned tiles = args.sources[name].tiles_for_kv_head;
    for (unsigned i = blockIdx.x % team; i < kWarps * tiles; i += team) {
      if (is_plain[i / tiles]) write_plain<kSize>(args, name, first_head * tiles + i);
    }
  }
}

}  // namespace

void launch_split(const Problem& p, Heads<const float> out_gradient, const Workspace& w,
                  const Context& context) {
  const auto source = [&](Heads<const float> from, int heads, int tokens, int size, Operand to) {
    const unsigned tiles = heads * to.tiles;
    return Source{from, heads, tokens, size, to, p.batch * tiles, tiles / p.kv_heads};
  };
  const Arguments args{p,
                       {source(p.q, p.heads, p.queries, p.head_size, w.q),
                        source(p.k, p.kv_heads, p.keys, p.head_size, w.k),
                        source(p.v, p.kv_heads, p.keys, p.value_size, w.v),
                        source(out_gradient, p.heads, p.queries, p.value_size, w.g)},
                       w.is_plain,
                       out_gradient.data ? Direction::kBackward : Direction::kForward};
  int64_t tiles = 0;
  for (const Source& each : args.sources) tiles += each.tiles;
  const int64_t teams = ceil_div(p.batch * p.kv_heads, kWarps);
  const unsigned team = ceil_div(at_most(tiles / kNames + 1, context.device.sm_count), teams);
  Grid guards{teams * team, dim3(kThreads)};
  guards.starts_early = true;
  with_padded_size(p, [&](auto size) {
    launch(split<size>, {tiles, dim3(kThreads)}, context, args);
    launch(guard<size>, guards, context, args, team);
  });
}

}  // namespace sgemm::attention
