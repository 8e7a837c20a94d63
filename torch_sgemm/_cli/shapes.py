"""The products to measure: from the command line, a CSV file, or the built-in suite."""

import csv
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from . import CommandError

SUITE_FILE = Path(__file__).parent.parent / "shapes.csv"
LAYOUTS = ("NN", "NT", "TN", "TT")
_COLUMNS = ("class", "name", "batch", "m", "n", "k", "layout")
_LARGEST_SIZE = 2**63 - 1
_FORMULA = (
    r"'*\s*[-=+@]"  # how a cell starts that a spreadsheet would run, or that is marked not to
)


@dataclass(frozen=True)
class Shape:
    """(batch, m, k) times (batch, k, n). A T in the layout makes that operand a transposed view."""

    m: int
    n: int
    k: int
    batch: int = 1
    layout: str = "NN"
    name: str = ""
    group: str = ""  # the column "class"

    @property
    def sizes(self) -> str:
        sizes = (self.m, self.n, self.k)
        return "x".join(map(str, sizes if self.batch == 1 else (self.batch, *sizes)))

    @property
    def label(self) -> str:
        return self.name or f"{self.sizes} {self.layout}"

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def bytes(self) -> int:
        """The least traffic: A and B read once, and the result written once."""
        return 4 * self.batch * (self.m * self.k + self.k * self.n + self.m * self.n)

    def operands(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Normal random A and B, the same on every run; on "meta", only their strides."""
        generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
        batch = () if self.batch == 1 else (self.batch,)

        def matrix(rows: int, columns: int, letter: str) -> torch.Tensor:
            if letter == "T":
                return matrix(columns, rows, "N").mT
            values = torch.empty((*batch, rows, columns), device=device)
            return values.normal_(generator=generator) if generator else values

        return matrix(self.m, self.k, self.layout[0]), matrix(self.k, self.n, self.layout[1])


def parse_size(text: str) -> int:
    """A positive whole number, as a spreadsheet may show it: 4096, 4096.0, 4,096 or 4 096."""
    digits = text.strip()
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", digits):
        raise ValueError(f"{text!r} may mean {digits[:-4]} or {digits[:-4]}000; write digits alone")
    if re.fullmatch(r"[1-9]\d{0,2}([.,'\s])\d{3}(\1\d{3})*", digits):
        digits = re.sub(r"\D", "", digits)
    if scientific := re.fullmatch(r"(\d)[.,]?(\d*)[eE]\+?(\d+)", digits):
        first, decimals, exponent = scientific[1], scientific[2], int(scientific[3])
        if exponent > len(decimals):
            raise ValueError(f"{text!r} may have been rounded; write all its digits")
        digits = f"{first}{decimals[:exponent]}.{decimals[exponent:]}0"
    whole = re.fullmatch(r"(\d{1,19})([.,]0+)?", digits)
    if not whole or not 0 < int(whole[1]) <= _LARGEST_SIZE:
        raise ValueError(f"{text!r} is not a positive whole number")
    return int(whole[1])


def parse_shape(text: str) -> Shape:
    """MxNxK or BATCHxMxNxK, with an optional layout after a colon: 8192x3072x768:NT."""
    sizes, _, layout = text.partition(":")
    parts = re.split("[xX\N{MULTIPLICATION SIGN}]", sizes)
    if len(parts) not in (3, 4):
        raise ValueError(f"{text!r} is not MxNxK or BATCHxMxNxK, such as 8192x3072x768:NT")
    *batch, m, n, k = map(parse_size, parts)
    return Shape(m, n, k, batch[0] if batch else 1, _parse_layout(layout))


def _parse_layout(text: str) -> str:
    layout = text.strip().upper() or "NN"
    if layout not in LAYOUTS:
        raise ValueError(f"{text!r} is not one of the layouts {', '.join(LAYOUTS)}")
    return layout


def as_cell(value: object) -> object:
    """With the apostrophe that makes a spreadsheet show text as text. `read_shapes` removes it."""
    return f"'{value}" if isinstance(value, str) and re.match(_FORMULA, value) else value


def read_shapes(path: Path) -> list[Shape]:
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), errors="replace")
    lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n|$)", text)
    try:
        first, delimiter = _find_header(lines)
    except ValueError as error:
        raise CommandError(f"{path}: {error}") from None

    # `lines` ends with an empty one, so an open quote spans lines even in the last row.
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
    shapes = []
    line = first + 1  # where the row that is being read starts

    def rows() -> Iterator[list[str]]:
        nonlocal line
        for cells in reader:
            last = first + reader.line_num
            if last > line:
                _check_quotes(lines[line - 1 : last], delimiter)
            yield cells
            line = last + 1

    try:
        remaining = rows()
        header = _column_names(next(remaining))
        if twice := [name for name in _COLUMNS if header.count(name) > 1]:
            raise ValueError(f"the column {twice[0]} appears twice")
        for cells in remaining:
            words = [word for word in _column_names(cells) if word]
            if words and words[0].rstrip(":") in ("total", "totals", "sum"):
                print(f"{path}, line {line}: ignoring a total", file=sys.stderr)
            elif words and _column_names(cells) != header:
                shapes.append(_parse_row(header, cells))
    except (ValueError, csv.Error) as error:
        raise CommandError(f"{path}, line {line}: {error}") from None
    if not shapes:
        raise CommandError(f"{path}: no shapes follow the header on line {first + 1}")
    if unknown := [name for name in header if name and name not in _COLUMNS]:
        print(
            f"{path}: ignoring the columns {', '.join(unknown)}; "
            f"those read are {', '.join(_COLUMNS)}",
            file=sys.stderr,
        )
    return shapes


def _check_quotes(lines: list[str], delimiter: str) -> None:
    """A cell may span lines. But a quote that is left open swallows the rows that follow."""
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise ValueError("a quote is opened and not closed") from None


def _column_names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The index of the first line that names m, n and k, and its delimiter."""
    nearest = "the file is empty" if not "".join(lines).strip() else "no line names any of them"
    fewest_missing = 3
    for index, line in enumerate(lines):
        for delimiter in ",;\t|":
            names = [name.strip("\"'") for name in _column_names(line.split(delimiter))]
            missing = [name for name in "mnk" if name not in names]
            if not missing:
                return index, delimiter
            if len(missing) < fewest_missing:
                fewest_missing = len(missing)
                nearest = f"line {index + 1} lacks {' and '.join(missing)}"
    raise ValueError(
        "it needs a header with the columns m, n and k, "
        f"separated by commas, semicolons or tabs, but {nearest}"
    )


def _parse_row(header: list[str], cells: list[str]) -> Shape:
    if any(cell.strip() for cell in cells[len(header) :]):
        raise ValueError(f"it has {len(cells)} cells, and the header has {len(header)}")
    row = {name: " ".join(cell.split()) for name, cell in zip(header, cells, strict=False)}
    sizes = {}
    for name in ("m", "n", "k", "batch"):
        if row.get(name):
            try:
                sizes[name] = parse_size(row[name])
            except ValueError as error:
                raise ValueError(f"column {name}: {error}") from None
        elif name != "batch":
            raise ValueError(f"column {name} is empty")
    layout = _parse_layout(row.get("layout", ""))
    name, group = (re.sub(f"^'(?={_FORMULA})", "", row.get(key, "")) for key in ("name", "class"))
    return Shape(**sizes, layout=layout, name=name, group=group)
