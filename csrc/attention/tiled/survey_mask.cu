// Notes which tiles of the user's mask hide everything or nothing, so that the first can be
// skipped and the second need not be read again. A small mask that many tiles share is
// also copied, in the order that is fastest to read.
#include "attention/mask.cuh"
#include "ptx/grid_dependency.cuh"
#include "runtime/launch.cuh"

namespace sgemm::attention {
namespace {

constexpr int kThreads = 256, kRowsAtOnce = kThreads / kTile;

template <class T>
__global__ void __launch_bounds__(kThreads)
    survey(Heads<const T> mask, const __grid_constant__ Problem p,
           const __grid_constant__ Workspace w) {
  let_next_kernel_start();
  const MaskShape shape = w.mask;
  unsigned index = blockIdx.x;
  const auto take = [&](unsigned count) {
    const unsigned digit = index % count;
    index /= count;
    return static_cast<int>(digit);
  };
  const int key_tile = take(ceil_div(shape.keys, kTile));
  const int query_tile = take(ceil_div(shape.queries, kTile)), head = take(shape.heads);
  const View<const T> matrix = mask.of(index, head);

  if (MaskTile* tiles = w.mask_tiles[threadIdx.x / 128]) {
    const TilePair at{int(index), head, query_tile, key_tile};
    Scores addends;
    const auto keep = [&](int row, int col, float addend) { addends(row, col) = addend; };
    threadIdx.x < 128 ? read_mask<Owns::kQueries>(mask, p, at, keep)
                      : read_mask<Owns::kKeys>(mask, p, at, keep);
#pragma unroll
    for (int i = 0; i < kTile / 8; ++i) {
      const float* four = addends.at[i];
      tiles[blockIdx.x].fours[i][threadIdx.x % 128] = {{four[0], four[1], four[2], four[3]}};
    }
  }

  const int key = key_tile * kTile + threadIdx.x % kTile;
  const int first_query = query_tile * kTile + threadIdx.x / kTile;
  bool hides_all = true, changes_none = true;
#pragma unroll
  for (int i = 0; i < kTile; i += kRowsAtOnce) {
    const float addend =
        addend_of(matrix(min(first_query + i, shape.queries - 1), min(key, shape.keys - 1)));
    hides_all &= addend == -INFINITY, changes_none &= addend == 0;
  }
  hides_all = __syncthreads_and(hides_all), changes_none = __syncthreads_and(changes_none);
  if (threadIdx.x > 0) return;
  w.coverage.data[blockIdx.x] = hides_all      ? Coverage::kHidden
                                : changes_none ? Coverage::kClear
                                               : Coverage::kMixed;
}

}  // namespace

void launch_survey_mask(const Problem& p, const Workspace& w, const Context& context) {
  const Grid grid{int64_t{w.mask.batch} * w.mask.heads * ceil_div(w.mask.queries, kTile) *
                      ceil_div(w.mask.keys, kTile),
                  dim3(kThreads)};
  if (p.bias.data) launch(survey<float>, grid, context, p.bias, p, w);
  if (p.allowed.data) launch(survey<uint8_t>, grid, context, p.allowed, p, w);
}

}  // namespace sgemm::attention
