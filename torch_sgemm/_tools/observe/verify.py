"""enable(verify=True): which calls are checked, and what the checks have found."""

import math
import os
import random
import re
import sys
import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..bench.display import Table
from .real_calls import Figures, RealCall, Unchecked

_SHARE_OF_TIME = 0.02  # the program loses up to twice that, as its queue on the GPU runs dry
_ALLOWANCE = 0.1  # seconds of checks that an op starts with, and the most that it can save up
_SECONDS_TO_ASK = 2e-4  # that the binding takes to come here
_OVERDRAFT = 0.02  # that asking may run up before an op is put off again
_ONE_IN = 32  # calls of known shapes. The very next call would mostly be the one after a wait
_MOST_SHAPES, _MOST_BREACHES = 1000, 3  # that are kept for each op
_LIBRARIES = re.compile(r"(site|dist)-packages|torchinductor|^<(eval_with_key|frozen)")
_PACKAGE = os.path.normpath(f"{__file__}/../../..") + os.sep


@dataclass
class _Op:
    """The errors are the largest so far."""

    checked: int = 0
    error: float = math.nan
    torch_error: float = math.nan
    bound_share: float = 0
    breaches: int = 0
    first_breaches: list[str] = field(default_factory=list)
    unchecked: Counter[str] = field(default_factory=Counter)  # by the reason
    shapes: set[str] = field(default_factory=set)
    credit: float = 0
    credited_at: float = -math.inf


class Verifier:
    def __init__(self) -> None:
        self._ops: dict[str, _Op] = {}
        self._random = random.Random(0)

    def check(
        self, line: str, name: str, arguments: dict[str, Any], results: list, node: str, thread: int
    ) -> float:
        """Checks the call if its op has time to spend, and gives the seconds until it has."""
        op = self._ops.setdefault(line, _Op())
        ranks = os.environ.get("WORLD_SIZE", "")  # each of which waits for the others' checks
        share = _SHARE_OF_TIME / len(self._ops) / max(int(ranks) if ranks.isdigit() else 1, 1)
        now = time.monotonic()
        op.credit = min(op.credit + share * (now - op.credited_at), _ALLOWANCE) - _SECONDS_TO_ASK
        op.credited_at = now
        tensors = {key: x for key, x in arguments.items() if isinstance(x, Tensor) and x.dim()}
        shapes = ", ".join(f"{key} {tuple(x.shape)}" for key, x in tensors.items())
        is_wanted = shapes not in op.shapes or op.credit > _ALLOWANCE / 2
        if op.credit > -_OVERDRAFT:
            if not is_wanted and self._random.randrange(_ONE_IN):
                return 0
            call = RealCall(line, name, arguments, results, self._random)
            is_first = not op.shapes  # which also loads kernels
            if len(op.shapes) == _MOST_SHAPES:
                op.shapes.pop()
            op.shapes.add(shapes)
            breach = self._measure(op, call)
            op.credit -= 0 if is_first else time.monotonic() - call.began
            if breach:
                place = f"in {node}" if node else f"at {_users_line(thread)}"
                self._note(op, f"{line} of {shapes} {place}: {breach}")
        return max(-op.credit / share, 0)

    def _measure(self, op: _Op, call: RealCall) -> Figures | None:
        """Gives any figures that are a breach. A check that fails must not end the program."""
        try:
            found = call.figures()
        except (Unchecked, torch.OutOfMemoryError) as error:
            op.unchecked[str(error) if isinstance(error, Unchecked) else Unchecked.FULL] += 1
            return None
        except Exception as error:
            op.unchecked[f"the check raised {type(error).__name__}: {error}"[:120]] += 1
            return None
        op.checked += 1
        for name in ("error", "torch_error", "bound_share"):
            figures = (getattr(x, name) for x in (op, *found))  # NaN is the program's own
            setattr(op, name, max((x for x in figures if not math.isnan(x)), default=math.nan))
        return next((x for x in found if x.is_breach), None)

    def _note(self, op: _Op, breach: str) -> None:
        op.breaches += 1
        if op.breaches <= _MOST_BREACHES:
            op.first_breaches.append(breach)
        if op.breaches == 1:
            message = f"a breach of the accuracy contract: {breach}"
            warnings.warn_explicit(message, RuntimeWarning, "torch_sgemm", 0)

    def records(self) -> list[dict[str, Any]]:
        """For JSON, which has no Inf."""
        return [
            {"op": line, "checked": op.checked, "unchecked": dict(op.unchecked)}
            | {
                name: x if op.checked and math.isfinite(x := getattr(op, name)) else None
                for name in ("error", "torch_error", "bound_share")
            }
            | {"breaches": op.breaches, "first_breaches": list(op.first_breaches)}
            for line, op in sorted(self._ops.items())
        ]

    def __str__(self) -> str:
        table = Table(["against float64", "checked", "our error", "torch's", ""], left=(0, 4))
        notes = []
        for line, op in sorted(self._ops.items()):
            errors = ("-" if math.isnan(x) else f"{x:.1e}" for x in (op.error, op.torch_error))
            verdict = f"{op.breaches:,} WRONG" if op.breaches else "ok" * bool(op.checked)
            table.add(line, f"{op.checked:,}", *errors, verdict)
            notes += [
                f"{line}: {n:,} not checked because {x}" for x, n in op.unchecked.most_common()
            ]
            notes += [f"BREACH: {breach}" for breach in op.first_breaches]
        return "\n".join([str(table), *notes]) if table.rows else "No call was checked."


def _users_line(thread: int) -> str:
    """The innermost one outside libraries, if there is one."""
    frames = traceback.walk_stack(frame) if (frame := sys._current_frames().get(thread)) else []
    lines = [f"{frame.f_code.co_filename}:{number}" for frame, number in frames]
    own = (x for x in lines if not _LIBRARIES.search(x) and not x.startswith(_PACKAGE))
    return next(own, lines[0] if lines else "a thread without Python")
