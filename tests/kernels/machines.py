"""The GPU behind the emulator's interface, and the kernel table as test parameters."""

import functools

import pytest
import torch

import torch_sgemm
from tests.emulator import Plan
from torch_sgemm._extension import _C
from torch_sgemm._tools import plans as planner

KERNELS = {kernel.name: kernel for kernel in _C.kernel_table()}
POLICIES = ["auto", "ieee", "invariant"]
DIRECT_TILE = (128, 128, 32, 1)  # in fp16x3, the variant that reads A where it lies
STATIONARY_TILE = (64, 64, 32, 1)


def tile_of(variant):
    return (*variant.tile, variant.matrices)


def tiles_of(kernel):
    return list(dict.fromkeys(map(tile_of, KERNELS[kernel].variants)))


each_kernel = pytest.mark.parametrize("kernel", KERNELS)
each_choice = pytest.mark.parametrize("kernel", [*KERNELS, *POLICIES])
each_variant = pytest.mark.parametrize(
    "kernel, tile",
    [
        pytest.param(kernel, tile, id=f"{kernel}-{'x'.join(map(str, tile))}")
        for kernel in KERNELS
        for tile in tiles_of(kernel)
    ],
)


def with_fewer_sms(facts, sm_count):
    fields = {name: getattr(facts, name) for name in dir(facts) if name[0] != "_"}
    del fields["architecture"]  # it follows from the others
    for rate in ("fma_flops", "bytes_per_second"):
        fields[rate] *= sm_count / facts.sm_count
    return _C.Device(**fields | {"sm_count": sm_count})


class Gpu:
    device = "cuda"

    def __init__(self, sm_count=None):
        """With `sm_count`, plans are made and launched for a GPU that has only so many SMs."""
        self.facts = planner.device_facts()
        if sm_count:
            self.facts = with_fewer_sms(self.facts, sm_count)
        self.sm_count = self.facts.sm_count

    def kernels(self):
        return {
            name: [tile_of(v) for v in kernel.variants if v.runs_on(self.facts)]
            for name, kernel in KERNELS.items()
            if not kernel.why_unusable(self.facts)
        }

    def plans(
        self,
        kernel,
        a,
        b,
        d,
        c=None,
        alpha=1,
        beta=0,
        workspace_cap=_C.WORKSPACE_CAP,
        activation="none",
        needed="both",
    ):
        problem = planner.problem(a, b, d, c, alpha, beta, activation)
        problem.needed = getattr(_C.Triangle, needed)
        return [
            Plan(
                plan.kernel.name,
                tile_of(plan.variant),
                plan.transposed,
                plan.k_slices,
                plan.workspace_bytes,
                ("rows" if plan.cut[0] else "columns") if plan.rest else "",
                functools.partial(self._run, plan, _C.execute, problem),
            )
            for plan in planner.candidates(problem, kernel, self.facts, workspace_cap)
        ]

    def group_plans(self, a, b, d, ends, workspace_cap=_C.WORKSPACE_CAP):
        by_rows, ends = d.dim() == 2, torch.tensor(ends, dtype=torch.int32, device="cuda")
        problem = planner.problem(a, b, d.expand(len(ends), -1, -1))

        def run(plan):
            return self._run(plan, _C.execute_groups, problem, by_rows, ends.data_ptr())

        return [
            Plan(
                x.kernel.name,
                x.tile,
                x.transposed,
                1,
                x.workspace_bytes,
                "",
                functools.partial(run, x),
            )
            for x in _C.group_candidates(problem, by_rows, self.facts, workspace_cap)
        ]

    def _run(self, plan, execute, *problem):
        """Poisons the workspace first. Returns whether the kernel wrote past its end."""
        size = plan.workspace_bytes
        workspace = torch.full((size + 4096,), 255, dtype=torch.uint8, device="cuda")
        stream = torch.cuda.current_stream().cuda_stream
        execute(*problem, plan, self.facts, stream, workspace.data_ptr())
        return (workspace[size:] != 255).any()

    def transpose(self, x):
        return torch_sgemm.transpose(x)

    def add(self, a, b):
        return torch.ops.sgemm.add(a, b)
