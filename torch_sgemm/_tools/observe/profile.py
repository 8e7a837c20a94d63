"""Where the GPU's time went, by op, and what would help most."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..bench.display import Table
from .kernel_classes import class_of

OURS, LEFT, NOT_REPLACED, IDLE = "ours", "left to torch", "not replaced", "idle"
_MOST_OPS = 5  # that are shown of each kind
_LEAST_SHOWN, _LEAST_ADVISED = 0.01, 0.1  # shares of the time


class Kernel(NamedTuple):
    start: float
    end: float
    name: str
    op: str = ""  # that launched it, if any did
    reason: str | None = None  # only if enable() replaces that op; empty if it took the call
    device: int = 0


class Part(NamedTuple):
    kind: str
    op: str = ""
    reason: str = ""
    is_fusable: bool = False


def _part_of(kernel: Kernel) -> Part:
    if kernel.reason is not None:  # torch computes both gradients of a convolution in one call
        return Part(LEFT if kernel.reason else OURS, kernel.op.partition(",")[0], kernel.reason)
    family, op = class_of(kernel.name), kernel.op.removeprefix("aten::")
    if family.startswith("our "):  # called by name, or in a CUDA graph
        return Part(OURS, family.removeprefix("our "))
    if kernel.name.startswith("triton_"):
        return Part(NOT_REPLACED, "compiled kernels")
    is_fusable = family == "element-wise" and not kernel.name.startswith("Mem")
    return Part(NOT_REPLACED, op or f"{family} kernels", is_fusable=is_fusable)


@dataclass
class Profile:
    """Seconds. Its size depends on the number of different ops and kernels alone."""

    parts: dict[Part, float] = field(default_factory=dict)
    kernels: dict[str, float] = field(default_factory=dict)
    note: str = ""
    device: str = "GPU"
    _last: tuple[dict[Part, float], dict[str, float]] = field(default_factory=lambda: ({}, {}))

    def add(self, kernels: Iterable[Kernel]) -> None:
        """Those of one stretch of time, from the first to the last. Overlaps count for the earlier
        kernel: many of ours start early, and wait for the one before. It leaves out the checks of
        `verify`, and the wait before a kernel's first run, in which it or its library is loaded."""
        parts, by_name = defaultdict[Part, float](float), defaultdict[str, float](float)
        reached: dict[int, tuple[float, bool]] = {}  # on each device, and whether by a check
        for kernel in sorted(kernels, key=lambda x: x.start):
            before, was_check = reached.get(kernel.device, (kernel.start, False))
            reached[kernel.device] = max(before, kernel.end), kernel.op == "verify"
            if kernel.op == "verify":
                continue
            is_idle = (kernel.name in by_name or kernel.name in self.kernels) and not was_check
            busy = max(kernel.end - max(kernel.start, before), 0)
            parts[Part(IDLE)] += max(kernel.start - before, 0) * is_idle
            parts[_part_of(kernel)] += busy
            by_name[kernel.name] += busy
        self._last = parts, by_name
        self.repeat_last(1)

    def repeat_last(self, times: float) -> None:
        def grown(sums: dict[Any, float], last: dict[Any, float]) -> dict[Any, float]:
            return sums | {key: sums.get(key, 0) + times * x for key, x in last.items()}

        # These are new objects, since another thread may be reading the old ones.
        self.parts, self.kernels = (
            grown(self.parts, self._last[0]),
            grown(self.kernels, self._last[1]),
        )

    def set_total(self, seconds: float) -> None:
        """From a run without the profiler, which slows the host."""
        if self.parts:
            self.parts[Part(IDLE)] = max(seconds - sum(self.kernels.values()), 0)

    def _shares(self, key: Callable[[Part], Any]) -> dict[Any, float]:
        """Largest first, without the parts whose key is None."""
        parts, shares = self.parts, defaultdict[Any, float](float)
        total = sum(parts.values()) or math.inf
        for part, seconds in parts.items():
            if (name := key(part)) is not None:
                shares[name] += seconds / total
        return dict(sorted(shares.items(), key=lambda item: -item[1]))

    def records(self) -> list[dict[str, Any]]:
        return [
            {"kind": kind, "op": op or None, "left_because": reason or None, "share": share}
            for (kind, op, reason), share in self._shares(lambda part: part[:3]).items()
        ]

    def advice(self) -> list[str]:
        found = self._shares(_advice_for).items()
        lines = [text.format(f"{share:.0%}") for text, share in found if share >= _LEAST_ADVISED]
        ours = self._shares(lambda part: part.kind).get(OURS, 0)
        return lines[:2] or [f"Nothing stands out: our kernels have {ours:.0%} of the time."]

    def __str__(self) -> str:
        if not self.parts:
            return f"There is no profile: {self.note or f'no work ran on the {self.device}'}."
        table = Table([f"the {self.device}'s time", "share", ""], left=(0, 2))
        kinds, ops = self._shares(lambda part: part.kind), self._shares(lambda part: part[:3])
        for kind in (OURS, LEFT, NOT_REPLACED, IDLE):
            table.add(kind, f"{kinds.get(kind, 0):.0%}")
            own = [(op, why, x) for (of, op, why), x in ops.items() if of == kind and op]
            shown = [row for row in own[:_MOST_OPS] if row[2] >= _LEAST_SHOWN]
            if shown and (rest := sum(row[2] for row in own[len(shown) :])) >= _LEAST_SHOWN:
                shown.append((f"{len(own) - len(shown)} more", "", rest))
            for op, reason, share in shown:
                table.add(f"  {op}", f"{share:.0%}", reason)
        lines = [str(table), *[f"({self.note})"] * bool(self.note), "", "What would help most:"]
        return "\n".join(lines + [f"- {line}" for line in self.advice()])


# By words in the reason for leaving a call to torch.
_ADVICE = {
    "cuDNN may use TF32": "Convolutions take {} of the time in cuDNN, which may use TF32. For "
    "true float32 on our kernels, set torch.backends.cudnn.allow_tf32 = False.",
    "TF32 is allowed": "{} of the time is left to torch because TF32 is allowed. For true float32 "
    'on our kernels, call torch.set_float32_matmul_precision("highest").',
    "dtype": "{} of the time is in other dtypes than float32, as under autocast. This package "
    "cannot speed those up.",
    "faster at these sizes": "{} of the time is in calls too small for our kernels. Try a larger "
    "batch.",
    "only clear wins": "{} of the time is in calls with no clear gain here. Try a larger batch.",
    "no memory": "{} of the time is left to torch for lack of memory. Leave 1 GiB of the GPU free.",
    "kernel='auto'": "{} of the time is in ops that only kernel='auto' takes.",
}


def _advice_for(part: Part) -> str | None:
    """With a place for the share of the time."""
    if part.kind == IDLE:
        return (
            "The GPU waits for the host for {} of the time. Try a larger batch, CUDA graphs or "
            "faster loading of data."
        )
    if part.is_fusable:
        return "Element-wise ops and norms take {} of the time. torch.compile can fuse them."
    if part.kind == LEFT:
        known = (text for words, text in _ADVICE.items() if words in part.reason)
        return next(known, f"{{}} of the time is left to torch because {part.reason}.")
    if part.kind == NOT_REPLACED and part.op != "compiled kernels":
        return f"{{}} of the time is in {part.op}, which this package does not replace."
    return None
