"""compare(): one step of the user's, without and with enable()."""

import dataclasses
import math
import numbers
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_sgemm import _switch
from torch_sgemm._enable import enable

from ..timing import UNSTEADY, spread_of, timed
from .profiler import profile_of

_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 2.0, 4, 100
_WARM_UPS = 2  # TorchScript optimises, and torch.compile records a CUDA graph, in a second call

_Values = dict[str, Tensor]  # by where each stands in the result, such as "[0]['loss']"


@dataclass(frozen=True, repr=False)
class Comparison:
    gain: float  # torch's time over ours
    difference: float  # the largest norm-wise one in what step() returns; NaN if it has no numbers
    _text: str

    def __repr__(self) -> str:
        return self._text


def compare(step: Callable[[], Any]) -> Comparison:
    """Calls `step()` many times, without and with enable(), each time from the same random state.

    The result has the `gain` and the `difference`, and prints them and where the time goes.
    """
    if not callable(step):
        raise TypeError(
            f"compare: got a {type(step).__name__}, but takes a function without arguments, as in "
            "compare(lambda: model(x))"
        )
    with _switch.block(None):
        timed(step)  # which may start CUDA, whose random state can be saved only then
    rewind = _saved_random_state()

    def call(is_on: bool, keep: Callable[[Any], Any] = lambda _: None) -> tuple[float, Any]:
        rewind()
        with enable() if is_on else _switch.block(None):
            seconds, result = timed(step)
        return seconds, keep(result)

    try:
        torchs, ours, again = (call(is_on, _copies)[1] for is_on in (False, True, False))
        difference, place = _largest_difference(ours, torchs)
        noise, _ = _largest_difference(again, torchs)
        del torchs, ours, again
        pair = [call(True)[0] + call(False)[0] for _ in range(_WARM_UPS)][-1]
        samples: dict[bool, list[float]] = {False: [], True: []}
        for index in range(min(max(int(_SECONDS / pair), _FEWEST_ROUNDS), _MOST_ROUNDS)):
            for is_on in (False, True)[:: -1 if index % 2 else 1]:
                samples[is_on].append(call(is_on)[0])
        # The profiler goes last, since it may slow down every later launch.
        rewind()
        with enable() as counts:
            profile = profile_of(lambda: timed(step), on_gpu=torch.cuda.is_initialized())
    finally:
        rewind()

    without, within = (statistics.median(samples[is_on]) for is_on in (False, True))
    profile.set_total(within)
    lines = [
        f"gain        {without / within:.2f}x: {without * 1e3:,.2f} ms in torch, "
        f"{within * 1e3:,.2f} ms under enable()",
        "difference  unknown: step() returns no numbers"
        if math.isnan(difference)
        else f"difference  {difference:.1e}, norm-wise"
        + f", in step(){place}" * bool(place and difference),
    ]
    if noise > 0:
        lines.append(
            f"step() does not repeat itself even in torch: two calls differ by {noise:.1e}. It may "
            "change its own state, or add atomically."
        )
    if not any(reason == "" for _, reason in counts._counts()):
        lines.append("Our kernels took none of its calls.")
    if (spread := max(map(spread_of, samples.values()))) > UNSTEADY:
        lines.append(f"The times are unsteady: they spread by {spread:.0%}.")
    return Comparison(without / within, difference, "\n".join([*lines, "", str(profile)]))


def _saved_random_state() -> Callable[[], None]:
    """A function that brings it back."""
    states: list[tuple[Callable[[Any], None], Any]] = [
        (random.setstate, random.getstate()),
        (torch.set_rng_state, torch.get_rng_state()),
    ]
    if torch.cuda.is_initialized():
        states.append((torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
    if numpy := sys.modules.get("numpy"):
        states.append((numpy.random.set_state, numpy.random.get_state()))

    def rewind() -> None:
        for restore, state in states:
            restore(state)

    return rewind


def _leaves(x: Any, place: str, around: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    parts: Any = ()
    if isinstance(x, Tensor) and x.is_nested:
        parts = ((f"[{index}]", part) for index, part in enumerate(x.unbind()))
    elif isinstance(x, Tensor):
        yield place, x.detach().to_dense()
    elif isinstance(x, numbers.Complex):
        yield place, torch.tensor(complex(x), dtype=torch.complex128)
    elif getattr(getattr(x, "dtype", None), "kind", "O") in "biufc":  # NumPy's
        yield place, torch.as_tensor(x.copy())
    elif isinstance(x, Mapping):
        parts = ((f"[{key!r}]", part) for key, part in x.items())
    elif isinstance(x, Sequence) and not isinstance(x, str | bytes):
        parts = ((f"[{index}]", part) for index, part in enumerate(x))
    elif dataclasses.is_dataclass(x) and not isinstance(x, type):
        parts = ((f".{field.name}", getattr(x, field.name)) for field in dataclasses.fields(x))
    elif isinstance(x, torch.nn.Module):
        parts = ((f".{name}", part) for name, part in x.state_dict().items())
    elif not callable(x) and not isinstance(x, type(sys)):
        parts = ((f".{name}", part) for name, part in getattr(x, "__dict__", {}).items())
    if id(x) not in around:
        for name, part in parts:
            yield from _leaves(part, place + name, (*around, id(x)))


def _copies(result: Any) -> _Values:
    """On the CPU, where they take none of the step's memory. The next call may overwrite them."""
    return {place: x.to("cpu", copy=True) for place, x in _leaves(result, "")}


def _difference(x: Tensor | None, y: Tensor | None) -> float:
    """Inf and NaN count as equal where both have the same."""
    if x is None or y is None or x.shape != y.shape:
        return math.inf
    x, y = (z.to(torch.cdouble if z.is_complex() else torch.double) for z in (x, y))
    distance = torch.where((x == y) | (x.isnan() & y.isnan()), 0, x - y).norm()
    if distance == 0:
        return 0.0
    return float((distance / y.nan_to_num(0, 0, 0).norm()).nan_to_num(math.inf, math.inf))


def _largest_difference(found: _Values, expected: _Values) -> tuple[float, str]:
    """And where it is."""
    each = ((_difference(found.get(x), expected.get(x)), x) for x in expected | found)
    return max(each, key=lambda pair: pair[0], default=(math.nan, ""))
