// Serves the requests of __init__.py and tests/kernels/test_real_forms.py.
#include <cuda_fp16.h>

#include <cstdio>
#include <optional>

#include "core/reshape.h"
#include "gemm/fp16x3/fp16x3.h"
#include "gemm/real_forms.h"
#include "ladder/memory_bound.h"
#include "plan/execute.h"
#include "plan/grouped.h"
#include "requests.h"

namespace emulator {
namespace {

using namespace sgemm;

void print_tile(const Tile& tile) {
  std::printf("[%d, %d, %d, %d], ", tile.m, tile.n, tile.k, tile.matrices);
}

void list_kernels() {
  std::printf("[");
  for (const Kernel& kernel : kernel_table()) {
    if (!why_unusable(kernel, emulated_device()).empty()) continue;
    std::printf("('%s', [", kernel.name);
    for (const Variant& variant : kernel.variants) {
      if (emulated_device().meets(variant.needs())) print_tile(variant.tile);
    }
    std::printf("]), ");
  }
  std::printf("]\n");
}

void list_plans(const std::vector<Plan>& plans) {
  std::printf("[");
  for (const Plan& plan : plans) {
    std::printf("('%s', ", plan.kernel->name);
    print_tile(plan.variant->tile);
    std::printf("%d, %d, %zu, '%s'), ", plan.transposed, plan.k_slices, plan.workspace_bytes,
                !plan.rest            ? ""
                : plan.cut.is_of_rows ? "rows"
                                      : "columns");
  }
  std::printf("]\n");
}

enum Addend { kNoAddend, kOwnAddend, kAddendIsOutput };

// Runs one of the candidate plans, or lists them if its number is negative.
void product() {
  const std::optional<Choice> choice = parse_choice(read_line());
  if (!choice) fault("unknown kernel");
  const int64_t number = read_integer(), workspace_cap = read_integer();
  const Device device = emulated_device(read_integer());
  const int64_t addend = read_integer();
  const auto activation = static_cast<Activation>(read_integer());
  const float alpha = read_real(), beta = read_real();
  const int64_t gram = read_integer();  // 0, or one more than the Triangle that is needed
  const Operand a, b, d;
  std::optional<Operand> c;
  if (addend == kOwnAddend) c.emplace();
  const Input c_view = c ? c->input() : addend == kAddendIsOutput ? d.input() : Input{};
  Problem problem{d.batch,   d.rows,    d.cols, a.cols,     alpha,     beta,
                  a.input(), b.input(), c_view, d.output(), activation};
  if (gram) problem.b = problem.a.transposed(), problem.needed = static_cast<Triangle>(gram - 1);

  const std::vector<Plan> plans = candidates({problem, *choice, size_t(workspace_cap)}, device);
  if (number < 0) return list_plans(plans);
  const Allocation workspace(plans.at(number).workspace_bytes);
  execute(problem, plans[number], {device, nullptr, {}, {}, workspace.data()});
  d.send();
}

// Like product().
void grouped_product() {
  const int64_t number = read_integer(), workspace_cap = read_integer();
  const auto axis = static_cast<GroupedAxis>(read_integer());
  std::vector<int32_t> ends(read_integer());
  for (int32_t& end : ends) end = read_integer();
  const Operand a, b, d;
  GroupedProblem p{axis,      int64_t(ends.size()), d.rows,    d.cols,
                   a.cols,    ends.data(),          a.input(), b.input(),
                   d.output()};
  p.a.batch_stride = (axis == GroupedAxis::kRows ? p.d.batch_stride : p.b.batch_stride) = 0;

  const Device device = emulated_device();
  const std::vector<GroupedPlan> plans = group_candidates(p, device, workspace_cap);
  if (number >= 0) {
    const Allocation workspace(plans.at(number).workspace_bytes);
    execute_groups(p, plans[number], {device, nullptr, {}, {}, workspace.data()});
    return d.send();
  }
  std::printf("[");
  for (const GroupedPlan& plan : plans) {
    std::printf("('%s', ", plan.kernel->name);
    print_tile(plan.variant->tile);
    std::printf("%d, 1, %zu, ''), ", plan.transposed, plan.workspace_bytes);
  }
  std::printf("]\n");
}

// As the tensor cores read it.
float entry_of(const fp16x3::Slab::Plane& plane, int row, int k) {
  const uint32_t pair =
      plane.core_matrices[row / 8][k % fp16x3::kStepK / 8][row % 8].pairs[k % 8 / 2];
  return __half2float({static_cast<uint16_t>(pair >> k % 2 * 16)});
}

// fp16x3's first pass. Each row of the answer holds its highs, its lows, and then its Scale.
void split() {
  const int64_t k_slices = read_integer(), wants_b = read_integer();
  const Operand a, b, answer;
  const Problem p{a.batch, a.rows, b.cols, a.cols, 1, 0, a.input(), b.input()};
  const Slices slices = slices_of(p.k, k_slices);
  const Allocation memory(fp16x3::lay_out_workspace(p, slices, {}).bytes);
  const fp16x3::Workspace w = fp16x3::lay_out_workspace(p, slices, {memory.data()});
  fp16x3::launch_split(p, w, {emulated_device(), nullptr, {}, slices});

  const fp16x3::SplitOperand& operand = wants_b ? w.b : w.a;
  const int depth = w.steps * fp16x3::kStepK;
  for (int part = 0; part < answer.batch; ++part) {
    for (int row = 0; row < answer.rows; ++row) {
      float* to = answer.output().from(part, row, 0).data;
      const auto* slabs = operand.slabs + operand.tile_index(part, row / fp16x3::kTile) * w.steps;
      for (int k = 0; k < depth; ++k) {
        const fp16x3::Slab& slab = slabs[k / fp16x3::kStepK];
        to[k] = entry_of(slab.high, row % fp16x3::kTile, k);
        to[depth + k] = entry_of(slab.low, row % fp16x3::kTile, k);
      }
      std::memcpy(to + 2 * depth, operand.scales_from(part, row), 3 * sizeof(float));
    }
  }
  answer.send();
}

void transpose() {
  const Operand from, to;
  launch_transpose(from.input(), to.output().data, from.batch, from.rows, from.cols,
                   {emulated_device(), nullptr});
  to.send();
}

void add() {
  const Operand a, b, sum;
  launch_add(a.input().data, b.input().data, sum.output().data, sum.cols,
             {emulated_device(), nullptr});
  sum.send();
}

void complex_blocks() {
  const float c = read_real(), t = read_real();
  const bool makes_blocks = read_integer();
  const Operand parts, blocks;
  Output entries = parts.output();
  entries.col_stride = 2;
  launch_complex_blocks(
      {parts.batch, parts.rows, parts.cols / 2, entries, blocks.output().data, c, t, makes_blocks},
      {emulated_device(), nullptr});
  (makes_blocks ? blocks : parts).send();
}

void lift() {
  const bool is_left = read_integer();
  const Operand x, lifted;
  launch_lift({x.batch, x.rows, x.cols, x.input(), lifted.output().data, is_left},
              {emulated_device(), nullptr});
  lifted.send();
}

const Requests kRequests{{"kernels", list_kernels},          {"product", product},
                         {"groups", grouped_product},        {"split", split},
                         {"transpose", transpose},           {"add", add},
                         {"complex blocks", complex_blocks}, {"lift", lift}};

}  // namespace
}  // namespace emulator
