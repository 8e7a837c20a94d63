"""All that the package uses of torch's private Python. For each part that this torch lacks there
is a substitute that does less, and a line in `report()`."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

MISSING: list[str] = []


def _find(module: str, name: str, substitute: Any, loss: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        MISSING.append(f"{module}.{name}, so {loss}")
        return substitute


_NOT_TRACED = "compilers may trace torch's ops in place of those called by name"
_NOT_OUR_OP = "a solver called by name leaves its backward pass to torch"

FakeTensor = _find("torch._subclasses.fake_tensor", "FakeTensor", Tensor, _NOT_TRACED)
_FunctionalTensor = _find(
    "torch._subclasses.functional_tensor", "FunctionalTensor", Tensor, _NOT_TRACED
)

# Our ops take these. Any other subclass has rules of its own for torch's functions.
PLAIN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, _FunctionalTensor)

# Given a function that makes a context manager, and the function to decorate.
context_decorator = _find(
    "torch.utils._contextlib",
    "context_decorator",
    lambda make_context, function: make_context()(function),
    "@enable() does not hold inside a generator",
)

when_cuda_starts: Callable[[Callable[[], None]], None] = _find(
    "torch.cuda", "_lazy_call", lambda _: None, "an unmeasured GPU may get no warning"
)

_are_transforms_active = _find(
    "torch._C", "_are_functorch_transforms_active", lambda: True, _NOT_OUR_OP
)
_find("torch.autograd.forward_ad", "_current_level", None, _NOT_OUR_OP)


def may_be_transformed() -> bool:
    """By torch.func, or by forward mode."""
    return _are_transforms_active() or getattr(forward_ad, "_current_level", 0) >= 0


def raise_if_failed(info: Tensor, function: str) -> None:
    """torch's own error for a solver's `info`."""
    torch.ops.aten._linalg_check_errors(info, function, is_matrix=info.dim() == 0)


attention_math = _find(
    "torch", "_scaled_dot_product_attention_math", None, "attention cannot be checked"
)


def fill_as_attentions_dropout(numbers: Tensor, dropout_p: float, seed: int, offset: int) -> None:
    torch.ops.aten._fill_mem_eff_dropout_mask_(numbers, dropout_p, seed, offset)


for _name in ("_prepare_profiler", "_enable_profiler", "_disable_profiler"):
    _find("torch.autograd.profiler", _name, None, "there is no profile of the GPU")
_profiler: Any = torch.autograd.profiler


class GpuTracer:
    """torch's public profilers tell compiled code to mark its kernels, which would look like ops.

    A process can have only one trace at a time. Until close(), `give_way` is called before any
    other begins.
    """

    def __init__(self, give_way: Callable[[], None]) -> None:
        self._give_way = give_way
        self._prepare: Any = getattr(_profiler, "_prepare_profiler", None)
        _profiler._prepare_profiler = self._prepare_another

    def _prepare_another(self, *arguments: Any, **keywords: Any) -> None:
        self._give_way()
        self._prepare(*arguments, **keywords)

    @staticmethod
    def is_another_running() -> bool:
        return getattr(_profiler, "_is_profiler_enabled", False)

    def begin(self) -> None:
        trace = _profiler.profile(use_cpu=False, use_device="cuda", use_kineto=True)
        self._prepare(trace.config(), trace.kineto_activities)
        _profiler._enable_profiler(trace.config(), trace.kineto_activities)

    def end(self) -> list[Any]:
        return _profiler._disable_profiler().events()

    def close(self) -> None:
        if _profiler._prepare_profiler == self._prepare_another:
            _profiler._prepare_profiler = self._prepare
