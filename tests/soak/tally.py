"""Runs rounds, and counts their cases."""

import functools
import itertools
import math
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tests.soak.attention_rounds import Attention
from tests.soak.convolution_rounds import Convolutions
from tests.soak.product_rounds import GroupedProducts, NamedProducts, PlannedProducts
from tests.soak.rounds import launched_by, plain_round
from tests.soak.solver_rounds import decomposition_round, solver_round
from torch_sgemm._tools import ops
from torch_sgemm._tools.linalg.decompositions import DECOMPOSITIONS
from torch_sgemm._tools.linalg.solvers import SOLVERS

MOST_CALLS_PER_CASE = 5  # so that it ends, and fails, if torch gets them all
_SOLVER_PARTS = {"cholesky": 11, "solve_triangular": 17, "cholesky_solve": 5, "cholesky_inverse": 2}
# Each op's rounds, and its part of every thousand cases.
ROUNDS = {
    "product_by_plan": (PlannedProducts, 391),
    "product_by_name": (NamedProducts, 290),
    "grouped_mm": (GroupedProducts, 130),
    "attention": (Attention, 75),
    "convolution": (Convolutions, 70),
    **{name: (solver_round(name), _SOLVER_PARTS.get(name, 5)) for name in SOLVERS},
    # svdvals launches none of our kernels, so none of its calls would count.
    **{name: (decomposition_round(name), 1) for name in DECOMPOSITIONS if name != "svdvals"},
}
_WITH_ROUNDS = {kind.op for kind, _ in ROUNDS.values()}
ROUNDS |= {name: (plain_round(op), 1) for name, op in ops.OPS.items() if name not in _WITH_ROUNDS}


class Finished(NamedTuple):
    """What is kept of a round until its shares are read."""

    name: str
    geometry: str
    has_gradients: bool
    labels: list  # of each call; None if it launched nothing of ours
    figures: list
    shares: torch.Tensor  # a row for each call
    missed_by_chance: Callable  # takes the figures that are over their limits, and the worst share


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    geometries: set = field(default_factory=set)
    functions: set = field(default_factory=set)  # of the GPU
    worst_share: float = 0
    failures: list = field(default_factory=list)  # one for each round, with its worst call

    def count(self, round):
        rows = round.shares.tolist()
        ours = {index: max(rows[index]) for index, label in enumerate(round.labels) if label}
        failed = sum(share > 1 for share in ours.values())
        by_chance = False
        if failed and max(ours.values()) < math.inf:
            over = (round.shares[list(ours)] > 1).any(0).tolist()
            by_chance = round.missed_by_chance(
                list(itertools.compress(round.figures, over)), max(ours.values())
            )
        self.counts += Counter(
            cases=len(ours),
            passed=len(ours) - failed,
            by_chance=failed * by_chance,
            with_gradients=len(ours) * round.has_gradients,
            left_to_torch=len(rows) - len(ours),
        )
        if ours:
            self.geometries.add(round.geometry)
            self.worst_share = max(self.worst_share, *ours.values())
        if failed and not by_chance:
            worst = max(ours, key=ours.get)
            shares = zip(round.figures, rows[worst], strict=True)
            self.failures.append(
                {
                    "replay": f"{round.name}:{worst}",
                    "failed": f"{failed} of {len(ours)} calls",
                    "case": round.labels[worst],
                    "shares": {name: float(f"{x:.4g}") for name, x in shares if x > 1},
                }
            )

    def count_error(self, op, seed):
        """The exception that is being handled."""
        self.counts["errors"] += 1
        self.failures.append({"replay": f"{op}:{seed}:0", "error": traceback.format_exc()})

    def add(self, other):
        self.counts += other.counts
        self.geometries |= other.geometries
        self.functions |= other.functions
        self.worst_share = max(self.worst_share, other.worst_share)
        self.failures += other.failures

    def summary(self):
        names = ("cases", "passed", "by_chance", "with_gradients", "left_to_torch", "errors")
        return {name: self.counts[name] for name in names} | {
            "geometries": len(self.geometries),
            "gpu_functions": len(self.functions),
            "worst_share": float(f"{self.worst_share:.4g}"),
        }


def shares_of(round, outputs):
    """The names of the figures, and a row of them for each call. NaN becomes Inf, which fails."""
    with torch.autograd.set_multithreading_enabled(False):
        shares = round.shares(outputs)
    rows = torch.stack([x.double() for x in shares.values()], 1)
    return list(shares), rows.nan_to_num(math.inf, math.inf)


def _missed_by_chance(op, seed, device, figures, share):
    with torch.autograd.set_multithreading_enabled(False):
        return ROUNDS[op][0](seed, device).missed_by_chance(figures, share)


def soak(
    op, first_seed, cases, device, streams=(None,), launched_by=launched_by, is_over=lambda: False
):
    """Runs rounds with seeds from `first_seed` on, until they hold so many cases or it is over."""
    tally, unread, seed, made, tried = Tally(), [], first_seed, 0, 0
    while made < cases and tried < MOST_CALLS_PER_CASE * cases and not is_over():
        try:
            with torch.cuda.stream(streams[seed % len(streams)]):
                round = ROUNDS[op][0](seed, device)
                outputs, launches = round.run(launched_by)
                names, rows = shares_of(round, outputs)
            tally.functions.update(*launches)
            labels = [round.describe(i) if x else None for i, x in enumerate(launches)]
            replay = functools.partial(_missed_by_chance, op, seed, device)
            unread.append(
                Finished(
                    f"{op}:{seed}", round.geometry, round.has_gradients, labels, names, rows, replay
                )
            )
            made, tried = made + sum(map(bool, launches)), tried + round.calls
        except Exception:
            tally.count_error(op, seed)
            break
        seed += 1
    if device == "cuda":
        torch.cuda.synchronize()
    if unread:
        parts = [round.shares.flatten() for round in unread]
        for round, part in zip(
            unread, torch.cat(parts).cpu().split(list(map(len, parts))), strict=True
        ):
            tally.count(round._replace(shares=part.view_as(round.shares)))
    return tally
