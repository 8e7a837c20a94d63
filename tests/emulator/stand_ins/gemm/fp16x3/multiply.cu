// A model of the sums that wgmma forms, between the product's own split pass, guard and repair.
#include <vector>

#include "gemm/fp16x3/certify.cuh"
#include "gemm/fp16x3/repair.cuh"
#include "runtime/launch.cuh"
#include "slabs.h"
#include "tensor_core.h"

namespace sgemm::fp16x3 {
namespace {

using emulator::Factor;
constexpr int kInstructionK = 16, kSmallestExponent = -14;

using Scheduler = TileScheduler<2>;  // so that small products have several bands

struct Storage {
  TileRepair::Storage repair[kRepairGroups];
  StagedTile staged;
};

// What the instructions read: the high halves, and both halves by turns of eight.
struct Row {
  std::vector<Factor> high, mixed;
  Shrinkage shrinkage;
};

std::vector<Row> read_rows(const SplitOperand& operand, int steps, unsigned part, unsigned first,
                           int count) {
  const bool high_first = operand.first_high == 0;
  const int depth = steps * kStepK;
  std::vector<Row> rows(count, {std::vector<Factor>(depth), std::vector<Factor>(2 * depth)});
  for (int i = 0; i < count; ++i) {
    rows[i].shrinkage = operand.scales_from(part, first)[i].shrinkage;
    for (int k = 0; k < depth; ++k) {
      const auto [high, low] = emulator::entry_at(operand, steps, part, first + i, k);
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
  return joined(total, cross, a.shrinkage, b.shrinkage);
}

__global__ void multiply(Problem p, Workspace w, Scheduler scheduler) {
  Storage& shared = dynamic_shared<Storage>();
  if (threadIdx.x == 0) shared.staged.any_failed = false;
  for (unsigned index = blockIdx.x; index < scheduler.tiles(); index += gridDim.x) {
    const TileCorner at = scheduler.corner(index);
    const Problem tile = scheduler.problem(p, index);
    if (threadIdx.x == 0) {
      const std::vector<Row> a = read_rows(w.a, w.steps, at.part, at.row, tile.m);
      const std::vector<Row> b = read_rows(w.b, w.steps, at.part, at.col, tile.n);
      for (int row = 0; row < tile.m; ++row) {
        for (int col = 0; col < tile.n; ++col)
          shared.staged.at(row, col) = scaled_product(a[row], b[col]);
      }
    }
    __syncthreads();
    constexpr int kGroupsForWarp = 4;
    const int first_group = threadIdx.x / warpSize * kGroupsForWarp;
    if (first_group * kGroupRows < scheduler.tile_rows()) {
      Certifier<Activate>(p, w, at, shared.staged, first_group, first_group + kGroupsForWarp)
          .store();
    }
    __syncthreads();
  }
  if (shared.staged.any_failed) repair_failures<Activate>(shared.repair, p, w, scheduler);
}

}  // namespace

void launch_multiply(const Problem& p, const Workspace& w, const Context& context) {
  const Scheduler scheduler(p, context);
  launch(multiply,
         {at_most(scheduler.tiles(), context.device.sm_count), kRepairGroups * Warpgroup::kThreads,
          sizeof(Storage)},
         context, p, w, scheduler);
}

}  // namespace sgemm::fp16x3
