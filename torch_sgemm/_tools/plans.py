"""Lists the plans for a product and runs any one of them, for tests and tuning."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_sgemm._extension import _C
from torch_sgemm._inspect import Device, Plan, Problem, describe, device_facts  # noqa: F401

_TAKING_ALL = _C.Backend(take=True, take_depthwise=True, unfuse=False)


@contextlib.contextmanager
def forced() -> Iterator[None]:
    """enable() takes all that it can, however small or depthwise, and fuses all attention."""
    _C.replace_backend(_TAKING_ALL)
    try:
        yield
    finally:
        _C.replace_backend(None)


def obstacles(device: Device | None = None, under_enable: bool = False) -> dict[str, str | None]:
    """For each op, why none of its calls reaches our kernels; by default on the current GPU."""
    return dict(_C.obstacles(device or device_facts(), under_enable))


def problem(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 0,
    activation: str = "none",
) -> Problem:
    """d = activation(alpha a b + beta c), for matrices or batches. It holds only addresses."""
    batch, m, n = d.shape if d.dim() == 3 else (1, *d.shape)
    k = a.shape[-1]

    def view(x: Tensor, rows: int, cols: int) -> tuple[int, int, int, int]:
        batch_stride, row_stride, col_stride = x.expand(batch, rows, cols).stride()
        return x.data_ptr(), row_stride, col_stride, batch_stride

    addend = {} if c is None else {"c": view(c, m, n), "beta": beta}
    views = view(a, m, k), view(b, k, n), view(d, m, n)
    last = getattr(_C.Activation, activation)
    return _C.Problem(batch, m, n, k, *views, alpha=alpha, activation=last, **addend)


def candidates(
    problem: Problem,
    kernel: str = "auto",
    device: Device | None = None,
    workspace_cap: int = _C.WORKSPACE_CAP,
) -> list[Plan]:
    """Every legal plan, the best first; by default for the current GPU."""
    return list(_C.candidates(problem, device or device_facts(), kernel, workspace_cap))


def uncut(plans: list[Plan]) -> list[Plan]:
    """Those that run one variant on the whole product."""
    return [plan for plan in plans if not plan.rest]


def run(
    problem: Problem, plan: Plan, workspace: Tensor | None = None, device: Device | None = None
) -> None:
    """Runs the plan on the current GPU and stream. A workspace needs `plan.workspace_bytes`."""
    if workspace is None:
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    stream = torch.cuda.current_stream().cuda_stream
    _C.execute(problem, plan, device or device_facts(), stream, workspace.data_ptr())
