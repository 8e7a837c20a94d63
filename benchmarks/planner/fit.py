"""Fits the cost model's weights to measured times, and writes csrc/plan/cost_weights.inc."""

import ast
import math
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss
from torch.nn.utils.rnn import pad_sequence

from torch_sgemm._extension import _C
from torch_sgemm._plans import Plan

from .measurements import Product

WEIGHTS_FILE = Path(__file__).parents[2] / "csrc/plan/cost_weights.inc"
ADDED, THROUGHPUT, LATENCY, MEMORY = range(4)
# The amounts of csrc/plan/cost_model.h, in its order: which limit each counts toward, and the
# weight that the fit starts from, which is also that of whatever has not been fitted.
OF_VARIANT = {
    "kLaunch": (ADDED, 4),
    "kSteps": (THROUGHPUT, 1),
    "kTiles": (THROUGHPUT, 1),
    "kSerialSteps": (LATENCY, 0.4),
}
OF_FAMILY = {
    "kUnpaddedSteps": (THROUGHPUT, 0.5),
    "kNarrowLoads": (THROUGHPUT, 0.1),
    "kNarrowStores": (THROUGHPUT, 0.3),
    "kColumnStores": (THROUGHPUT, 0.3),
    "kNarrowStoreCode": (ADDED, 0.2),
    "kSerialLoads": (LATENCY, 0.1),
    "kSerialNarrowLoads": (LATENCY, 0.1),
    "kOperandBytes": (MEMORY, 1),
    "kRereadBytes": (MEMORY, 0.1),
    "kUnalignedBytes": (MEMORY, 0.1),
    "kOperandRuns": (MEMORY, 0.1),
    "kResultRuns": (MEMORY, 0.3),
    "kReadsOfOneLine": (MEMORY, 0.001),
}
SHARED = {
    "kPreparedBytes": (ADDED, 1.2),
    "kUnalignedResultBytes": (MEMORY, 0.1),
    "kSumLaunch": (ADDED, 2),
    "kSummedBytes": (ADDED, 1.5),
    "kSummedColumnBytes": (ADDED, 5),
    "kSerialSums": (ADDED, 0.1),
}
AMOUNTS = OF_VARIANT | OF_FAMILY | SHARED
IN_LIMIT = torch.eye(4)[[limit for limit, _ in AMOUNTS.values()]]

STEPS, PRODUCTS_IN_STEP, RIVALS = 5000, 384, 48
# A sweep skips plans that look poor. Unless the fit takes them for at least this much slower than
# the best, the model invents bargains among them.
UNMEASURED_SLOWDOWN = 1.3
CLOSE_CALL = 0.03  # plans this near in predicted time share the blame for a choice
WEIGHT_OF_CHOOSING = 3  # against predicting times

Variant = tuple[str, tuple[int, ...]]  # its family and its tile


def variant_key(variant: _C.Variant) -> Variant:
    return variant.cost_family, (*variant.tile, variant.matrices)


VARIANTS = [variant_key(v) for k in _C.kernel_table() if k.is_tuned for v in k.variants]
FAMILIES = list(dict.fromkeys(family for family, _ in VARIANTS))


def predict(weights: Tensor, amounts: Tensor) -> Tensor:
    """CostModel::seconds(), for a row of weights and of amounts for each plan."""
    limits = (weights * amounts) @ IN_LIMIT
    return limits[..., ADDED] + limits[..., THROUGHPUT:].norm(dim=-1)


class Weights(torch.nn.Module):
    """Each is its starting value times the exponentials of the changes that apply to it."""

    def __init__(self) -> None:
        super().__init__()
        self.for_all = torch.nn.Parameter(torch.zeros(len(AMOUNTS)))
        self.for_family = torch.nn.Parameter(torch.zeros(len(FAMILIES), len(AMOUNTS) - len(SHARED)))
        self.for_variant = torch.nn.Parameter(torch.zeros(len(VARIANTS), len(OF_VARIANT)))

    def forward(self) -> Tensor:
        """A row for each variant."""
        families = self.for_family[[FAMILIES.index(family) for family, _ in VARIANTS]]
        own = (
            torch.nn.functional.pad(x, (0, len(AMOUNTS) - x.shape[1]))
            for x in (families, self.for_variant)
        )
        return torch.tensor([start for _, start in AMOUNTS.values()]) * sum(own, self.for_all).exp()


class Contests(NamedTuple):
    """A row for each product, and a column for each of its plans. Times are in microseconds."""

    amounts: Tensor
    variants: Tensor
    slowdown: Tensor  # the logarithm of the time over the best plan's; NaN if not measured
    exists: Tensor
    log_best: Tensor

    def log_times(self, weights: Tensor) -> Tensor:
        """Over the best plan's measured time."""
        rows = torch.nn.functional.embedding(self.variants, weights)
        return predict(rows, self.amounts).log() - self.log_best

    def rivals(self, weights: Tensor) -> "Contests":
        """Only the plans that are fast, or are thought to be."""
        predicted = self.log_times(weights).masked_fill(~self.exists, math.inf)
        rank = (predicted - predicted.amin(1, keepdim=True)).fmin(self.slowdown - 0.1)
        kept = torch.arange(len(rank))[:, None], rank.topk(RIVALS, largest=False).indices
        return Contests(*(x[kept] for x in self))


def contests_of(products: list[Product]) -> Contests:
    def rows(product: Product) -> list[Tensor]:
        plans: list[Plan] = product.plans
        times = torch.tensor([1e6 * (seconds or math.nan) for seconds in product.seconds]).log()
        return [
            1e6 * torch.tensor([plan.amounts for plan in plans]),
            torch.tensor([VARIANTS.index(variant_key(plan.variant)) for plan in plans]),
            times - times[product.best],
            torch.ones(len(plans), dtype=torch.bool),
            times[product.best].expand(len(plans)),
        ]

    columns = zip(zip(*map(rows, products), strict=True), [1, 0, math.nan, 0, 0], strict=True)
    return Contests(*(pad_sequence(list(x), True, padding) for x, padding in columns))


def loss_of(contests: Contests, weights: Tensor, choosing: float) -> Tensor:
    predicted, slowdown = contests.log_times(weights), contests.slowdown.nan_to_num(0.5)
    too_hopeful = (predicted - math.log(UNMEASURED_SLOWDOWN)).clamp(max=0)
    error = torch.where(contests.slowdown.isnan(), too_hopeful, predicted - slowdown)
    regret = slowdown.clamp(0, 1)
    care = contests.exists * (-2 * regret).exp()  # the times of poor plans matter little
    timing = smooth_l1_loss(error, torch.zeros_like(error), reduction="none", beta=0.1)
    chances = (-predicted / CLOSE_CALL).masked_fill(~contests.exists, -math.inf).softmax(1)
    choice = (chances * (regret + 2 * regret**2)).sum(1).mean()
    return (care * timing).sum() / care.sum() + choosing * choice


def fit(products: list[Product]) -> None:
    torch.manual_seed(0)
    contests, model = contests_of(products), Weights()
    optimizer = torch.optim.Adam(model.parameters(), weight_decay=2e-5)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.08, STEPS, pct_start=0.1)
    for step in range(STEPS):
        if step % 200 == 0:
            rivals = contests.rivals(model().detach())
        some = torch.randint(len(products), (PRODUCTS_IN_STEP,))
        choosing = WEIGHT_OF_CHOOSING * (step > STEPS // 5)  # once the times are about right
        optimizer.zero_grad()
        loss_of(Contests(*(x[some] for x in rivals)), model(), choosing).backward()
        optimizer.step()
        schedule.step()
    write_weights(dict(zip(VARIANTS, model().tolist(), strict=True)))
    print(f"Wrote {WEIGHTS_FILE}. Rebuild to use it.")


def write_weights(weights: dict[Variant, list[float]]) -> None:
    def braces(numbers: list[float] | tuple[int, ...]) -> str:
        return (
            "{" + ", ".join(f"{x:.3g}" if isinstance(x, float) else str(x) for x in numbers) + "}"
        )

    def heading(names: dict[str, tuple[int, float]]) -> str:
        return textwrap.fill(", ".join(names), 100, initial_indent="// ", subsequent_indent="// ")

    rows = {("", ()): [float(start) for _, start in AMOUNTS.values()], **weights}
    own, shared = len(OF_VARIANT), -len(SHARED)
    families = {family: row[own:shared] for (family, _), row in rows.items()}
    lines = [
        "// Written by `python -m benchmarks.planner fit`.",
        heading(OF_VARIANT),
        "constexpr VariantWeights kVariantWeights[] = {",
        *(
            f'    {{"{name}", {braces(tile)}, {braces(row[:own])}}},'
            for (name, tile), row in rows.items()
        ),
        "};",
        heading(OF_FAMILY),
        "constexpr FamilyWeights kFamilyWeights[] = {",
        *(f'    {{"{name}", {braces(row)}}},' for name, row in families.items()),
        "};",
        heading(SHARED),
        f"constexpr double kSharedWeights[] = {braces(weights[VARIANTS[0]][shared:])};",
    ]
    WEIGHTS_FILE.write_text("\n".join(lines) + "\n")


def read_weights() -> dict[Variant, list[float]]:
    tables = re.findall(r"(?s)= (\{.*?\});", WEIGHTS_FILE.read_text())
    own, families, shared = (
        ast.literal_eval(t.replace("{", "[").replace("}", "]")) for t in tables
    )
    return {(name, tuple(tile)): [*row, *dict(families)[name], *shared] for name, tile, row in own}
