// Chooses between the two ways forward, and between us and torch.
#include "attention/workspace.h"

namespace sgemm::attention {

size_t forward_workspace_bytes(const Problem& p, const Device& device) {
  if (is_for_decoding(p)) return decoding_workspace_bytes(p, device);
  return lay_out_workspace(p, Direction::kForward, {}).bytes;
}

size_t backward_workspace_bytes(const Problem& p) {
  return lay_out_workspace(p, Direction::kBackward, {}).bytes;
}

void launch_forward(const Problem& p, const Context& context) {
  if (is_for_decoding(p)) return launch_decoding(p, context);
  const Workspace w = lay_out_workspace(p, Direction::kForward, {context.workspace});
  launch_survey_mask(p, w, context);
  launch_split(p, {}, w, context);
  launch_weighted_sums(p, w, context);
}

bool beats_torch(const Problem& p, bool, const Device&) {
  return double(p.batch) * p.heads * p.queries * p.keys > 1e5;
}

}  // namespace sgemm::attention
