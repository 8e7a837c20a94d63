#include "gemm/fp16x3/fp16x3.h"

#include "gemm/fp16x3/direct.h"

namespace sgemm {

void launch_fp16x3(const Problem& p, const Context& context) {
  const auto prepared_b =
      context.prepared_b ? std::optional(Arena{context.prepared_b}) : std::nullopt;
  if (prepared_b) fp16x3::launch_check_prepared(p, context);
  if (context.tile == fp16x3::kDirectTile) {
    const fp16x3::Workspace workspace =
        fp16x3::lay_out_direct(p, context.slices, {context.workspace}, prepared_b);
    fp16x3::Workspace only_b = workspace;
    only_b.a = {};
    if (!prepared_b) fp16x3::launch_split(fp16x3::without_a(p), only_b, context);
    return fp16x3::launch_multiply_direct(p, workspace, context);
  }
  const fp16x3::Workspace workspace = fp16x3::lay_out_workspace(
      p, context.slices, {context.workspace}, prepared_b, !prepared_b && p.is_gram());
  fp16x3::launch_split(p, workspace, context);
  fp16x3::launch_multiply(p, workspace, context);
}

void launch_fp16x3_groups(const GroupPanel& panel, const Context& context) {
  fp16x3::Workspace workspace = fp16x3::lay_out_groups(panel, {context.workspace});
  fp16x3::launch_split_groups(panel, workspace, context);
  if (panel.transposed) std::swap(workspace.a, workspace.b);
  fp16x3::launch_multiply_groups(panel, workspace, context);
}

}  // namespace sgemm
