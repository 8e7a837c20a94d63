// A model of the sums that wgmma forms, between the product's own split pass, guard and repair.
#include <vector>

#include "device/launch.cuh"
#include "device/tiling.cuh"
#include "kernels/tensor_core/fp16x3_certify.cuh"
#include "kernels/tensor_core/fp16x3_repair.cuh"
#include "slabs.h"
#include "tensor_core.h"

namespace sgemm::fp16x3 {
namespace {

using emulator::Factor;
constexpr int kInstructionK = 16, kSmallestExponent = -14, kWarps = 4 * kRepairGroups;

struct Storage {
  HalfRepair::Storage repair[kRepairGroups];
  StagedTile staged;
};

// What the instructions read: the high halves, and both halves by turns of eight.
struct Row {
  std::vector<Factor> high, mixed;
  Shrinkage shrinkage;
};

std::vector<Row> read_rows(const SplitOperand& operand, int steps, unsigned part, unsigned first,
                           int count, bool high_first) {
  Slab* slabs = operand.slabs + operand.tile_index(part, first / kTile) * steps;
  const int depth = steps * kStepK;
  std::vector<Row> rows(count, {std::vector<Factor>(depth), std::vector<Factor>(2 * depth)});
  for (int i = 0; i < count; ++i) {
    rows[i].shrinkage = operand.scales_from(part, first)[i].shrinkage;
    for (int k = 0; k < depth; ++k) {
      const auto [high, low] = emulator::entry_at(slabs, first % kTile + i, k);
      Factor* mixed = &rows[i].mixed[k / 8 * 16 + k % 8];
      mixed[high_first ? 0 : 8] = rows[i].high[k] = {high, kSmallestExponent};
      mixed[high_first ? 8 : 0] = {low, kSmallestExponent};
    }
  }
  return rows;
}

float scaled_product(const Row& a, const Row& b) {
  constexpr auto add = emulator::add_products<kInstructionK>;
  float total = 0, chunk = 0, cross = 0;
  for (size_t k = 0; k < a.high.size(); k += kInstructionK) {
    chunk = add(chunk, &a.high[k], &b.high[k]);
    for (size_t at : {2 * k, 2 * k + kInstructionK}) cross = add(cross, &a.mixed[at], &b.mixed[at]);
    if ((k + kInstructionK) % kChunkK == 0) total += chunk, chunk = 0;
  }
  return joined(total, cross, expected_loss(a.shrinkage, b.shrinkage));
}

__global__ void multiply(Problem p, Workspace w, int tile_rows) {
  Storage& shared = dynamic_shared<Storage>();
  const TilePosition position = tile_position(blockIdx.x, ceil_div(p.m, tile_rows), w.b.tiles, 1);
  const Corner at{position.part, position.row * tile_rows, position.col * kTile};
  Problem tile = p.part(at.part, at.row, at.col);
  tile.m = at_most(tile.m, tile_rows);
  tile.n = at_most(tile.n, kTile);

  if (threadIdx.x == 0) {
    const std::vector<Row> a = read_rows(w.a, w.steps, at.part, at.row, tile.m, true);
    const std::vector<Row> b = read_rows(w.b, w.steps, at.part, at.col, tile.n, false);
    for (int row = 0; row < tile.m; ++row) {
      for (int col = 0; col < tile.n; ++col) {
        shared.staged.at(row, col) = scaled_product(a[row], b[col]);
      }
    }
    shared.staged.any_failed = false;
  }
  __syncthreads();
  const int first_group = threadIdx.x / warpSize * (kGroups / kWarps);
  if (first_group * kGroupRows < tile_rows) {
    Certifier(p, w, at, shared.staged, first_group, first_group + kGroups / kWarps).store();
  }
  __syncthreads();
  if (!shared.staged.any_failed) return;
  HalfRepair repair(shared.repair[threadIdx.x / Warpgroup::kThreads]);
  repair_tile(repair, p, w, at, tile_rows);
}

}  // namespace

void launch_multiply(const Problem& p, const Workspace& w, const Context& context) {
  const Grid grid{tile_count(p, context.tile.m, kTile), 32 * kWarps, sizeof(Storage)};
  launch(multiply, grid, context, p, w, context.tile.m);
}

}  // namespace sgemm::fp16x3
