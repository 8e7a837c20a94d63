"""Runs the solvers at any size: on the GPU, and on the CPU with a stand-in for it."""

import functools

import pytest
import torch

from tests.support.backend import StandIn, adjusted
from tests.support.routes import CUDA
from tests.support.stand_in.linalg import KERNELS
from torch_sgemm import enable
from torch_sgemm._extension import _C

gels = functools.partial(torch.linalg.lstsq, driver="gels")  # the default only on a GPU


def on_our_kernels(device, work, leaf_order=_C.LEAF_ORDER):
    """Returns what work() does, and fails unless our kernels ran in it."""
    results = []
    if device == "cpu":
        with StandIn(leaf_order=leaf_order) as gpu:
            results.append(work())
        steps = [launch for launch in gpu.launches if launch.kind in KERNELS]
    else:
        with adjusted(take=True, leaf_order=leaf_order):
            launches = _C.report_launches(lambda: results.append(work()))
        steps = [launch for launch in launches if "linalg" in launch.function]
    assert steps, "torch solved it"
    return results[0]


def with_tiny_leaves(test):
    @pytest.mark.parametrize("device", ["cpu", CUDA])
    @functools.wraps(test)
    def run(device, **arguments):
        on_our_kernels(device, lambda: test(device=device, **arguments), leaf_order=2)

    return run


def ours(function, *arguments, **options):
    """Fails if this very call is torch's."""
    with enable() as counts:
        result = function(*arguments, **options)
    assert ": 1 taken, 0 left" in counts.report() and "because" not in counts.report()
    return result


LAYOUTS = {
    "by_rows": lambda x: x.contiguous(),
    "by_columns": lambda x: x.mT.contiguous().mT,
    "gaps": lambda x: torch.stack([x, x * torch.nan], -1)[..., 0],
    "batch_innermost": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "negated": lambda x: (-x)._neg_view(),
}
