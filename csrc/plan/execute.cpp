#include "plan/execute.h"

#include "core/reshape.h"
#include "gemm/sum_slices.h"

namespace sgemm {
namespace {

Problem panel_at(const Problem& whole, const Panel& first, const Panel& size) {
  Problem p = whole;
  p.batch = at_most(whole.batch - first.batch, size.batch);
  p.m = at_most(whole.m - first.m, size.m);
  p.n = at_most(whole.n - first.n, size.n);
  p.k = at_most(whole.k - first.k, size.k);
  p.a = whole.a.from(first.batch, first.m, first.k);
  p.b = whole.b.from(first.batch, first.k, first.n);
  p.c = whole.c.from(first.batch, first.m, first.n);
  p.d = whole.d.from(first.batch, first.m, first.n);
  if (p.n < whole.n || p.k < whole.k) p.kept_b = nullptr;
  if (first.k > 0) {  // add to what the earlier panels left
    p.beta = 1;
    p.c = {p.d.data, p.d.row_stride, p.d.col_stride, p.d.batch_stride};
  }
  return p;
}

void run_panel(const Problem& panel, const Plan& plan, Context context) {
  const Problem slices = sliced(panel, plan.k_slices, static_cast<float*>(context.workspace));
  context.workspace = static_cast<char*>(context.workspace) + partials_bytes(slices);
  plan.kernel->launch(slices, context);
  if (slices.k_slices > 1) launch_sum_slices(panel, slices.d.data, slices.k_slices, context);
}

}  // namespace

void execute(const Problem& problem, const Plan& plan, const Device& device, void* stream,
             void* workspace) {
  Problem p = simplified(problem);
  if (p.batch == 0 || p.m == 0 || p.n == 0) return;
  const Context context{device, stream, plan.variant->tile, workspace};
  if (p.k == 0) return launch_sum_slices(p, nullptr, 0, context);
  if (plan.transposed) p = p.transposed();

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

}  // namespace sgemm
