"""How much of a product fp16x3 cannot certify."""

import torch
from torch import Tensor

from torch_sgemm._extension import _C

from .. import plans


def recomputed_share(a: Tensor, b: Tensor) -> float:
    """The share of a @ b, two CUDA matrices, that fp16x3 recomputes in float32 FMA."""
    result = a.new_empty(len(a), b.shape[1])
    with torch.cuda.device(a.device):
        problem = plans.problem(a, b, result)
        candidates = plans.uncut(plans.candidates(problem, "fp16x3", workspace_cap=2**62))
        plan = next(x for x in candidates if not x.variant.holds_a)
        workspace = torch.zeros(plan.workspace_bytes, dtype=torch.uint8, device=a.device)
        plans.run(problem, plan, workspace)
    words = workspace[_C.fp16x3_failure_counts(problem, plan)].view(torch.int16)
    counts = words & 0x3FFF  # the other two bits are flags
    return int(counts.sum()) / max(result.numel() * plan.k_slices, 1)
