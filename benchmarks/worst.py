"""Our time over torch's on an op's hostile values, such as Inf, NaN and huge ranges.

The exit status is 1 if one takes over 2.5 times torch's time, or a result is wrong.
"""

import argparse
import functools
import itertools
import statistics
import sys
from collections.abc import Sequence
from typing import NamedTuple

from torch_sgemm._tools.bench.display import Table
from torch_sgemm._tools.bench.gpu import Gpu
from torch_sgemm._tools.ops import OPS
from torch_sgemm._tools.protocol import Op, OpShape

from .harness import SECONDS, Judge, run_benchmark, verdict

MOST_OF_TORCHS_TIME = 2.5
# Of a random shape, in torch. Under this, a repair's latency is most of our time.
SHORTEST_JUDGED = 50e-6


class Trial(NamedTuple):
    shape: OpShape
    family: str
    torchs_seconds: float
    ratio: float
    is_right: bool

    def verdict(self) -> str:
        return verdict(self.ratio <= MOST_OF_TORCHS_TIME, self.is_right)


def measure(card: Gpu, op: Op, shape: OpShape, family: str) -> Trial:
    inputs = op.inputs(shape, card.device, family)
    calls = [functools.partial(side, inputs) for side in (op.baseline, op.by_name)]
    theirs, ours = card.time(calls, SECONDS)
    is_right = Judge(op, inputs).accepts(ours.result, theirs.result)
    return Trial(shape, family, theirs.seconds, ours.seconds / theirs.seconds, is_right)


def worst(trials: Sequence[Trial]) -> Trial:
    return max(trials, key=lambda trial: (not trial.is_right, trial.ratio))


def hostile_shapes(card: Gpu, op: Op, every_family: bool) -> list[Trial]:
    """The worst trial of each."""
    table = Table([op.name, "torch, us", "normal", "ours", "on", ""], left=(0, 4, 5))
    worsts = []
    for shape in map(op.parse, op.hostile_shapes):
        trials = [measure(card, op, shape, family) for family in op.families_for(shape)]
        worsts.append(worst(trials))
        normal = f"{trials[0].torchs_seconds * 1e6:.0f}", f"{trials[0].ratio:.2f}"
        for trial in trials if every_family else worsts[-1:]:
            table.add(str(shape), *normal, f"{trial.ratio:.2f}", trial.family, trial.verdict())
    table.print()
    return worsts


def random_shapes(card: Gpu, op: Op, count: int, seed: int) -> list[Trial]:
    """The worst trial of each that is wrong, or long enough to judge."""
    worsts = []
    for shape in itertools.islice(op.random_shapes(seed), count):
        families = [x for x in op.families_for(shape) if x in op.costliest_families]
        trial = worst([measure(card, op, shape, family) for family in families])
        worsts += [trial] * (trial.torchs_seconds >= SHORTEST_JUDGED or not trial.is_right)
    print(f"\nOf {count} random shapes, {len(worsts)} are long enough to judge.")
    if worsts:
        print(f"Their median is {statistics.median(trial.ratio for trial in worsts):.2f}.")
    for trial in filter(Trial.verdict, worsts):
        print(f"  {trial.shape!s:32}{trial.ratio:8.2f}  {trial.family}  {trial.verdict()}")
    return worsts


def run(card: Gpu, options: argparse.Namespace) -> bool:
    op = OPS[options.op]
    with op.settings(is_timed=True):
        trials = hostile_shapes(card, op, options.every_family)
        if options.random_shapes:
            trials += random_shapes(card, op, options.random_shapes, options.seed)
    most = max(trial.ratio for trial in trials)
    print(
        f"\nOur time over torch's. The worst is {most:.2f}, and {MOST_OF_TORCHS_TIME} is allowed."
    )
    return not any(trial.verdict() for trial in trials)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.worst", description=__doc__)
    add = parser.add_argument
    add("op", choices=OPS)
    add("--every-family", action="store_true", help="show each one's time, not only the worst")
    add("--random-shapes", type=int, default=0, metavar="COUNT", help="try these too")
    add("--seed", type=int, default=1, help="of the random shapes")
    return run_benchmark(parser, run, arguments)


if __name__ == "__main__":
    sys.exit(main())
