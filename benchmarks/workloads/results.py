"""What was measured of each program, and its JSON file."""

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch_sgemm._tools.program import UserError

from .program import Limits

TORCH, ENABLED = "torch", "enable()"
# An error is gross past both. They are loose, since a ReLU or a router may flip by chance.
_GROSS_ERROR, _GROSS_RATIO = 1e-2, 10


@dataclass
class Row:
    name: str
    title: str
    sizes: dict[str, int]
    sizes_for_errors: dict[str, int] = field(default_factory=dict)  # those that differ
    samples: dict[str, list[float]] = field(default_factory=dict)  # seconds, for each way
    errors: dict[str, dict[str, float]] = field(default_factory=dict)  # for each way and output
    shares: dict[str, float] = field(default_factory=dict)  # of the time under enable()
    longest_kernels: dict[str, float] = field(default_factory=dict)  # seconds
    calls: list[str] = field(default_factory=list)  # enable()'s report
    failure: str = ""
    ops: list[dict[str, Any]] = field(default_factory=list)  # the profile, as `run` stores it

    def seconds(self, way: str) -> float:
        return statistics.median(self.samples[way])

    @property
    def gain(self) -> float:
        return self.seconds(TORCH) / self.seconds(ENABLED)

    @property
    def is_wrong(self) -> bool:
        return not all(
            error <= max(_GROSS_RATIO * self.errors[TORCH][part], _GROSS_ERROR)
            for part, error in self.errors.get(ENABLED, {}).items()
        )

    def missed(self, limits: Limits) -> str:
        """The first of them that it misses, if any."""
        for part, most in limits.most_errors.items():
            if not self.errors[ENABLED][part] <= most * self.errors[TORCH][part]:
                return f"the error of its {part} is over {most} times torch's"
        return f"it gains under {limits.least_gain}x" * (self.gain < limits.least_gain)


@dataclass
class Results:
    environment: dict[str, Any]
    rows: list[Row]

    @property
    def counted(self) -> list[Row]:
        """The rows whose gain counts: their results were checked, and are right."""
        return [row for row in self.rows if row.errors and not row.is_wrong]

    @property
    def mean_gain(self) -> float:
        return statistics.geometric_mean(row.gain for row in self.counted)

    def write_json(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")


def read_json(path: Path) -> Results:
    try:
        document = json.loads(path.read_bytes())
        return Results(document["environment"], [Row(**row) for row in document["rows"]])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a result of benchmarks/programs.py: {error}") from None
