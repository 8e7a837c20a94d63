"""A measured choice, as the fit and the report see it, whatever is chosen."""

import contextlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch_sgemm._tools.bench.gpu import Gpu
from torch_sgemm._tools.plans import Device

# Classes of the extension module; see csrc/plan/costs/model.h.
Model = Any
Estimate = Any

Row = dict[str, Any]  # of a stored sweep. It has a "shape"
Weights = dict[tuple[str, str], float]  # by a term's row and name


class Result(NamedTuple):
    kind: str
    text: str
    speedup: float  # torch's time over that of the choice
    loss: float  # the choice's time over the best option's, less 1
    errors: list[float]  # of each measured estimate, as the larger time over the smaller, less 1
    gains: tuple[float, ...]  # the second option's time over the first's: predicted, and measured


class Case(NamedTuple):
    """The options are a product's plans, or else ours and then torch's."""

    shape: str
    kind: str  # the report has a line for each. Between us and torch, it names the margin
    names: list[str]
    estimates: list[Estimate]  # none where a rule chooses
    seconds: list[float | None]  # None where an option was not measured
    chosen: int
    best: int
    torch_seconds: float
    device: Device


def results_of(cases: Iterable[Case]) -> list[Result]:
    """By the present weights. A choice that was not measured is left out."""
    results = []
    for case in cases:
        chosen, best = case.seconds[case.chosen], case.seconds[case.best]
        if not chosen or not best:
            continue
        options = zip(case.estimates, case.seconds, strict=False)
        pairs = [(estimate.seconds(case.device), x) for estimate, x in options if x]
        errors = [max(pair) / min(pair) - 1 for pair in pairs]
        gains = tuple(map(operator.truediv, pairs[1], pairs[0])) if len(pairs) > 1 else ()
        text = f"{case.shape}, {1e6 * chosen:.1f} us: {case.names[case.chosen]}"
        text += f"; best {case.names[case.best]}" * (case.best != case.chosen)
        speedup, loss = case.torch_seconds / chosen, chosen / best - 1
        results.append(Result(case.kind, text, speedup, loss, errors, gains))
    return results


class Subject(ABC):
    """What one kind of sweep measures."""

    name: str  # the first part of its weights' rows
    share: float = 1  # of the time to measure
    thresholds: Model | None = None  # if it chooses between us and torch
    steps: int = 1000  # of the fit
    pull: float = 0.3  # of a guess on its weight, against that of one case
    caution: float = 1  # how much more an error counts if it overrates torch's time

    @abstractmethod
    def shapes(self, seed: int) -> Iterator[Any]:
        """Without end."""

    @abstractmethod
    def measure(self, card: Gpu, shape: Any) -> Iterator[Row]: ...

    @abstractmethod
    def cases(self, row: Row, device: Device) -> Iterator[Case]:
        """With the terms, the weights and the choice of this build."""

    def runs_on(self, device: Device) -> bool:
        return True

    def floors(self, device: Device) -> Weights:
        """What is known of weights that the shapes of a sweep leave open."""
        return {}

    def rules(self, cases: list[Case]) -> Weights:
        """Thresholds that follow from the measured times of the choices, with no estimate."""
        return {}


@contextlib.contextmanager
def using(weights: Weights, models: Iterable[Model], device: Device) -> Iterator[None]:
    """The build itself chooses by these weights, on GPUs like that one."""
    before = {model: model.weights(device) for model in models}
    try:
        for model, old in before.items():
            keys = ((term.row, term.name) for term in model.terms)
            model.set_weights(device, [*map(weights.get, keys, old)])
        yield
    finally:
        for model, old in before.items():
            model.set_weights(device, old)
