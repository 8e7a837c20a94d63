"""How wrong the estimates are, and what the choices lose."""

import statistics

from torch_sgemm._tools.bench.display import Table

from ..harness import LEAST_SPEEDUP
from .cases import Result

ROWS_SHOWN = 8


def _spread(values: list[float]) -> str:
    if len(values) < 2:
        return ""
    steps = statistics.quantiles(values, n=20, method="inclusive")
    return f"{steps[9]:.1%}, {steps[18]:.1%}"


def print_table(by_weights: dict[str, list[Result]]) -> None:
    columns = ["choices", "weights", "cases", "error", "loss", "gain", "least"]
    table = Table([*columns, f"under {LEAST_SPEEDUP}x"], left=(0, 1))
    kinds = sorted({x.kind for x in by_weights["present"]})
    for kind in kinds + ["all"] * (len(kinds) > 1):
        for name, results in by_weights.items():
            some = [x for x in results if kind in (x.kind, "all")]
            speedups = [x.speedup for x in some]
            table.add(
                *(kind, name, str(len(some))),
                _spread([error for x in some for error in x.errors]),
                _spread([x.loss for x in some]),
                f"{statistics.geometric_mean(speedups):.2f}x",
                f"{min(speedups):.2f}x",
                str(sum(x < LEAST_SPEEDUP for x in speedups)),
            )
    table.print()
    print("The estimates' error, and the loss against the best option: median, 95th percentile.")
    print("The gain over torch is a geometric mean. Calls that share a margin share a line.")


def print_worst(results: list[Result]) -> None:
    for title, badness in [
        ("Slowest against torch", lambda x: -x.speedup),
        ("Greatest losses", lambda x: x.loss),
    ]:
        print(title)
        for x in sorted(results, key=badness, reverse=True)[:ROWS_SHOWN]:
            print(f"  {x.speedup:5.2f}x torch, {x.loss:4.0%} loss, {x.kind}: {x.text}")
