"""Tables in plain text, and a progress bar if rich is installed."""

import contextlib
import importlib.util
import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence


def has_package(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def how_to_install(extra: str) -> str:
    return f"in torch_sgemm's source folder, run: pip install '.[{extra}]'"


class Table:
    """Columns of text. Those in `left` are aligned left, and the others right."""

    def __init__(self, header: Sequence[str], left: Collection[int] = (0,)) -> None:
        self.header = list(header)
        self.left = left
        self.rows: list[list[str]] = []

    def add(self, *cells: str) -> None:
        self.rows.append([*cells, *[""] * (len(self.header) - len(cells))])

    def __str__(self) -> str:
        lines = []
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        for cells in [self.header, ["-" * width for width in widths], *self.rows]:
            aligned = (
                cell.ljust(width) if index in self.left else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
            )
            lines.append("  ".join(aligned).rstrip())
        return "\n".join(lines)

    def print(self) -> None:
        print(self)


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function to call, with a label, as each of `total` steps begins."""
    if not (sys.stderr.isatty() and has_package("rich")):
        yield lambda label: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # Redrawn only between steps: a thread of its own would delay the calls being timed.
    with Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False
    ) as bar:
        task = bar.add_task("", total=total)
        steps = itertools.count()
        yield lambda label: bar.update(task, description=label, completed=next(steps), refresh=True)
