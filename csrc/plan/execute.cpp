#include "plan/execute.h"

#include "core/reshape.h"
#include "gemm/fp16x3/fp16x3.h"
#include "gemm/list_pieces.h"
#include "gemm/sum_slices.h"
#include "plan/grouped.h"

namespace sgemm {
namespace {

Problem with_d_as_addend(Problem p) {
  p.beta = 1;
  p.c = {p.d.data, p.d.row_stride, p.d.col_stride, p.d.batch_stride};
  return p;
}

Problem panel_at(const Problem& whole, const Panel& first, const Panel& size) {
  Problem p = whole.from(first.batch, first.m, first.n, first.k);
  p.batch = at_most(p.batch, size.batch);
  p.m = at_most(p.m, size.m);
  p.n = at_most(p.n, size.n);
  p.k = at_most(p.k, size.k);
  // Each panel of K adds to what the earlier ones left, and only the last sees the whole sum.
  if (first.k + p.k < whole.k) p.activation = Activation::kNone;
  return first.k > 0 ? with_d_as_addend(p) : p;
}

void run_panel(const Problem& panel, const Plan& plan, Context context) {
  if (plan.kernel->role == Role::kTeaching && panel.activation != Activation::kNone) {
    Problem plain = panel;
    plain.activation = Activation::kNone;
    run_panel(plain, plan, context);
    return launch_sum_slices(with_d_as_addend(panel), nullptr, 0, context);
  }
  const Slices slices = context.slices = slices_of(panel.k, plan.k_slices);
  float* const partials = static_cast<float*>(context.workspace);
  context.workspace = static_cast<char*>(context.workspace) + partials_bytes(panel, slices);
  plan.kernel->launch(into_partials(panel, slices, partials), context);
  if (slices.count > 1) launch_sum_slices(panel, partials, slices.count, context);
}

void run_panels(Problem p, const Plan& plan, Context context) {
  if (plan.transposed) p = p.transposed();
  context.variant = plan.variant, context.tile = plan.variant->tile;
  if (!plan.uses_prepared_b) context.prepared_b = nullptr;

  const Panel& size = plan.panel;
  for (int64_t matrix = 0; matrix < p.batch; matrix += size.batch) {
    for (int64_t row = 0; row < p.m; row += size.m) {
      for (int64_t col = 0; col < p.n; col += size.n) {
        for (int64_t k = 0; k < p.k; k += size.k) {
          run_panel(panel_at(p, {matrix, row, col, k}, size), plan, context);
        }
      }
    }
  }
}

}  // namespace

void execute(const Problem& problem, const Plan& plan, Context context) {
  Problem p = simplified(problem);
  if (p.batch == 0 || p.m == 0 || p.n == 0) return;
  if (p.k == 0) return launch_sum_slices(p, nullptr, 0, context);
  if (plan.rest) {
    const auto [first, rest] = parts_of(p, plan.cut);
    run_panels(simplified(first), plan, context);
    context.prepared_b = context.workspace;
    context.workspace = static_cast<char*>(context.workspace) + plan.bytes_left_to_rest;
    return run_panels(simplified(rest), *plan.rest, context);
  }
  if (plan.uses_prepared_b) launch_fp16x3_check_prepared(p, context);
  run_panels(p, plan, context);
}

void execute_groups(const GroupedProblem& p, const GroupedPlan& plan, Context context) {
  const Arena whole_workspace{context.workspace};
  context.variant = plan.variant, context.tile = plan.variant->tile;
  for (int64_t group = 0; group < p.groups; group += plan.panel.batch) {
    for (int64_t row = 0; row < p.m; row += plan.panel.m) {
      for (int64_t col = 0; col < p.n; col += plan.panel.n) {
        GroupPanel panel = group_panel(p, plan, {group, row, col});
        Arena arena = whole_workspace;
        panel.lay_out_list(arena);
        context.workspace = arena.take<char>(0);
        launch_list_pieces(p, panel, group + row + col == 0, context);
        plan.kernel->groups.launch(panel, context);
      }
    }
  }
}

}  // namespace sgemm
