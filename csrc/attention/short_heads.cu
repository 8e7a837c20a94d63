// Heads with at most one tile of queries and one of keys. Splitting them would take longer than
// multiplying them, so a block keeps a whole head in shared memory and works in plain float32.
// Backward finds the softmax again, and so reads neither forward's nor the result.
#include "attention/short_heads.h"

#include "attention/channels.cuh"
#include "attention/log_sum.cuh"
#include "attention/mask.cuh"
#include "kit/copy/vector_access.cuh"
#include "kit/fma/outer_product.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/exponential.cuh"
#include "runtime/launch.cuh"

namespace sgemm::attention {
namespace {

// A warp has 16 rows, and each of its threads has four of those and every eighth column.
constexpr int kWarpRows = 16, kRows = 4, kColumnLanes = 8;
constexpr int kMostThreads = 32 * kTile / kWarpRows;

// Where things lie in shared memory, in floats. The weights come first. Tokens are held as runs of
// four channels, with all tokens' first runs together. Each pitch keeps a warp's reads apart.
struct Layout {
  int columns;  // of each thread
  int query_rows, key_rows;
  int q, k, v, g, end;

  explicit Layout(const Problem& p)
      : columns(ceil_div(p.keys, kColumnLanes)),
        query_rows(round_up(p.queries, kWarpRows)),
        key_rows(columns * kColumnLanes) {
    q = query_rows * weights_pitch(columns);
    k = q + pitch(query_rows) * ceil_div(p.head_size, 4);
    v = k + pitch(key_rows) * ceil_div(p.head_size, 4);
    g = v + pitch(key_rows) * ceil_div(p.value_size, 4);
    end = g + pitch(query_rows) * ceil_div(p.value_size, 4);
  }

  static constexpr SGEMM_HOST_DEVICE int pitch(int rows) { return 4 * (rows + 1); }
  static constexpr SGEMM_HOST_DEVICE int weights_pitch(int columns) { return 8 * (columns | 1); }
};

struct Arguments {
  Problem p;
  Layout layout;
  Gradients gradients;
  Window window;
};

__device__ __forceinline__ int warp_row() { return threadIdx.x / 32 * kWarpRows; }
__device__ __forceinline__ int query_of(int row) {
  return warp_row() + row_in_warp() + kRows * row;
}
__device__ __forceinline__ int key_of(int col) { return col_in_warp() + kColumnLanes * col; }

// Over the lanes with the same row_in_warp().
template <class Combine>
__device__ __forceinline__ float over_column_lanes(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(~0u, x, 1));
  x = combine(x, __shfl_xor_sync(~0u, x, 4));
  return combine(x, __shfl_xor_sync(~0u, x, 8));
}

__device__ __forceinline__ float sum_over_columns(float x) {
  return over_column_lanes(x, [](float a, float b) { return a + b; });
}

// One of Q, K, V and G in shared memory, padded with zeros.
struct Resident {
  float* data;
  int pitch, tokens, size;

  // The whole block calls it, and the copies are then on their way.
  __device__ __forceinline__ Resident(Input from, int offset, int rows, int tokens, int size)
      : data(&dynamic_shared<float>() + offset),
        pitch(Layout::pitch(rows)),
        tokens(tokens),
        size(size) {
    const bool is_aligned = from.has_rows_of_fours(size);
    const int first = threadIdx.x / 8, step = blockDim.x / 8;
#pragma unroll 1
    for (int channel = threadIdx.x % 8 * 4; channel < size; channel += 32) {
      float* to = data + channel / 4 * pitch;
      const float* entry = from.from(0, first, channel).data;
#pragma unroll 1
      for (int token = first; token < rows; token += step, entry += step * from.row_stride) {
        if (is_aligned) {
          copy_async<4>(to + 4 * token, entry, token < tokens ? 4 : 0);
          continue;
        }
#pragma unroll 1
        for (int i = 0; i < 4; ++i) {
          copy_async<1>(to + 4 * token + i, entry + i * from.col_stride,
                        token < tokens && channel + i < size);
        }
      }
    }
  }

  // From a channel that is a multiple of 4.
  template <int kChannels>
  __device__ __forceinline__ void read(float (&to)[kChannels], int token, unsigned channel) const {
#pragma unroll
    for (int i = 0; i < kChannels; i += 4) {
      const float4 run = four_at(data[(channel + i) / 4 * pitch + 4 * token]);
      to[i] = run.x, to[i + 1] = run.y, to[i + 2] = run.z, to[i + 3] = run.w;
    }
  }
};

// A thread's logits, weights or their gradients.
template <int kColumns>
struct Square {
  static constexpr int kPitch = Layout::weights_pitch(kColumns);
  float at[kRows][kColumns] = {};

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int col = 0; col < kColumns; ++col) visit(at[row][col], row, col);
    }
  }

  template <int kChannels>
  __device__ __forceinline__ void add_channels(const Resident& rows, const Resident& cols,
                                               int first) {
    float of_rows[kRows][kChannels];
#pragma unroll
    for (int row = 0; row < kRows; ++row) rows.read(of_rows[row], query_of(0) + kRows * row, first);
#pragma unroll
    for (int col = 0; col < kColumns; ++col) {
      float of_col[kChannels];
      cols.read(of_col, key_of(col), first);
#pragma unroll
      for (int row = 0; row < kRows; ++row) add_dot_product(at[row][col], of_rows[row], of_col);
    }
  }

  __device__ __forceinline__ void add_product(const Resident& rows, const Resident& cols) {
    int channel = 0;
    if constexpr (kColumns <= 4) {  // with more, eight channels at once would spill registers
#pragma unroll 1
      for (; channel + 4 < rows.size; channel += 8) add_channels<8>(rows, cols, channel);
    }
#pragma unroll(kColumns <= 4 ? 1 : 2)
    for (; channel < rows.size; channel += 4) add_channels<4>(rows, cols, channel);
  }

  __device__ __forceinline__ void share() {
    float* to = &dynamic_shared<float>() + query_of(0) * kPitch + key_of(0);
    for_each([&](float x, int row, int col) { to[row * kRows * kPitch + col * kColumnLanes] = x; });
  }
};

// The shared weights times `tokens`, with a row for each token that kOwns names.
template <Owns kOwns, int kPitch>
__device__ __forceinline__ void store_weighted(Output to, int rows, const Resident& tokens,
                                               float factor) {
  constexpr bool kByQueries = kOwns == Owns::kQueries;
  if (warp_row() >= rows) return;
  const int first_row = kByQueries ? query_of(0) : warp_row() + kRows * row_in_warp();
  const bool is_aligned = to.has_rows_of_fours(tokens.size);
#pragma unroll 1
  for (int channel = 4 * col_in_warp(); channel < tokens.size; channel += 4 * kColumnLanes) {
    const float* a = &dynamic_shared<float>() + first_row * (kByQueries ? kPitch : 1);
    const float* b = tokens.data + channel / 4 * tokens.pitch;
    float sums[kRows][4] = {};
#pragma unroll 4
    for (int token = 0; token < tokens.tokens; token += 4) {
      float weights[16], entries[16];
      read_runs<kByQueries ? kRows * kPitch : kPitch>(weights,
                                                      a + token * (kByQueries ? 1 : kPitch));
      read_runs<4>(entries, b + 4 * token);
#pragma unroll
      for (int i = 0; i < 16 * kRows; ++i) {
        const int term = i / 16, row = i / 4 % kRows, col = i % 4;
        sums[row][col] = fmaf(weights[kByQueries ? 4 * row + term : 4 * term + row],
                              entries[4 * term + col], sums[row][col]);
      }
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = first_row + i * (kByQueries ? kRows : 1);
      if (row >= rows) break;
      for (float& sum : sums[i]) sum *= factor;
      if (is_aligned) {
        four_at(to.data[row * to.row_stride + channel]) = {sums[i][0], sums[i][1], sums[i][2],
                                                           sums[i][3]};
        continue;
      }
#pragma unroll
      for (int col = 0; col < 4; ++col) {
        if (channel + col < tokens.size) to(row, channel + col) = sums[i][col];
      }
    }
  }
}

// What both directions begin with.
template <int kColumns>
struct Head {
  const Problem& p;
  const int number, batch, head;
  const Resident q, k, v;
  Square<kColumns> weights;  // until find_weights(), what the masks add to the logits

  __device__ __forceinline__ Head(const Arguments& args, const Layout& at)
      : p(args.p),
        number(args.window.first_head + blockIdx.x),
        batch(unsigned(number) / p.heads),
        head(number - batch * p.heads),
        q(of(p.q), at.q, at.query_rows, p.queries, p.head_size),
        k(of(p.k), at.k, at.key_rows, p.keys, p.head_size),
        v(of(p.v), at.v, at.key_rows, p.keys, p.value_size) {}

  template <class T>
  __device__ __forceinline__ View<T> of(Heads<T> x) const {
    return x.of(batch, head);
  }
  __device__ __forceinline__ bool has_queries() const { return warp_row() < p.queries; }
  __device__ __forceinline__ bool has_key(int col) const {
    return col + 1 < kColumns || key_of(col) < p.keys;
  }

  template <class T>
  __device__ __forceinline__ void read_addends(View<const T> mask) {
    const auto read = [&](int64_t col_stride) {
      weights.for_each([&](float& x, int row, int col) {
        const T* first = mask.from(0, min(query_of(row), p.queries - 1), key_of(0)).data;
        if (has_key(col)) x = addend_of(first[col * kColumnLanes * col_stride]);
      });
    };
    mask.col_stride == 1 ? read(1) : read(mask.col_stride);  // the first has constant offsets
  }

  // The masks are read while the tokens are on their way.
  __device__ __forceinline__ void finish_loading() {
    commit_copies();
    if (p.bias.data) read_addends(of(p.bias));
    if (p.allowed.data) read_addends(of(p.allowed));
    if (p.is_causal) {
      weights.for_each([&](float& x, int row, int col) {
        if (key_of(col) > query_of(row)) x = -INFINITY;
      });
    }
    wait_for_copies<0>();
    __syncthreads();
  }

  // Calls note(query, its peak, its sum) in one thread for each query.
  template <class Note>
  __device__ __forceinline__ void find_weights(Note note) {
    Square<kColumns> products;
    products.add_product(q, k);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int query = query_of(row);
      float peak = -INFINITY, sum = 0;
#pragma unroll
      for (int col = 0; col < kColumns; ++col) {
        float& x = weights.at[row][col];
        const bool is_hidden = (query >= p.queries) | !has_key(col) | (x == -INFINITY);
        x = is_hidden ? -INFINITY : fmaf(products.at[row][col], p.scale, x);
        peak = fmaxf(peak, x);
      }
      peak = over_column_lanes(peak, [](float a, float b) { return fmaxf(a, b); });
      if (peak == -INFINITY) peak = 0;
      for (float& x : weights.at[row]) sum += x = flushed_exp(x - peak);
      sum = sum_over_columns(sum);
      const float inverse_sum = sum == 0 ? 0 : 1 / sum;
      for (float& x : weights.at[row]) x *= inverse_sum;
      if (col_in_warp() == 0 && query < p.queries) note(query, peak, sum);
    }
    weights.share();
  }
};

template <int kColumns>
__global__ void __launch_bounds__(kMostThreads, 5)
    short_forward(const __grid_constant__ Arguments args) {
  const Problem& p = args.p;
  Head<kColumns> head(args, args.layout);
  head.finish_loading();
  const auto keep = [&](int query, float peak, float sum) {
    keep_log_sum(p, head.of(p.log_sums), query, p.queries, peak, sum);
  };
  if (threadIdx.x < 32) keep(p.queries + threadIdx.x, 0, 0);
  if (!head.has_queries()) return;
  head.find_weights(keep);
  __syncwarp();
  store_weighted<Owns::kQueries, Square<kColumns>::kPitch>(head.of(p.out), p.queries, head.v, 1);
}

template <int kColumns>
__global__ void __launch_bounds__(kMostThreads, 4)
    short_backward(const __grid_constant__ Arguments args) {
  constexpr int kPitch = Square<kColumns>::kPitch;
  const Problem& p = args.p;
  const Gradients& to = args.gradients;
  Head<kColumns> head(args, args.layout);
  const Resident g(head.of(to.out), args.layout.g, args.layout.query_rows, p.queries, p.value_size);
  head.finish_loading();

  Square<kColumns> of_logits;
  if (head.has_queries()) {
    head.find_weights([](int, float, float) {});
    of_logits.add_product(g, head.v);
    float mean[kRows] = {};
    head.weights.for_each([&](float weight, int row, int col) {
      mean[row] = fmaf(weight, of_logits.at[row][col], mean[row]);
    });
    for (float& x : mean) x = sum_over_columns(x);
    of_logits.for_each(
        [&](float& x, int row, int col) { x = (x - mean[row]) * head.weights.at[row][col]; });
  }
  if (args.window.logits) {
    float* first = &args.window.logits_of(head.number)(query_of(0), key_of(0));
    of_logits.for_each([&](float x, int row, int col) {
      if (query_of(row) >= p.queries || !head.has_key(col)) return;
      (first + row * kRows * args.window.pitch)[col * kColumnLanes] = x;
    });
  }

  __syncthreads();
  if (to.v.data) store_weighted<Owns::kKeys, kPitch>(head.of(to.v), p.keys, g, 1);
  __syncthreads();
  if (head.has_queries()) of_logits.share();
  __syncthreads();
  if (to.q.data) store_weighted<Owns::kQueries, kPitch>(head.of(to.q), p.queries, head.k, p.scale);
  if (to.k.data) store_weighted<Owns::kKeys, kPitch>(head.of(to.k), p.keys, head.q, p.scale);
}

template <int kColumns = 1>
void launch_short(const Arguments& args, const Context& context) {
  if constexpr (kColumns < kTile / kColumnLanes) {
    if (args.layout.columns > kColumns) return launch_short<kColumns + 1>(args, context);
  }
  const bool is_backward = args.gradients.out.data;
  const int warps = ceil_div(std::max(args.p.queries, args.p.keys), kWarpRows);
  launch(is_backward ? short_backward<kColumns> : short_forward<kColumns>,
         {args.window.heads, dim3(32 * warps),
          (is_backward ? args.layout.end : args.layout.g) * sizeof(float)},
         context, args);
}

}  // namespace

size_t short_heads_shared_bytes(const Problem& p) { return Layout(p).end * sizeof(float); }

bool has_short_heads(const Problem& p, const Device& device) {
  constexpr size_t kMostBytes = 112 << 10;  // two blocks on an SM
  return p.queries <= kTile && p.keys <= kTile && p.heads == p.kv_heads && !p.dropout.is_on() &&
         short_heads_shared_bytes(p) <= std::min(kMostBytes, device.shared_per_block);
}

void launch_short_forward(const Problem& p, const Context& context) {
  launch_short({p, Layout(p), {}, {0, p.batch * p.heads}}, context);
}

void launch_short_backward(const Problem& p, const Gradients& gradients, const Window& window,
                           const Context& context) {
  launch_short({p, Layout(p), gradients, window}, context);
}

}  // namespace sgemm::attention
