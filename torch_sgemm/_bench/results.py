"""A benchmark's results, and their JSON and CSV files. Every release must read version 1."""

import csv
import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._program import UserError
from .._shapes import Shape
from .._shapes_file import as_cell

FORMAT_VERSION = 1
TORCH = "torch"  # the kernel column of torch.matmul in float32
TF32 = "torch-tf32"  # and with TF32 allowed: a reference, which is not held to the contract
OK, WRONG, OUT_OF_MEMORY = "ok", "wrong", "out of memory"


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float  # a measured copy
    fma_flops: float  # the CUDA cores' float32 peak
    float16_flops: float  # a measured float16 product

    @property
    def float32_flops(self) -> float:
        """The best that float32 can do: three float16 products, or else FMA."""
        return max(self.float16_flops / 3, self.fma_flops)

    def seconds(self, shape: Shape) -> float:
        return max(shape.bytes / self.bytes_per_second, shape.flops / self.float32_flops)


@dataclass(frozen=True)
class Row:
    """One kernel on one shape. Figures are NaN where they were not measured."""

    shape: Shape
    kernel: str
    status: str
    plan: str = ""
    microseconds: float = math.nan
    spread: float = math.nan  # interquartile range over median
    tflops: float = math.nan
    speedup: float = math.nan  # over torch.matmul, timed in turn with this kernel
    ceiling_share: float = math.nan
    error: float = math.nan  # norm-wise, against float64
    bound_share: float = math.nan  # the worst entry's error over the contract's bound


_SHAPE_COLUMNS = {"class": "group"} | {key: key for key in ("name", "batch", *"mnk", "layout")}
_TEXT_COLUMNS = ("kernel", "status", "plan")
_FIGURE_COLUMNS = [column.name for column in dataclasses.fields(Row) if column.type is float]


@dataclass
class Results:
    environment: dict[str, Any]
    ceilings: Ceilings
    backward: bool = False
    complete: bool = False
    rows: list[Row] = field(default_factory=list)

    @property
    def any_contender_wrong(self) -> bool:
        return any(row.status == WRONG and row.kernel != TORCH for row in self.rows)

    def write_json(self, path: Path) -> None:
        document = {
            "format_version": FORMAT_VERSION,
            "environment": self.environment,
            "ceilings": dataclasses.asdict(self.ceilings),
            "backward": self.backward,
            "complete": self.complete,
        }
        # A line for each row keeps saved results short, and their diffs readable.
        head = "".join(f' "{key}": {json.dumps(value)},\n' for key, value in document.items())
        rows = ",\n".join(f"  {json.dumps(_flatten(row))}" for row in self.rows)
        path.write_text(f'{{\n{head} "rows": [\n{rows}\n ]\n}}\n')

    def write_csv(self, path: Path) -> None:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, [*_SHAPE_COLUMNS, *_TEXT_COLUMNS, *_FIGURE_COLUMNS])
            writer.writeheader()
            for row in self.rows:
                writer.writerow({key: as_cell(value) for key, value in _flatten(row).items()})


def read_json(path: Path) -> Results:
    try:
        document = json.loads(path.read_bytes())
        if document["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {document['format_version']}, and this torch_sgemm "
                f"reads up to {FORMAT_VERSION}: upgrade it"
            )
        limits = (document["ceilings"][limit.name] for limit in dataclasses.fields(Ceilings))
        return Results(
            {key: document["environment"][key] for key in ("gpu", "driver", "torch")}
            | document["environment"],
            Ceilings(*map(float, limits)),
            bool(document["backward"]),
            bool(document["complete"]),
            [_unflatten(record) for record in document["rows"]],
        )
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is not a file from `bench --json`: {cause}") from None


def _flatten(row: Row) -> dict[str, Any]:
    record = {column: getattr(row.shape, name) for column, name in _SHAPE_COLUMNS.items()}
    record |= {column: getattr(row, column) for column in _TEXT_COLUMNS}
    for column in _FIGURE_COLUMNS:
        figure = getattr(row, column)
        record[column] = float(f"{figure:.6g}") if math.isfinite(figure) else None
    return record


def _unflatten(record: dict[str, Any]) -> Row:
    shape = Shape(**{name: record[column] for column, name in _SHAPE_COLUMNS.items()})
    values: dict[str, Any] = {column: str(record[column]) for column in _TEXT_COLUMNS}
    values |= {name: float(record[name]) for name in _FIGURE_COLUMNS if record[name] is not None}
    return Row(shape, **values)
