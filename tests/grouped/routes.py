"""What the tests of grouped products share: the forms, and a reference."""

import functools

import torch
import torch.nn.functional as F

import torch_sgemm
from tests.support.backend import StandIn, skip
from tests.support.gpu_room import skip_unless_it_runs
from tests.support.routes import CUDA, enabled_if, on_routes
from tests.support.stand_in.products import spans
from torch_sgemm._extension import _C

# Each form, by the axis that its offsets cut.
GROUPED_FORMS = ("m", "n", "k")
FORMS = (*GROUPED_FORMS, "batch")


def shapes_of(form, groups, m, n, k):
    return (
        (groups, m, k) if form in ("n", "batch") else (m, k),
        (groups, k, n) if form in ("m", "batch") else (k, n),
    )


def offsets(ends, device="cpu"):
    return torch.tensor(ends, dtype=torch.int32, device=device)


def reference(a, b, ends):
    """A differentiable grouped product by masks, in the operands' dtype. They must be finite."""
    if a.dim() == b.dim() == 3:
        return a @ b
    length = a.shape[0] if b.dim() == 3 else b.shape[1] if a.dim() == 3 else a.shape[1]
    member = a.new_zeros(len(ends), length)
    for group, span in enumerate(spans(ends)):
        member[group, span] = 1
    formula = (
        "gm,mk,gkn->mn" if b.dim() == 3 else "gn,gmk,kn->mn" if a.dim() == 3 else "gk,mk,kn->gmn"
    )
    return torch.einsum(formula, member, a, b)


def kernels_for(a, b, offs):
    """The names of the grouped kernels that this GPU would run for operands like these."""
    operands = [x.cpu() for x in (a, b, offs)]
    with StandIn(_C.device_facts(0), kernels={"groups": skip}) as gpu:
        ours(*operands)
    return {launch.kernel for launch in gpu.of_kind("groups")}


on_grouped_routes = functools.partial(
    on_routes, skip_unfit_gpu=lambda: skip_unless_it_runs("grouped")
)
on_every_route = on_grouped_routes("cpu", "lowered", CUDA)
on_our_routes = on_grouped_routes("lowered", CUDA)


def ours(a, b, offs):
    return torch_sgemm.grouped_mm(a, b, offs=offs)


def torchs(a, b, offs):
    return F.grouped_mm(a, b, offs=offs)


def with_gradients(a, b, offs, seed=None, enabled=False):
    """By name, or torch's function under enable(): the result, both gradients and their seed."""
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    with enabled_if(enabled):
        d = (torchs if enabled else ours)(a, b, offs)
        seed = torch.randn_like(d) if seed is None else seed
        return [d.detach(), *torch.autograd.grad(d, (a, b), seed), seed]
