// Groups have no weights of their own: they are costed as a batch of products.
#include <algorithm>

#include "plan/costs/choices.h"
#include "plan/grouped.h"

namespace sgemm {

// That of a batch of groups of the mean size, but with the padding that uneven ones have.
double predicted_seconds(const GroupedProblem& whole, const GroupedPlan& plan,
                         const CostModel& model) {
  const bool by_rows = whole.axis == GroupedAxis::kRows;
  const GroupPanel panel = group_panel(whole, plan, {});
  Problem p = panel.problem;
  p.m = whole.m, p.n = whole.n;
  int64_t& length = by_rows ? p.m : p.k;
  p.batch = std::min(whole.groups, length);
  length = ceil_div(length, p.batch);
  const int unit = by_rows ? panel.piece_length : plan.variant->tile.k;
  const double padding = std::max<double>(length + unit / 2, unit) / round_up(length, unit);
  // No matrix is shared. The strides need only keep the alignment.
  if (!p.a.batch_stride) p.a.batch_stride = panel.cuts_runs_of_a() ? 1 : 4;
  if (!p.b.batch_stride) p.b.batch_stride = panel.cuts_runs_of_b() ? 1 : 4;
  Amounts amounts = model.amounts(plan.transposed ? p.transposed() : p, {1, p.k}, OfB::kSplit);
  for (const Amount amount : {kSteps, kSerialSteps}) amounts[amount] *= padding;
  if (by_rows) amounts[kUnpaddedSteps] *= padding, amounts[kTiles] *= padding;
  amounts[kPreparedBytes] *= ceil_div(whole.n, plan.panel.n);
  return model.seconds(amounts);
}

bool is_clear_win(const GroupedProblem& p, const Device& device) {
  const int64_t length = p.axis == GroupedAxis::kRows ? p.m : p.k;
  const int64_t groups = std::min(p.groups, length), mean = ceil_div(length, groups);
  const Problem one = p.axis == GroupedAxis::kRows ? dense_problem(1, mean, p.n, p.k)
                                                   : dense_problem(1, p.m, p.n, mean);
  return groups * remembered_plan({one, {Policy::kIeee}}, device).seconds >
         kClearMargin * plan_groups(p, device, kWorkspaceCap).seconds;
}

}  // namespace sgemm
