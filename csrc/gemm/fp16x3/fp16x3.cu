#include "gemm/fp16x3/fp16x3.h"

#include "gemm/fp16x3/variants.h"

namespace sgemm {

void launch_fp16x3(const Problem& p, const Context& context) {
  using namespace fp16x3;
  const auto prepared_b =
      context.prepared_b ? std::optional(Arena{context.prepared_b}) : std::nullopt;
  const Slabs slabs = slabs_of(*context.variant, p.is_gram() && !prepared_b);
  const Workspace workspace =
      lay_out_workspace(p, context.slices, {context.workspace}, prepared_b, slabs);
  launch_split(p, workspace, context);
  if (!context.device.has(kWgmma)) return launch_multiply_ampere(p, workspace, context);
  if (slabs == Slabs::kOfBAlone) return stationary::launch_multiply(p, workspace, context);
  if (slabs == Slabs::kOfB) return launch_multiply_direct(p, workspace, context);
  const bool has_short_k = is_short(p, workspace) && !mirrors(p, workspace, context);
  (has_short_k ? launch_multiply_short : launch_multiply)(p, workspace, context);
}

void launch_fp16x3_groups(const GroupPanel& panel, const Context& context) {
  fp16x3::Workspace workspace = fp16x3::lay_out_groups(panel, {context.workspace});
  fp16x3::launch_split_groups(panel, workspace, context);
  if (panel.transposed) std::swap(workspace.a, workspace.b);
  (context.device.has(kWgmma) ? fp16x3::launch_multiply_groups
                              : fp16x3::launch_multiply_groups_ampere)(panel, workspace, context);
}

}  // namespace sgemm
