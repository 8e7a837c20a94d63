// Rung 8: copy the next tiles while multiplying this one.
//
// In `warptile`, a block stops to load, and its FMA units idle unless another block has work.
// Here asynchronous copies fill one stage of shared memory while the FMAs read another, so a single
// large block can keep an SM busy. The loop itself is in tile/pipelined_tile.cuh.
#include "ladder/08_pipelined.h"

#include <iterator>

#include "runtime/launch.cuh"
#include "tile/pipelined_tile.cuh"
#include "tile/tiling.cuh"

namespace sgemm {
namespace {

constexpr int kBand = 8;  // tile rows that run together, and so share their operands in L2

template <int kIndex>
struct Shape {
  static constexpr PipelineShape kShape = kPipelineShapes[kIndex];
  static constexpr int kM = kShape.tile.m, kN = kShape.tile.n, kResident = kShape.resident_blocks;
  using Block = PipelinedTile<kM, kN, kShape.tile.k, kShape.rows, kShape.cols, kShape.stages>;
  static_assert(sizeof(typename Block::Shared) == kShape.shared_bytes());
};

template <class S, Copy kCopyA, Copy kCopyB>
__global__ void __launch_bounds__(S::Block::kThreads, S::kResident) pipelined(Problem problem) {
  const Problem p = tile_of<S::kM, S::kN, kBand>(problem, blockIdx.x);
  typename S::Block block(dynamic_shared<typename S::Block::Shared>());
  block.template multiply<kCopyA, kCopyB>(p);
  block.store(p);
}

// NN, NT, TN and TT each have a kernel of their own, and a fifth takes everything else.
template <class S>
auto kernel_for(const Problem& p) {
  constexpr Copy kVectors = Copy::kVectors, kAlongK = Copy::kAlongK;
  const Copy a = fastest_copy(p.a.transposed(), p.m), b = fastest_copy(p.b, p.n);
  if (a == kAlongK && b == kVectors) return pipelined<S, kAlongK, kVectors>;
  if (a == kAlongK && b == kAlongK) return pipelined<S, kAlongK, kAlongK>;
  if (a == kVectors && b == kVectors) return pipelined<S, kVectors, kVectors>;
  if (a == kVectors && b == kAlongK) return pipelined<S, kVectors, kAlongK>;
  return pipelined<S, Copy::kAnyStrides, Copy::kAnyStrides>;
}

template <int kIndex = 0>
void launch_shape(const Problem& p, const Context& context) {
  using S = Shape<kIndex>;
  if constexpr (kIndex + 1 < std::size(kPipelineShapes)) {
    if (!(context.tile == S::kShape.tile)) return launch_shape<kIndex + 1>(p, context);
  }
  const Grid grid{tile_count(p, S::kM, S::kN), S::Block::kThreads, S::kShape.shared_bytes()};
  launch(kernel_for<S>(p), grid, context, p);
}

}  // namespace

void launch_pipelined(const Problem& p, const Context& context) { launch_shape(p, context); }

}  // namespace sgemm
