// The first two passes. One writes each tile of Q, K, V and G as float16 halves, with a scale for
// each token. The other asks the guard, and overwrites the heads that it refuses with plain floats.
#include "attention/channels.cuh"
#include "attention/log_sum.cuh"
#include "attention/tiled/audit.cuh"
#include "attention/tiled/guard.cuh"
#include "kit/halves/split.cuh"
#include "kit/lanes.cuh"
#include "kit/warp_sum.cuh"
#include "ptx/grid_dependency.cuh"
#include "runtime/launch.cuh"

namespace sgemm::attention {
namespace {

constexpr int kThreads = 4 * kTile, kWarps = kThreads / 32;
enum Name { kQ, kK, kV, kG, kNames };

struct Source {
  Heads<const float> from;
  Side side;
  int size;
  Operand to;
  unsigned group;  // its heads for each of K's
};

// Where one of a source's tiles lies.
struct Origin {
  Side::Run run;
  Span span;

  __device__ __forceinline__ Origin(const Source& source, unsigned tile)
      : run(source.side.find(tile, kTile)), span(source.side.span(run.batch, run.head)) {}

  // The thread's, in its sequence.
  __device__ __forceinline__ int token() const { return run.index * kTile + threadIdx.x / 4; }
  __device__ __forceinline__ bool has_token() const { return token() < span.tokens; }
};

struct Arguments {
  Problem p;
  Source sources[kNames];
  uint8_t* verdicts;
  Direction direction;
};

// A thread's share of a token: every fourth eight of its channels.
template <int kSize>
struct Share {
  static constexpr int kEights = kSize / 32;
  float at[kEights][8];

  static __device__ __forceinline__ int token() { return threadIdx.x / 4; }
  static __device__ __forceinline__ int eight(int i) { return 4 * i + threadIdx.x % 4; }

  // Padding is zeros.
  __device__ __forceinline__ Share(Heads<const float> x, const Source& source, Origin origin) {
    const int row = origin.span.first_token + origin.token();
    const int size = origin.has_token() ? source.size : 0;
    const Input matrix = x.of(origin.run.batch, origin.run.head);
    const bool is_aligned = matrix.has_rows_of_fours(source.size);
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) {
      read_four(matrix.from(0, row, 0), is_aligned, 8 * eight(i / 2) + i % 2 * 4, size,
                at[i / 2] + i % 2 * 4);
    }
  }

  // Calls visit(the entry's size, its channel counted from the thread's first).
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 8 * kEights; ++i) visit(fabsf(at[i / 8][i % 8]), i / 8 * 32 + i % 8);
  }

  struct Sums {
    float of_terms, of_sizes;
  };

  // The token's product with its row of the result, as it was before dropout's scale.
  __device__ __forceinline__ Sums times_result(const Arguments& args, Origin origin) const {
    const Heads<float>& out = args.p.out;
    const Share other({out.data, out.batch_stride, out.head_stride, out.row_stride, out.col_stride},
                      args.sources[kG], origin);
    float sum = 0, sizes = 0;
#pragma unroll
    for (int i = 0; i < 8 * kEights; ++i) {
      const float x = at[i / 8][i % 8], y = other.at[i / 8][i % 8];
      sum = fmaf(x, y, sum), sizes = fmaf(fabsf(x), fabsf(y), sizes);
    }
    return {sum_over_warp<4>(sum) * (1 - args.p.dropout.probability), sum_over_warp<4>(sizes)};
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

// The whole warp calls it. It merges the first kChannels of each set.
template <int kChannels>
__device__ __forceinline__ Summary merged_over_warp(Summary x) {
  x.largest = __reduce_max_sync(~0u, x.largest);
  x.largest_sum = __reduce_max_sync(~0u, x.largest_sum);
  x.most_faint = __reduce_max_sync(~0u, x.most_faint);
  x.sharpness = __reduce_max_sync(~0u, x.sharpness);
  x.largest_terms = __reduce_max_sync(~0u, x.largest_terms);
  x.fineness = __reduce_max_sync(~0u, x.fineness);
#pragma unroll
  for (int i = 0; i < kChannels / 32; ++i) {
    for (Channels* of : {&x.nonzero, &x.has_small, &x.dim})
      of->bits[i] = __reduce_or_sync(~0u, of->bits[i]);
  }
  return x;
}

// Of the thread's token, but with the channels of the warp's eight. The whole warp calls it.
template <int kSize>
__device__ __forceinline__ Summary summary_of(const Share<kSize>& x, int name,
                                              Direction direction) {
  Summary summary{};
  float sum = 0;
  x.for_each([&](float size, int) {
    summary.largest = max(summary.largest, __float_as_uint(size));
    sum += size;
  });
  summary.largest = most_of_four_lanes(summary.largest);
  const float largest = __uint_as_float(summary.largest);
  sum = sum_over_warp<4>(sum);
  summary.largest_sum = __float_as_uint(sum);
  if (direction == Direction::kBackward || name == kV) {
    const float least = largest > 0 ? fmaxf(largest, unit_of(largest)) * kSmall : 0;
    x.for_each([&](float size, int channel) {
      if (size != 0) summary.nonzero.bits[channel / 32] |= 1u << channel % 32;
      if (size < least) summary.has_small.bits[channel / 32] |= 1u << channel % 32;
    });
#pragma unroll
    for (int i = 0; i < kSize / 32; ++i) {
      const auto of_warp = [&](unsigned own) {
        return __reduce_or_sync(~0u, own << 8 * x.eight(0));
      };
      unsigned &nonzero = summary.nonzero.bits[i], &small = summary.has_small.bits[i];
      const unsigned has_large = of_warp(nonzero & ~small);
      nonzero = of_warp(nonzero), small = of_warp(small);
      summary.dim.bits[i] = nonzero & ~has_large;
    }
  }
  if (direction == Direction::kBackward && (name == kV || name == kG)) {
    unsigned faint = 0;
    x.for_each([&](float size, int) { faint += size < largest * kFaint; });
    summary.most_faint = sum_over_warp<4>(faint);
    if (largest > 0) summary.sharpness = __float_as_uint(__fdividef(largest, sum));
  }
  return summary;
}

// It is bound by memory, so resident blocks count for more than registers.
template <int kSize>
__global__ void __launch_bounds__(kThreads, kSize == 32 ? 5 : 256 / kSize)
    split(const __grid_constant__ Arguments args) {
  __shared__ Summary of_warps[kWarps];
  let_next_kernel_start();
  if (blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();  // so that the survey ends first
  unsigned index = blockIdx.x;
  int name = 0;
  while (index >= args.sources[name].to.tiles) index -= args.sources[name++].to.tiles;
  const Source& source = args.sources[name];
  const Origin origin(source, index);
  if (origin.run.is_spare) return;

  const Share<kSize> x(source.from, source, origin);
  Summary summary = summary_of(x, name, args.direction);
  const float unit = unit_of(__uint_as_float(summary.largest));

  float extra = INFINITY;  // gives the padding no weights
  if (name == kG) {
    const auto sums = x.times_result(args, origin);
    extra = sums.of_terms * (kHalvesScale * kHalvesScale);
    summary.largest_terms = __float_as_uint(sums.of_sizes);
  } else if (args.direction == Direction::kBackward && name == kQ && origin.has_token()) {
    const Output log_sums = args.p.log_sums.of(origin.run.batch, origin.run.head);
    extra = origin.token() < args.p.kept_log_sums ? log_sums(origin.token(), 0) : 0;
    summary.fineness =
        __float_as_uint(is_coarse(extra) ? INFINITY : __fdividef(1, fmaxf(fabsf(extra), 1)));
  }
  Tokens<kSize>& to = source.to.at<kSize>(index);
  write_halves(x, unit, to.entries);
  if (threadIdx.x % 4 == 0) {
    to.notes.unit[x.token()] = unit;
    to.notes.extra[x.token()] = extra;
  }

  summary = merged_over_warp<0>(summary);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = summary;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  static_assert(sizeof(Summary) == 32 * sizeof(unsigned));  // so each lane merges a word
  const bool is_of_channels = threadIdx.x >= offsetof(Summary, nonzero) / sizeof(unsigned);
  unsigned word = 0;
#pragma unroll
  for (const Summary& of_warp : of_warps) {
    const unsigned next = reinterpret_cast<const unsigned*>(&of_warp)[threadIdx.x];
    word = is_of_channels ? word | next : max(word, next);
  }
  reinterpret_cast<unsigned*>(&source.to.summaries[index])[threadIdx.x] = word;
}

template <int kSize>
__device__ __forceinline__ void write_plain(const Arguments& args, int name, unsigned index) {
  const Source& source = args.sources[name];
  const Origin origin(source, index);
  const Share<kSize> x(source.from, source, origin);
  Tokens<kSize>& to = source.to.at<kSize>(index);
#pragma unroll
  for (int i = 0; i < x.kEights; ++i) {
    Eight<float> eight;
#pragma unroll
    for (int j = 0; j < 8; ++j) eight.at[j] = x.at[i][j] + 0.f;  // a quiet NaN stays one in TF32
    to.entries.plain[x.eight(i)][to.entries.plain_slot(x.token())] = eight;
  }
  // Forward may have run on the halves, with other logits, so Q gets a log-sum-exp that is coarse.
  const float extra = name == kG           ? x.times_result(args, origin).of_terms
                      : origin.has_token() ? 0
                                           : INFINITY;
  if (threadIdx.x % 4 == 0) to.notes.unit[x.token()] = 1, to.notes.extra[x.token()] = extra;
}

// Those of a source that meet a head of K, which is numbered through the batch.
struct Tiles {
  unsigned first, count;

  __device__ __forceinline__ Tiles(const Arguments& args, int name, unsigned kv_head) {
    const Source& source = args.sources[name];
    const unsigned heads = args.p.kv_heads;
    const Span span = source.side.span(kv_head / heads, kv_head % heads * source.group);
    first = span.first_tile, count = span.tiles * source.group;
  }
};

// The whole warp calls it.
template <int kSize>
__device__ __forceinline__ bool needs_plain(const Arguments& args, unsigned kv_head, bool records) {
  Summary of[kNames] = {};
#pragma unroll
  for (int name = 0; name < kNames; ++name) {
    const Tiles tiles(args, name, kv_head);
#pragma unroll 4
    for (unsigned i = threadIdx.x % 32; i < tiles.count; i += 32) {
      of[name] = merged<kSize>(of[name], args.sources[name].to.summaries[tiles.first + i]);
    }
  }
  for (Summary& summary : of) summary = merged_over_warp<kSize>(summary);
  const bool is_plain = !halves_suffice<kSize>(of[kQ], of[kK], of[kV], of[kG], args.p.scale);
  if (records && threadIdx.x % 32 == 0) {
    const float fineness = __uint_as_float(of[kQ].fineness);
    args.verdicts[kv_head] = is_plain ? kIsPlain | kIsCoarse : (fineness == INFINITY) * kIsCoarse;
#pragma unroll
    for (int name = 0; name < kNames; ++name) {
      args.sources[name].to.scrutiny[kv_head] = scrutiny_of(of[name], name <= kK ? fineness : 1);
    }
  }
  return is_plain;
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
  const bool verdict =
      has_head && needs_plain<kSize>(args, first_head + warp, blockIdx.x % team == 0);
  if (threadIdx.x % 32 == 0) is_plain[warp] = verdict;
  if (!__syncthreads_or(verdict)) return;
  unsigned i = blockIdx.x % team;
#pragma unroll 1
  for (int part = 0; part < kWarps * kNames; ++part) {
    const int head = part / kNames, name = part % kNames;
    if (!is_plain[head]) continue;
    const Tiles tiles(args, name, first_head + head);
    for (; i < tiles.count; i += team) write_plain<kSize>(args, name, tiles.first + i);
    i -= tiles.count;
  }
}

}  // namespace

void launch_split(const Problem& p, Heads<const float> out_gradient, const Workspace& w,
                  const Context& context) {
  const unsigned group = p.heads / p.kv_heads;
  const Arguments args{
      p,
      {{p.q, queries_of(p), p.head_size, w.q, group},
       {p.k, keys_of(p), p.head_size, w.k, 1},
       {p.v, keys_of(p), p.value_size, w.v, 1},
       {out_gradient, queries_of(p), p.value_size, w.g, w.is_for_backward() ? group : 0}},
      w.verdicts,
      w.is_for_backward() ? Direction::kBackward : Direction::kForward};
  int64_t tiles = 0;
  for (const Source& each : args.sources) tiles += each.to.tiles;
  const int64_t teams = ceil_div(p.batch * p.kv_heads, kWarps);
  const unsigned team = ceil_div(at_most(tiles / kNames + 1, context.device.sm_count), teams);
  launch_survey_mask(p, w, context);
  with_padded_size(p, [&](auto size) {
    const Grid grid{tiles, dim3(kThreads)};  // which runs beside the survey of a mask
    launch(split<size>, w.coverage.data ? starting_early(grid) : grid, context, args);
    launch(guard<size>, starting_early({teams * team, dim3(kThreads)}), context, args, team);
  });
}

}  // namespace sgemm::attention
