"""Products, for which the choice is among our plans: the plausible ones are timed."""

import functools
import math
import random
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import cycle

import torch

from torch_sgemm._extension import _C
from torch_sgemm._tools import plans as _plans
from torch_sgemm._tools.bench.gpu import Gpu
from torch_sgemm._tools.products.shapes import LAYOUTS, Shape
from torch_sgemm._tools.timing import _Stopwatch

from ..harness import LEAST_SPEEDUP
from .cases import Case, Row, Subject, Weights, results_of

POLICIES, ENABLED = ("auto", "ieee"), "enable()"
# Ranges of batch, m, n and k, one for each kind of work. Half the time, m and n change places.
KINDS = [
    ((1, 1), (512, 8192), (512, 8192), (256, 8192)),  # layers
    ((1, 1), (128, 2048), (128, 2048), (64, 2048)),  # medium
    ((1, 1), (4, 400), (4, 400), (4, 600)),  # small
    ((1, 1), (1, 16), (512, 60000), (128, 16384)),  # matrix times vectors
    ((1, 1), (1, 48), (2048, 40000), (2048, 16384)),  # a few tokens through a large layer
    ((1, 1), (8, 300), (1024, 60000), (256, 16384)),  # skinny
    ((1, 1), (1, 1024), (1, 1024), (4096, 1 << 21)),  # long K
    ((1, 1), (16384, 1 << 22), (1, 200), (1, 200)),  # tall
    ((1, 1), (1024, 16384), (1024, 16384), (1, 256)),  # short K
    ((4, 512), (16, 1024), (16, 1024), (16, 1024)),  # batches
    ((4, 4096), (1, 4), (16, 2048), (16, 2048)),  # batches of vectors
    ((256, 1 << 19), (1, 48), (1, 48), (1, 48)),  # batches of tiny matrices
]
MOST_FLOPS, MOST_BYTES = 1.5e11, 5e8
MOST_LOSSES = 0.03  # of the shapes, for enable() to take every product
# A plan is timed if its predicted time, over the choice's, is under one of these.
LEADERS, LEADER_SLACK = 30, 1.7
SLACK_BY_PLACE_IN_KIND = {0: 2.6, 1: 1.7, 2: 1.4}  # among the plans of one variant and orientation


def random_shapes(seed: int) -> Iterator[Shape]:
    rng = random.Random(seed)

    def size(low: int, high: int, rounding: str) -> int:
        value = math.exp(rng.uniform(math.log(low), math.log(high + 1)))
        power = 1 << int(math.log2(value))
        unit = {"none": 1, "power": power, "multiple": max(power // 8, min(power, 4))}[rounding]
        return int(value) // unit * unit

    for kind in cycle(KINDS):
        while True:
            rounding = rng.choice(["none", "power", "multiple", "multiple"])
            batch, m, n, k = (size(*limits, rounding) for limits in kind)
            m, n = rng.sample([m, n], 2)
            shape = Shape(m, n, k, batch, rng.choice(LAYOUTS))
            if shape.flops < MOST_FLOPS and shape.bytes < MOST_BYTES:
                break
        yield shape


def plausible(plans: list[_plans.Plan]) -> list[_plans.Plan]:
    """The first few, and the first three of each variant and orientation, unless hopeless."""
    chosen, seen = [], Counter[object]()
    for rank, plan in enumerate(plans):
        kind = plan.kernel.name, plan.variant.tile, plan.transposed
        slack = plan.seconds / plans[0].seconds
        leads = rank < LEADERS and slack < LEADER_SLACK
        if leads or slack < SLACK_BY_PLACE_IN_KIND.get(seen[kind], 0):
            chosen.append(plan)
        seen[kind] += 1
    return chosen


def measure(shape: Shape) -> tuple[dict[str, float], dict[str, float]]:
    """Rough times of the plausible plans, and careful ones of the choice and its closest rivals."""
    a, b = shape.operands(torch.device("cuda"))
    result = a @ b
    problem, device = _plans.problem(a, b, result), _plans.device_facts()
    groups = [plausible(_plans.uncut(_plans.candidates(problem, policy))) for policy in POLICIES]
    plans = [plan for group in groups for plan in group]
    workspace = a.new_empty(max(plan.workspace_bytes for plan in plans), dtype=torch.uint8)
    place = device, torch.cuda.current_stream().cuda_stream, workspace.data_ptr()
    calls: dict[str, Callable[[], object]] = {
        _plans.describe(plan): functools.partial(_C.execute, problem, plan, *place)
        for plan in plans
    }
    calls["torch"] = lambda: torch.matmul(a, b, out=result)

    brief = plans[0].seconds < 30e-6

    def medians(names: list[str], rounds: int) -> dict[str, float]:
        stopwatch = _Stopwatch()

        def sample(name: str) -> Callable[[], float]:
            # Or a plan would gain half a microsecond by following one that runs the same code.
            if brief:
                calls[name]()
            return stopwatch.sample(calls[name])[0]

        readings: dict[str, list[Callable[[], float]]] = {name: [] for name in names}
        for turn in range(rounds):
            # In another order each time, so that no plan always follows the same one.
            for name in random.Random(turn).sample(names, len(names)):
                readings[name].append(sample(name))
        torch.cuda.synchronize()
        return {name: statistics.median(read() for read in readings[name]) for name in names}

    for call in calls.values():  # a kernel's first launch loads it
        call()
    seconds = medians(list(calls), 3 if brief else 1)
    contenders = ["torch"]
    for group in groups:
        names = [_plans.describe(plan) for plan in group]
        contenders += [names[0], *sorted(names, key=seconds.__getitem__)[:3]]
    # Fresh samples, since the least of many noisy times flatters its plan.
    rounds = 11 if brief else 5
    return seconds, medians(list(dict.fromkeys(contenders)), rounds)


def problem_of(shape: Shape) -> _plans.Problem:
    """With no memory."""
    a, b = shape.operands("meta")
    return _plans.problem(a, b, a.new_empty(*a.shape[:-1], shape.n))


def under_enable(case: Case, is_left: bool) -> Case:
    """The choice between the plan that "auto" picks and torch."""
    ours = case.seconds[0]
    return case._replace(
        kind=ENABLED,
        names=[case.names[0], "torch"],
        estimates=[],
        seconds=[ours, case.torch_seconds],
        chosen=int(is_left),
        best=int(not ours or case.torch_seconds < ours),
    )


class Products(Subject):
    name, steps, pull, share = "products", 6000, 0.07, 10

    def floors(self, device: _plans.Device) -> Weights:
        """Weights for mma.sync are lent to other GPUs, which they must not credit with more than
        their tensor cores' peak."""
        return {
            ("products/{}/{}x{}x{}x1".format(kernel.name, *variant.tile), "steps"): 1
            for kernel in _C.kernel_table()
            for variant in kernel.variants
            if kernel.uses_tensor_cores and not device.has_wgmma
        }

    def rules(self, cases: list[Case]) -> Weights:
        results = results_of(case for case in cases if case.kind == ENABLED)
        losses = statistics.fmean(x.speedup < LEAST_SPEEDUP for x in results)
        (margin,) = _C.thresholds_of(_C.Op.products).terms
        return {(margin.row, margin.name): 0 if losses <= MOST_LOSSES else _C.CLEAR_MARGIN}

    def shapes(self, seed: int) -> Iterator[Shape]:
        return random_shapes(seed)

    def measure(self, card: Gpu, shape: Shape) -> Iterator[Row]:
        """The times are under each plan's description, or "torch"."""
        rough, careful = ({k: float(f"{x:.3g}") for k, x in y.items()} for y in measure(shape))
        rough = {name: x for name, x in rough.items() if name not in careful}
        yield {"shape": asdict(shape), "rough": rough, "careful": careful}

    def cases(self, row: Row, device: _plans.Device) -> Iterator[Case]:
        shape, seconds = Shape(**row["shape"]), row["rough"] | row["careful"]
        problem = problem_of(shape)
        for policy in POLICIES:
            plans = _plans.uncut(_plans.candidates(problem, policy, device))
            names = [_plans.describe(plan) for plan in plans]
            if rivals := [name for name in row["careful"] if name in names]:
                case = Case(
                    shape.label,
                    f'kernel="{policy}"',
                    names,
                    [plan.estimate for plan in plans],
                    [*map(seconds.get, names)],
                    chosen=0,
                    best=names.index(min(rivals, key=seconds.get)),
                    torch_seconds=seconds["torch"],
                    device=device,
                )
                yield case
                if policy == "auto":
                    yield under_enable(case, _C.is_cublas_faster(problem, device))
