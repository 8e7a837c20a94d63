"""Runs a float32 program in float64, on the same values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .program import Outputs, Step

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def _widened(x: Any) -> Any:
    if isinstance(x, nn.Module):
        return x._apply(_widened)  # double() would leave complex weights as they are
    return x.to(_WIDER.get(x.dtype, x.dtype))


class _WithoutFloat32(TorchFunctionMode):
    """Libraries cast to float32 by name: in norms, rotary angles, routers and spectra."""

    def __torch_function__(
        self, function: Callable, types: Any, arguments: Sequence = (), keywords: Any = None
    ) -> Any:
        def wider(x: Any) -> Any:
            return _WIDER.get(x, x) if isinstance(x, torch.dtype) else x

        keywords = {name: wider(x) for name, x in (keywords or {}).items()}
        if function is torch.randn:  # float64 would draw other numbers
            return function(*arguments, **keywords | {"dtype": torch.float32}).double()
        if function is Tensor.float:
            function = Tensor.double
        return function(*map(wider, arguments), **keywords)


def in_float64(step: Step) -> Outputs:
    """The step's modules stay in float64."""
    arguments = [_widened(x) for x in step.args]
    with torch.compiler.set_stance("force_eager"), _WithoutFloat32():
        return step.func(*arguments, **step.keywords)


def errors(outputs: Outputs, exact: Outputs) -> dict[str, float]:
    """Norm-wise, with all gradients taken together."""

    def error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
        norms = [
            torch.stack([(x - y).norm(), y.norm()]) for x, y in zip(found, expected, strict=True)
        ]
        difference, size = torch.stack(norms).norm(dim=0)
        return float(difference / size)

    parts = {"result": error([outputs.result], [exact.result])}
    if exact.gradients:
        parts["gradients"] = error(outputs.gradients, exact.gradients)
    return parts
