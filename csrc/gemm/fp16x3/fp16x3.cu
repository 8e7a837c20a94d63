#include "gemm/fp16x3/fp16x3.h"

namespace sgemm {

void launch_fp16x3(const Problem& p, const Context& context) {
  const auto prepared_b =
      context.prepared_b ? std::optional(Arena{context.prepared_b}) : std::nullopt;
  const fp16x3::Workspace workspace =
      fp16x3::lay_out_workspace(p, context.slices, {context.workspace}, prepared_b);
  if (prepared_b) fp16x3::launch_check_prepared(p, workspace, context);
  fp16x3::launch_split(p, workspace, context);
  fp16x3::launch_multiply(p, workspace, context);
}

}  // namespace sgemm
