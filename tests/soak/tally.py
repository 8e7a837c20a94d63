"""Runs rounds, and counts their cases."""

import math
import traceback
from collections import Counter
from dataclasses import dataclass, field

import torch

from .attention_rounds import Attention
from .convolution_rounds import Convolutions
from .product_rounds import GroupedProducts, NamedProducts, PlannedProducts
from .rounds import launched_by
from .solver_rounds import Cholesky, CholeskyInverses, CholeskySolves, TriangularSolves

# Each op's rounds, and its part of every thousand cases.
OPS = {
    "product_by_plan": (PlannedProducts, 450),
    "product_by_name": (NamedProducts, 200),
    "grouped_mm": (GroupedProducts, 100),
    "attention": (Attention, 100),
    "convolution": (Convolutions, 100),
    "cholesky": (Cholesky, 18),
    "solve_triangular": (TriangularSolves, 22),
    "cholesky_solve": (CholeskySolves, 8),
    "cholesky_inverse": (CholeskyInverses, 2),
}


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    geometries: set = field(default_factory=set)
    functions: set = field(default_factory=set)  # of the GPU
    worst_share: float = 0
    failures: list = field(default_factory=list)

    def add(self, other):
        self.counts += other.counts
        self.geometries |= other.geometries
        self.functions |= other.functions
        self.worst_share = max(self.worst_share, other.worst_share)
        self.failures += other.failures

    def summary(self):
        names = ("cases", "passed", "with_gradients", "left_to_torch", "errors")
        return {name: self.counts[name] for name in names} | {
            "geometries": len(self.geometries),
            "gpu_functions": len(self.functions),
            "worst_share": float(f"{self.worst_share:.4g}"),
        }


def shares_of(round, outputs):
    """The names of the figures, and a row of them for each call. NaN becomes Inf, which fails."""
    shares = round.shares(outputs)
    rows = torch.stack([x.double() for x in shares.values()], 1)
    return list(shares), rows.nan_to_num(math.inf, math.inf)


def soak(op, first_seed, cases, device, streams=(None,), launched_by=launched_by):
    """Runs rounds with seeds from `first_seed` on, until they hold so many calls."""
    tally, unread, seed, made = Tally(), [], first_seed, 0
    while made < cases:
        try:
            with torch.cuda.stream(streams[seed % len(streams)]):
                round = OPS[op][0](seed, device)
                outputs, launches = round.run(launched_by)
                names, rows = shares_of(round, outputs)
            tally.functions.update(*launches)
            labels = [round.describe(i) if x else None for i, x in enumerate(launches)]
            unread.append((seed, round.geometry, round.has_gradients, labels, names, rows))
            made += round.calls
        except Exception:
            tally.counts["errors"] += 1
            tally.failures.append({"replay": f"{op}:{seed}:0", "error": traceback.format_exc()})
            break
        seed += 1
    if device == "cuda":
        torch.cuda.synchronize()
    rows = torch.cat([x[-1].flatten() for x in unread]).tolist() if unread else []
    figures = iter(rows)
    for seed, geometry, has_gradients, labels, names, _ in unread:
        for index, label in enumerate(labels):
            shares = {name: next(figures) for name in names}
            if label is None:
                tally.counts["left_to_torch"] += 1
                continue
            over = {name: float(f"{x:.4g}") for name, x in shares.items() if x > 1}
            tally.counts.update(cases=1, passed=int(not over), with_gradients=int(has_gradients))
            tally.geometries.add(geometry)
            tally.worst_share = max(tally.worst_share, *shares.values())
            if over:
                replay = f"{op}:{seed}:{index}"
                tally.failures.append({"replay": replay, "case": label, "shares": over})
    return tally
