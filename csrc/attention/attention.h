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

// Of a query's logits. One log-sum-exp would lose the sum wherever the peak is huge.
struct alignas(8) Softmax {
  float peak, inverse_sum;  // both 0 if every key is masked
};

struct Dropout {
  float probability = 0;          // under 1
  const int64_t* seed = nullptr;  // one number, on the GPU; null without dropout
  // Head h of batch entry b draws from stream first_stream + b * streams_per_batch + h, so that
  // a part of a call drops the weights that the whole call would.
  int64_t first_stream = 0, streams_per_batch = 0;
};

// Every size is at least 1, batch * heads fits an int, and kv_heads divides heads. The GPU must
// have wgmma. Outputs overlap nothing.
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
  // Dense batch x heads x queries. Forward writes it, unless it is null, and backward reads it.
  // Without it, forward has a faster way for a few queries.
  Softmax* softmax;
};

struct Gradients {
  Heads<const float> out;
  Heads<float> q, k, v;  // each may be null
};

// Some of a problem's queries: a range of them in a range of heads, numbered batch * heads + head.
struct Window {
  int first_head, heads;
  int first_query, queries;  // the first is a multiple of kTile
};

// Both are linear in the lengths, apart from a byte for each kTile x kTile of a mask.
size_t forward_workspace_bytes(const Problem& p, const Device& device);
size_t backward_workspace_bytes(const Problem& p);

void launch_forward(const Problem& p, const Context& context);

// Backward begins here. The gradients of K and V may wait for the windows, if Q's is wanted too.
void launch_key_gradients(const Problem& p, const Gradients& gradients, const Context& context);

// Then, with the same workspace, this writes Q's gradient for a window. Unless `logits` is null,
// it gets the gradient of all the window's logits, which a bias's gradient is a sum of. It is a
// dense window.heads x window.queries x keys.
void launch_query_gradients(const Problem& p, const Gradients& gradients, Window window,
                            float* logits, const Context& context);

// Writes a dense batch x heads x queries x keys, which is 1 where dropout keeps the weight. It
// reads only those four sizes and p.dropout, and needs no workspace.
void launch_dropout_mask(const Problem& p, uint8_t* kept, const Context& context);

// Whether we expect to be at least as fast as torch. `needs_gradients` stands in for p.softmax,
// and no pointer but a mask's is looked at.
bool beats_torch(const Problem& p, bool needs_gradients, const Device& device);

}  // namespace sgemm::attention
