// Serves the requests of attention.py.
#include <algorithm>

#include "attention/workspace.h"
#include "requests.h"

namespace emulator {
namespace {

using namespace sgemm;
using namespace sgemm::attention;

// Arrives as its memory from the first entry to the last, and then its four strides.
struct Tensor {
  const Operand memory;
  const int64_t strides[4] = {read_integer(), read_integer(), read_integer(), read_integer()};

  template <class T>
  Heads<T> at(T* data) const {
    return {memory.cols ? data : nullptr, strides[0], strides[1], strides[2], strides[3]};
  }
  Heads<const float> input() const { return at(memory.input().data); }
  Heads<float> output() const { return at(memory.output().data); }
};

int read_size() { return read_integer(); }

// Forward if there is no gradient, and otherwise backward. Absent tensors are empty.
void attend() {
  const Device device = emulated_device();
  attention::Problem p{read_size(), read_size(),        read_size(),
                       read_size(), read_size(),        read_size(),
                       read_size(), float(read_real()), read_integer() != 0};
  const int64_t seed = read_integer();
  const uint64_t offset = read_integer();
  const float probability = read_real();
  if (probability > 0) p.dropout = {probability, {0, &seed}, {offset}, 0, p.heads};
  p.packing.aligns_ends = read_integer(), p.kept_log_sums = read_size();
  const Tensor q, k, v, bias, allowed, out_gradient, query_starts, key_starts, out, log_sums, of_q,
      of_k, of_v, of_logits, kept, is_plain;
  const Allocation allowed_bytes(allowed.memory.cols), kept_bytes(kept.memory.cols);
  std::copy_n(allowed.input().data, allowed.memory.cols, allowed_bytes.data());
  p.q = q.input(), p.k = k.input(), p.v = v.input(), p.bias = bias.input(), p.out = out.output();
  p.allowed = allowed.at(reinterpret_cast<const uint8_t*>(allowed_bytes.data()));
  p.log_sums = log_sums.output();
  p.packing.query_starts = reinterpret_cast<const int*>(query_starts.input().data);
  p.packing.key_starts = reinterpret_cast<const int*>(key_starts.input().data);

  const Gradients gradients{out_gradient.input(), of_q.output(), of_k.output(), of_v.output()};
  const auto direction = gradients.out.data ? Direction::kBackward : Direction::kForward;
  const Allocation workspace(workspace_bytes(p, direction, device));
  const Context context{device, nullptr, {}, {}, workspace.data()};
  if (!gradients.out.data) {
    launch_forward(p, context);
  } else {
    launch_backward_split(p, gradients, context);
    if (float* logits = of_logits.output().data) {  // then in windows of one head and three tiles
      for (int head = 0; head < p.batch * p.heads; ++head) {
        for (int query = 0; query < p.queries; query += 3 * kTile) {
          const Window window{head,   1,     query, std::min(3 * kTile, p.queries - query),
                              logits, p.keys};
          launch_query_gradients(p, gradients, window, context);
          logits += window.queries * p.keys;
        }
      }
    } else {
      launch_query_gradients(p, gradients, {0, p.batch * p.heads, 0, p.queries}, context);
    }
    launch_key_gradients(p, gradients, context);
  }
  if (kept.memory.cols) {
    launch_dropout_mask(p, reinterpret_cast<uint8_t*>(kept_bytes.data()), context);
    std::copy_n(kept_bytes.data(), kept.memory.cols, kept.output().data);
  }
  if (variant_for(p, device) == attention::Variant::kTiled) {
    const uint8_t* verdicts = lay_out_workspace(p, direction, {workspace.data()}).verdicts;
    std::transform(verdicts, verdicts + is_plain.memory.cols, is_plain.output().data,
                   [](uint8_t x) { return x & kIsPlain; });
  }
  for (const Tensor* x : {&out, &log_sums, &of_q, &of_k, &of_v, &of_logits, &kept, &is_plain}) {
    x->memory.send();
  }
}

const Requests kRequests{{"attention", attend}};

}  // namespace
}  // namespace emulator
