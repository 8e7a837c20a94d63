// softmax(scale Q K' + mask) V and its gradients: what a caller gives, and what it can launch.
// Plain C++. As with products, launchers neither allocate nor synchronise.
#pragma once

#include "core/kernel.h"

namespace sgemm::attention {

constexpr int kTile = 64;  // tokens
constexpr int kMostHeadSize = 256;

// batch x heads matrices. Strides count elements, and those of inputs may be zero.
template <class T>
struct Heads {
  T* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, row_stride = 0, col_stride = 0;

  SGEMM_HOST_DEVICE View<T> of(int64_t batch, int64_t head) const {
    return {data + batch * batch_stride + head * head_stride, row_stride, col_stride, 0};
  }
};

// A number that the host knows, or one that it adds to what the GPU holds.
struct Counter {
  uint64_t value = 0;
  const int64_t* on_gpu = nullptr;

  SGEMM_HOST_DEVICE uint64_t get() const { return on_gpu ? value + *on_gpu : value; }
};

struct Dropout {
  float probability = 0;  // under 1
  Counter seed, offset;   // of torch's generator
  // Head h of batch entry b is number first_head + b * heads_per_batch + h of the whole call, so
  // that a part of a call drops the weights that the whole would.
  int64_t first_head = 0, heads_per_batch = 0;
  unsigned least_kept = least_above(probability);

  SGEMM_HOST_DEVICE bool is_on() const { return probability > 0; }

  // The least random integer that cuRAND turns into a float over `probability`.
  static unsigned least_above(float probability) {
    unsigned most_dropped = 0;
    for (unsigned bit = 1u << 31; bit && probability > 0; bit /= 2) {
      if (float(most_dropped | bit) * 0x1p-32f + 0x1p-33f <= probability) most_dropped |= bit;
    }
    return most_dropped + (probability >= 0x1p-33f);
  }
};

// Sequences of different lengths, which lie one after another as the rows of Q, K, V, the result
// and the gradients. Those then have no batch stride, and a Problem's queries and keys count all
// rows. There is no mask but the causal one, and no dropout.
struct Packing {
  // On the GPU, batch + 1 of each. A sequence may be empty.
  const int *query_starts = nullptr, *key_starts = nullptr;
  bool aligns_ends = false;  // a causal mask lets the last query see the last key

  SGEMM_HOST_DEVICE bool is_on() const { return query_starts; }
};

// Every size is at least 1, batch * heads fits an int, and kv_heads divides heads. The GPU must
// meet needs_of() it. Outputs overlap nothing.
struct Problem {
  int batch, heads, kv_heads, queries, keys;
  int head_size, value_size;  // at most kMostHeadSize
  float scale;
  bool is_causal;                // query i sees keys 0 to i; a mask may come on top of that
  Heads<const float> q, k, v;    // a row for each token
  Heads<const float> bias;       // queries x keys, added to the logits; or null
  Heads<const uint8_t> allowed;  // queries x keys, false to mask; or null. Never with a bias
  Dropout dropout;
  Heads<float> out;  // forward writes it, and backward reads it
  // A column of each query's log-sum-exp; see log_sum.cuh. Forward writes it, unless it is null,
  // and backward reads it. Without it, forward has a faster way for a few queries.
  Heads<float> log_sums;
  // Its rows: 0 if it is null, else a sequence's most queries, and padding up to a multiple of 32.
  int kept_log_sums;
  Packing packing;
};

struct Gradients {
  Heads<const float> out;
  Heads<float> q, k, v;  // each may be null
};

// Some of a problem's queries: a range of them in a range of heads, numbered batch * heads + head.
// Packed sequences have one window.
struct Window {
  int first_head, heads;
  int first_query, queries;  // the first is a multiple of kTile
  // Null, or where the gradient of its logits goes, which a bias's gradient is a sum of. It is
  // heads x queries rows, `pitch` floats apart.
  float* logits = nullptr;
  int64_t pitch = 0;

  SGEMM_HOST_DEVICE Output logits_of(int head) const {
    return {logits + int64_t{head - first_head} * queries * pitch, pitch, 1, 0};
  }
};

// The first that takes a problem runs it. Decoding has no backward.
enum class Variant { kShortHeads, kDecoding, kTiled };
// The tiled variant takes every problem.
constexpr Needs kNeedsOfTiled{kFloat16Mma | kTf32Mma | kAsyncCopy, 99 << 10};

Variant variant_for(const Problem& p, const Device& device);
Needs needs_of(const Problem& p, const Device& device);  // by its variant, in both directions

enum class Direction { kForward, kBackward };

// Linear in the lengths, apart from a byte for each kTile x kTile of a mask.
size_t workspace_bytes(const Problem& p, Direction direction, const Device& device);

void launch_forward(const Problem& p, const Context& context);

// Backward is these three, in one workspace. The second runs for windows that together hold each
// query once, and does so even if neither Q's gradient nor the logits' is wanted.
void launch_backward_split(const Problem& p, const Gradients& gradients, const Context& context);
void launch_query_gradients(const Problem& p, const Gradients& gradients, const Window& window,
                            const Context& context);
void launch_key_gradients(const Problem& p, const Gradients& gradients, const Context& context);

// Writes a dense batch x heads x queries x keys, which is 1 where dropout keeps the weight. It
// reads only those four sizes and p.dropout, and needs no workspace.
void launch_dropout_mask(const Problem& p, uint8_t* kept, const Context& context);

}  // namespace sgemm::attention
