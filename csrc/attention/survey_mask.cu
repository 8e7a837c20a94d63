// Notes which tiles of the user's mask hide everything or nothing, so that the first can be
// skipped and the second need not be read again.
#include "attention/mask.cuh"
#include "runtime/launch.cuh"

namespace sgemm::attention {
namespace {

constexpr int kThreads = 256, kRowsAtOnce = kThreads / kTile;

template <class T>
__global__ void __launch_bounds__(kThreads)
    survey(Heads<const T> mask, MaskShape shape, Coverage* coverage) {
  unsigned index = blockIdx.x;
  const auto take = [&](unsigned count) {
    const unsigned digit = index % count;
    index /= count;
    return static_cast<int>(digit);
  };
  const int key = take(ceil_div(shape.keys, kTile)) * kTile + threadIdx.x % kTile;
  const int first_query = take(ceil_div(shape.queries, kTile)) * kTile + threadIdx.x / kTile;
  const int head = take(shape.heads);
  const View<const T> matrix = mask.of(index, head);

  bool hides_all = true, changes_none = true;
#pragma unroll
  for (int i = 0; i < kTile; i += kRowsAtOnce) {
    const float addend =
        addend_of(matrix(min(first_query + i, shape.queries - 1), min(key, shape.keys - 1)));
    hides_all &= addend == -INFINITY, changes_none &= addend == 0;
  }
  hides_all = __syncthreads_and(hides_all), changes_none = __syncthreads_and(changes_none);
  if (threadIdx.x > 0) return;
  coverage[blockIdx.x] = hides_all      ? Coverage::kHidden
                         : changes_none ? Coverage::kClear
                                        : Coverage::kMixed;
}

}  // namespace

void launch_survey_mask(const Problem& p, const Workspace& w, const Context& context) {
  const Grid grid{int64_t{w.mask.batch} * w.mask.heads * ceil_div(w.mask.queries, kTile) *
                      ceil_div(w.mask.keys, kTile),
                  dim3(kThreads)};
  if (p.bias.data) launch(survey<float>, grid, context, p.bias, w.mask, w.coverage.data);
  if (p.allowed.data) launch(survey<uint8_t>, grid, context, p.allowed, w.mask, w.coverage.data);
}

}  // namespace sgemm::attention
