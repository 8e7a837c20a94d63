"""enable() and disable(): our kernels behind torch's own ops, for the whole process."""

import functools
import inspect
import re
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from . import _switch
from ._extension import _C
from ._torch_private import MISSING, context_decorator, when_cuda_starts

_MEASURED_GPUS = re.compile(r"\bH[12]00\b")
_TAKEN = ""  # in place of a reason for leaving a call to torch
_PRODUCTS = ("mm", "bmm", "mv", "addmm", "baddbmm", "addmv", "_addmm_activation")

_Function = TypeVar("_Function", bound=Callable[..., Any])

_gpus_seen: set[str] = set()


def _warn_if_unmeasured() -> None:
    for index in range(torch.cuda.device_count()):
        name = torch.cuda.get_device_name(index)
        if name not in _gpus_seen and not _MEASURED_GPUS.search(name):
            _gpus_seen.add(name)
            warnings.warn(
                f"torch_sgemm's gain is measured on H100 and H200 only, and {name} may be no "
                "faster with it. Measure it with: python -m torch_sgemm bench",
                stacklevel=2,
            )


@functools.cache
def _warn_once_cuda_starts() -> None:
    """Starting CUDA here would break a later fork."""
    when_cuda_starts(_warn_if_unmeasured)


def _counts_so_far() -> Counter[tuple[str, str]]:
    """Calls, by op and reason."""
    return Counter(_C.override_counts())


class Enabled:
    """Counts products since the `enable()` that made it. As a context manager, it ends by
    restoring what was in force before that call, and its counts stop there. As a decorator, it
    restores that at once, and holds during each call of the function."""

    _verifier: Any = None  # which an older pickle lacks

    def __init__(self, kernel: str, verifier: Any = None) -> None:
        self._kernel, self._verifier = kernel, verifier
        self._start = _counts_so_far()
        self._end: Counter[tuple[str, str]] | None = None
        self._request = _switch.Request(kernel, weakref.ref(self), verifier=verifier)
        _switch.add(self._request)

    def _counts(self) -> Counter[tuple[str, str]]:
        return (_counts_so_far() if self._end is None else self._end) - self._start

    def _products(self, are_taken: bool) -> int:
        ops = (*_PRODUCTS, "cdist") if are_taken else _PRODUCTS  # torch's cdist calls mm
        return sum(
            calls
            for (op, reason), calls in self._counts().items()
            if op in ops and (reason == _TAKEN) == are_taken
        )

    @property
    def taken(self) -> int:
        """Products that our kernels computed."""
        return self._products(are_taken=True)

    @property
    def passed_on(self) -> int:
        """CUDA products left to torch; `report()` says why."""
        return self._products(are_taken=False)

    def report(self) -> str:
        """For each op: the calls taken, the calls left to torch, and why; and with `verify`,
        our errors and torch's."""
        counts, lines = self._counts(), []
        for op in sorted({op for op, _ in counts}):
            left = [(n, why) for (name, why), n in counts.most_common() if name == op and why]
            total = sum(calls for calls, _ in left)
            lines.append(f"{op}: {counts[op, _TAKEN]:,} taken, {total:,} left to torch")
            lines += [f"  {calls:,} because {why}" for calls, why in left]
        lines = lines or ["No product of CUDA tensors was called."]
        unknown = [f"{op} as we know it, so its calls are torch's" for op in _C.missing_ops()]
        lines += [f"This torch has no {what}." for what in unknown + MISSING]
        if self._verifier and counts:
            lines += ["", str(self._verifier)]
        return "\n".join(lines)

    def __enter__(self) -> "Enabled":
        self._end = None
        self._request.is_block = True
        _switch.add(self._request)  # again, in case it was withdrawn or overruled since
        return self

    def __exit__(self, *exception: object) -> None:
        self._end = _counts_so_far()
        _switch.withdraw(self._request)

    def __call__(self, function: _Function) -> _Function:
        _switch.withdraw(self._request)
        if inspect.isasyncgenfunction(function):
            raise TypeError(
                "enable: got an async generator to decorate, but takes any other function. "
                "Write `with enable():` inside it"
            )
        block = functools.partial(_switch.block, self._kernel, self._verifier)
        if not inspect.iscoroutinefunction(function):
            return cast(_Function, context_decorator(block, function))

        @functools.wraps(function)
        async def awaited(*arguments: Any, **keywords: Any) -> Any:
            with block():
                return await function(*arguments, **keywords)

        return cast(_Function, awaited)

    def __getstate__(self) -> dict[str, Any]:
        """A copy switches nothing on until it is entered."""
        return self.__dict__ | {"_request": _switch.Request(self._kernel, verifier=self._verifier)}

    def __repr__(self) -> str:
        return f"Enabled(taken={self.taken}, passed_on={self.passed_on})"


def enable(kernel: str = "auto", *, verify: bool = False) -> Enabled:
    """Sends float32 and complex64 CUDA products, on every thread, to our kernels, and with
    "auto" float32 attention, convolutions, grouped products and solvers too.

    It is a statement, a context manager or a decorator. With `verify`, a sample of the calls is
    checked against float64.
    """
    if not isinstance(kernel, str):
        hint = "As a decorator, write @enable()" if callable(kernel) else "disable() switches off"
        raise TypeError(f"enable: got kernel={kernel!r}, but takes a kernel's name. {hint}")
    _C.check_kernel(kernel)
    if torch.cuda.is_initialized():
        _warn_if_unmeasured()
    else:
        _warn_once_cuda_starts()
    if not verify:
        return Enabled(kernel)
    from ._tools.observe.verify import Verifier  # which needs all of this package

    return Enabled(kernel, Verifier())


def disable() -> None:
    """Gives all these ops back to torch."""
    _switch.add(_switch.Request(None))


def is_enabled() -> bool:
    """Whether `enable()` is in force."""
    return _switch.current_kernel() is not None
