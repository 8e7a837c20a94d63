// Serves the requests of __init__.py: a line that names one, then binary numbers and operands.
#include <unistd.h>

#include <cstdio>
#include <optional>
#include <string>

#include "attention_requests.h"
#include "convolution_requests.h"
#include "core/reshape.h"
#include "gemm/real_forms.h"
#include "ladder/memory_bound.h"
#include "linalg_requests.h"
#include "memory.h"
#include "operand.h"
#include "plan/execute.h"
#include "plan/grouped.h"
#include "probe_request.h"
#include "scheduler.h"
#include "slabs.h"
#include "tensor_core.h"

namespace emulator {
namespace {

using namespace sgemm;

constexpr unsigned kMostSecondsPerRequest = 300;

struct Gpu {
  const char* name;
  int capability;
  size_t shared_kib;
  double float64_ratio;
  int code_capability = std::min(capability, 80);  // so no clusters
};
constexpr Gpu kGpus[] = {{"hopper", 90, 227, 0.5},
                         {"blackwell", 100, 227, 0.5},
                         {"blackwell from 7.5", 100, 64, 0.5, 75},
                         {"ampere", 80, 163, 0.5},
                         {"ada", 89, 99, 1 / 64.},
                         {"turing", 75, 64, 1 / 32.}};
Gpu gpu;

Device emulated_device(int sm_count = 4) {
  Device device;
  device.name = "emulator";
  device.capability = gpu.capability;
  device.code_capability = gpu.code_capability;
  device.code_is_specific = gpu.capability == 90;
  device.sm_count = sm_count;
  device.shared_per_block = gpu.shared_kib * 1024;
  device.shared_per_sm = device.shared_per_block + (gpu.capability < 80 ? 0 : 1024);
  device.l2_bytes = 1 << 20;
  device.fma_flops = 5e11 * sm_count;
  device.tensor_ratio = 8;
  device.float64_ratio = gpu.float64_ratio;
  device.tensor_sums = adds_as_ampere ? TensorSums::kAmpere : TensorSums::kHopper;
  device.bytes_per_second = 2.3e10 * sm_count;
  return device;
}

std::string read_line() {
  std::string line;
  for (int c; (c = std::getchar()) != EOF && c != '\n';) line += static_cast<char>(c);
  return line;
}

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
        const SplitEntry halves = entry_at(slabs, row % fp16x3::kTile, k);
        to[k] = halves.high;
        to[depth + k] = halves.low;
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

}  // namespace
}  // namespace emulator

int main(int count, char** arguments) {
  using namespace emulator;
  for (const Gpu& known : kGpus) {
    if (count > 1 && arguments[1] == std::string(known.name)) gpu = known;
  }
  if (!gpu.name) fault("unknown GPU");
  adds_as_ampere = gpu.capability < 90, has_half_instructions = gpu.code_capability < 80;
  for (std::string request; !(request = read_line()).empty(); alarm(0)) {
    alarm(kMostSecondsPerRequest);
    if (request == "kernels") list_kernels();
    if (request == "product") product();
    if (request == "groups") grouped_product();
    if (request == "split") split();
    if (request == "transpose") transpose();
    if (request == "add") add();
    if (request == "complex blocks") complex_blocks();
    if (request == "lift") lift();
    if (request == "probe") serve_probe(emulated_device());
    if (request == "attention") attend(emulated_device());
    serve_convolutions(request, emulated_device);
    serve_linalg(request, emulated_device());
    std::printf("done\n");
    std::fflush(stdout);
  }
}
