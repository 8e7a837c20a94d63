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

constexpr unsigned kBand = 2;  // so that small products have several bands

struct Storage {
  TileRepair::Storage repair[kRepairGroups];
  StagedTile staged;
};

// What the instructions read: the high halves, and both halves by turns of eight.
struct Row {
  std::vector<Factor> high, mixed;
  Shrinkage shrinkage;
};

std::vector<Row> read_rows(const SplitRows& from, int steps, int count, bool high_first) {
  const int depth = steps * kStepK;
  std::vector<Row> rows(count, {std::vector<Factor>(depth), std::vector<Factor>(2 * depth)});
  for (int i = 0; i < count; ++i) {
    rows[i].shrinkage = from.scales[i].shrinkage;
    for (int k = 0; k < depth; ++k) {
      const auto [high, low] = emulator::entry_at(from.slabs, from.first_row + i, k);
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

template <class Schedule>
__global__ void multiply(Problem p, Workspace w, Schedule schedule) {
  Storage& shared = dynamic_shared<Storage>();
  if (threadIdx.x == 0) shared.staged.any_failed = false;
  __syncthreads();
  for (unsigned tile = blockIdx.x; tile < schedule.tiles(); tile += gridDim.x) {
    const TileWork work = schedule.work(p, w, tile);
    if (threadIdx.x == 0) {
      const int rows = at_most(work.p.m, schedule.tile_rows()), cols = at_most(work.p.n, kTile);
      const std::vector<Row> a = read_rows(work.a, work.steps, rows, true);
      const std::vector<Row> b = read_rows(work.b, work.steps, cols, false);
      for (int row = 0; row < rows; ++row) {
        for (int col = 0; col < cols; ++col)
          shared.staged.at(row, col) = scaled_product(a[row], b[col]);
      }
    }
    __syncthreads();
    constexpr int kGroupsForWarp = 4;
    const int first = threadIdx.x / warpSize * kGroupsForWarp, end = first + kGroupsForWarp;
    if (first * kGroupRows < schedule.tile_rows()) {
      Certifier<Activate>(work, w, shared.staged, first, end).store();
      store_mirror<Activate>(p, w, schedule, tile, shared.staged, first, end);
    }
    __syncthreads();
  }
  if (shared.staged.any_failed) repair_failures<Activate>(shared.repair, p, w, schedule);
}

template <class Schedule>
void launch_tiles(const Problem& p, const Workspace& w, const Schedule& schedule, int64_t tiles,
                  const Context& context) {
  launch(multiply<Schedule>,
         {at_most(tiles, context.device.sm_count), kRepairGroups * Warpgroup::kThreads,
          sizeof(Storage)},
         context, p, w, schedule);
}

}  // namespace

void launch_multiply(const Problem& p, const Workspace& w, const Context& context) {
  with_schedule<kBand>(p, w, context, [&](const auto& schedule, auto) {
    launch_tiles(p, w, schedule, schedule.tiles(), context);
  });
}

void launch_multiply_groups(const GroupPanel& panel, const Workspace& w, const Context& context) {
  const GroupSchedule schedule(panel, context);
  launch_tiles(panel.as_computed(), w, schedule, schedule.most_tiles(panel), context);
}

}  // namespace sgemm::fp16x3
