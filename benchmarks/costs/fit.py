"""Fits any model's weights to measured times, and writes csrc/plan/costs/weights.inc."""

import math
import statistics
import zlib
from collections import defaultdict
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, smooth_l1_loss
from torch.nn.utils.rnn import pad_sequence

from torch_sgemm._tools.plans import Device

from ..harness import LEAST_SPEEDUP
from .cases import Case, Model, Result, Subject, Weights, results_of
from .sweeps import Sweep

WEIGHTS_FILE = Path(__file__).parents[2] / "csrc/plan/costs/weights.inc"
ROOM = 1.08  # a new shape may be judged worse than any in the sweep
FOLDS = 4

CASES_IN_STEP, RIVALS = 384, 48
# A sweep skips plans that look poor. Unless the fit takes them for at least this much slower than
# the best, the model invents bargains among them.
UNMEASURED_SLOWDOWN = 1.3
CLOSE_CALL = 0.03  # options this near in predicted time share the blame for a choice
WEIGHT_OF_CHOOSING = 3  # against predicting times


class Predictor(torch.nn.Module):
    """A weight is its floor, and a guess times a factor for each start of its row's path. The
    guesses are what the GPU would borrow, so a short sweep changes only what it has measured."""

    def __init__(self, models: list[Model], width: int, floors: Weights, device: Device) -> None:
        super().__init__()
        borrowed = {
            (term.row, term.name): weight or term.guess
            for model in models
            for term, weight in zip(model.terms, model.borrowed_weights(device), strict=False)
        }
        self.keys, guesses = list(borrowed), torch.tensor(list(borrowed.values()))
        self.floors = torch.tensor([floors.get(key, 0) for key in self.keys])
        self.guesses = (guesses - self.floors).maximum(guesses / 4)
        paths = [
            {(start, name) for start in accumulate(row.split("/"), "{}/{}".format)}
            for row, name in self.keys
        ]
        starts = sorted(set().union(*paths))
        self.applies = torch.tensor([[float(x in path) for x in starts] for path in paths])
        self.changes = torch.nn.Parameter(torch.zeros(len(starts)))
        # For each model and term. The amounts past its last term are zeros.
        self.indices, self.limits = torch.zeros(2, len(models), width, dtype=torch.long)
        for i, model in enumerate(models):
            for j, term in enumerate(model.terms):
                self.indices[i, j] = self.keys.index((term.row, term.name))
                self.limits[i, j] = term.limit

    def weights(self) -> Tensor:
        return self.floors + self.guesses * (self.applies @ self.changes).exp()

    def forward(self, models: Tensor, amounts: Tensor) -> Tensor:
        """Model::seconds()."""
        terms = embedding(models, self.weights()[self.indices]) * amounts
        sums = terms.new_zeros(*models.shape, 4).scatter_add(-1, self.limits[models], terms)
        return sums[..., 0] + sums[..., 1:].norm(dim=-1)


class Contests(NamedTuple):
    """A row for each case, and a column for each of its options. Times are in microseconds."""

    amounts: Tensor
    models: Tensor
    slowdown: Tensor  # the logarithm of the time over the best option's; NaN if not measured
    exists: Tensor
    log_best: Tensor

    def log_times(self, predictor: Predictor) -> Tensor:
        """Over the best option's measured time."""
        return predictor(self.models, self.amounts).log() - self.log_best

    @torch.no_grad()
    def rivals(self, predictor: Predictor) -> "Contests":
        """Only the options that are fast, or are thought to be."""
        if self.exists.shape[1] <= RIVALS:
            return self
        predicted = self.log_times(predictor).masked_fill(~self.exists, math.inf)
        rank = (predicted - predicted.amin(1, keepdim=True)).fmin(self.slowdown - 0.1)
        best = rank.topk(RIVALS, largest=False).indices
        return Contests(*(x[torch.arange(len(rank))[:, None], best] for x in self))


def contests_of(cases: list[Case], models: list[Model]) -> Contests:
    numbers = {model: number for number, model in enumerate(models)}

    def rows(case: Case) -> list[Tensor]:
        times = torch.tensor([1e6 * (seconds or math.nan) for seconds in case.seconds]).log()
        return [
            1e6 * torch.tensor([estimate.amounts for estimate in case.estimates]),
            torch.tensor([numbers[estimate.model] for estimate in case.estimates]),
            times - times[case.best],
            torch.ones(len(times), dtype=torch.bool),
            times[case.best].expand(len(times)),
        ]

    columns = zip(zip(*map(rows, cases), strict=True), [1, 0, math.nan, 0, 0], strict=True)
    return Contests(*(pad_sequence(list(x), True, padding) for x, padding in columns))


def loss_of(contests: Contests, predictor: Predictor, choosing: float, caution: float) -> Tensor:
    predicted, slowdown = contests.log_times(predictor), contests.slowdown.nan_to_num(0.5)
    too_hopeful = (predicted - math.log(UNMEASURED_SLOWDOWN)).clamp(max=0)
    error = torch.where(contests.slowdown.isnan(), too_hopeful, predicted - slowdown)
    regret = slowdown.clamp(0, 1)
    care = contests.exists * (-2 * regret).exp()  # the times of poor options matter little
    total = care.sum()
    timing = smooth_l1_loss(error, torch.zeros_like(error), reduction="none", beta=0.1)
    flatters_us = (error > 0) & (torch.arange(error.shape[1]) > 0)
    care = care * torch.where(flatters_us, caution, 1)
    chances = (-predicted / CLOSE_CALL).masked_fill(~contests.exists, -math.inf).softmax(1)
    choice = (chances * (regret + 2 * regret**2)).sum(1).mean()
    return (care * timing).sum() / total + choosing * choice


def fit(sweep: Sweep, cases: list[Case]) -> Weights:
    cases = [case for case in cases if case.estimates]
    models = list(dict.fromkeys(x.model for case in cases for x in case.estimates))
    contests = contests_of(cases, models)
    subject, steps, device = sweep.subject, sweep.subject.steps, sweep.device
    predictor = Predictor(models, contests.amounts.shape[-1], subject.floors(device), device)
    optimizer = torch.optim.Adam(predictor.parameters(), weight_decay=subject.pull / len(cases))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.08, steps, pct_start=0.1)
    generator = torch.Generator().manual_seed(0)
    # Between us and torch, the margin guards the choice, and it rests on honest times.
    choosing = 0 if subject.thresholds else WEIGHT_OF_CHOOSING
    for step in range(steps):
        if step % 200 == 0:
            rivals = contests.rivals(predictor)
        some = torch.randint(len(cases), (CASES_IN_STEP,), generator=generator)
        optimizer.zero_grad()
        is_near = step > steps // 5  # the times are about right
        batch = Contests(*(x[some] for x in rivals))
        loss_of(batch, predictor, choosing * is_near, subject.caution).backward()
        optimizer.step()
        schedule.step()
    return dict(zip(predictor.keys, map(rounded, predictor.weights().tolist()), strict=True))


def rounded(weight: float) -> float:
    return float(f"{weight:.3g}")


def margins(subject: Subject, results: list[Result]) -> Weights:
    """Each covers every predicted gain that was a loss, and 90% of the errors of all gains."""
    found = {}
    for term in subject.thresholds.terms if subject.thresholds else ():
        gains = [x.gains for x in results if x.kind == term.name]
        if len(gains) > 1:
            errors = [predicted / measured for predicted, measured in gains]
            usual = LEAST_SPEEDUP * statistics.quantiles(errors, n=10, method="inclusive")[-1]
            losses = [x * ROOM for x, measured in gains if measured < LEAST_SPEEDUP]
            found[term.row, term.name] = rounded(max(1, usual, *losses))
    return found


def cross_validate(sweep: Sweep, cases: list[Case]) -> tuple[Weights, list[Result]]:
    """Weights from all cases, with margins from their held-out errors; and each case's result under
    weights and margins that were set without its shape."""

    def fold_of(case: Case) -> int:
        return zlib.crc32(case.shape.encode()) % FOLDS

    def judge(fold: int, weights: Weights) -> list[Result]:
        with sweep.using(weights, cases):
            return results_of(x for x in sweep.cases() if fold_of(x) == fold)

    fits = [fit(sweep, [x for x in cases if fold_of(x) != fold]) for fold in range(FOLDS)]
    folds = [judge(fold, weights) for fold, weights in enumerate(fits)]
    held_out = []
    for fold, weights in enumerate(fits):
        others = [x for results in folds if results is not folds[fold] for x in results]
        held_out += judge(fold, weights | margins(sweep.subject, others))
    return fit(sweep, cases) | margins(sweep.subject, [*chain(*folds)]), held_out


def write_weights(gpus: str, weights: Weights) -> None:
    """In the place of those rows. The others stay."""
    rows = defaultdict(list)
    for (row, name), weight in weights.items():
        rows[f'{{"{gpus}", "{row}", '].append(f'{{"{name}", {weight:g}}}')
    heading, *lines = WEIGHTS_FILE.read_text().splitlines()
    lines = [line for line in lines if not line.startswith(tuple(rows))]
    lines += [f"{start}{{{', '.join(entries)}}}}}," for start, entries in rows.items()]
    WEIGHTS_FILE.write_text("\n".join([heading, *sorted(lines), ""]))
    print(f"Wrote {len(weights)} weights to {WEIGHTS_FILE}. Rebuild to use them.")
