"""Measures a sweep, stores it, and reads it back. A file holds shapes and times from one GPU."""

import json
import lzma
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path
from typing import NamedTuple

from torch_sgemm._extension import _C
from torch_sgemm._tools.bench import gpu
from torch_sgemm._tools.plans import Device

from .cases import Case, Row, Subject, Weights, using

FOLDER = Path(__file__).with_name("sweeps")
MOST_FAILURES_IN_A_ROW = 5  # some CUDA errors fail every later call


class Sweep(NamedTuple):
    """Of one subject, on GPUs that share their weights."""

    subject: Subject
    rows: list[tuple[Row, Device]]

    @property
    def device(self) -> Device:
        return self.rows[0][1]

    @property
    def name(self) -> str:
        """Of those weights."""
        return str(_C.weights_name(self.device))

    def cases(self) -> list[Case]:
        return [case for row, device in self.rows for case in self.subject.cases(row, device)]

    def using(self, weights: Weights, cases: list[Case]) -> AbstractContextManager[None]:
        models = {estimate.model for case in cases for estimate in case.estimates}
        return using(weights, filter(None, [*models, self.subject.thresholds]), self.device)


def stored() -> list[Path]:
    return sorted(FOLDER.glob("*.json.xz"))


def load(files: Sequence[Path], subjects: Sequence[Subject]) -> Iterator[Sweep]:
    contents = [json.loads(lzma.decompress(file.read_bytes())) for file in files]
    for subject in subjects:
        by_name = defaultdict(list)
        for saved in contents:
            device = _C.Device(**saved["device"])
            for row in saved.get(subject.name, []):
                by_name[_C.weights_name(device)].append((row, device))
        yield from (Sweep(subject, rows) for rows in by_name.values())


def _rows(card: gpu.Gpu, subject: Subject, shapes: Iterator[object], end: float) -> Iterator[Row]:
    failures = 0
    for shape in shapes:
        try:
            yield from subject.measure(card, shape)
            failures = 0
        except Exception as error:
            print(f"{subject.name}: {shape} failed: {error!r:.300}", flush=True)
            failures += 1
        if time.monotonic() >= end or failures == MOST_FAILURES_IN_A_ROW:
            return


def measure(subjects: list[Subject], into: Path, seconds: float, seed: int | None) -> Path:
    """Returns the new file. The seed is by default the first that this GPU has none for."""
    if reason := gpu.why_none():
        sys.exit(f"Measuring needs a GPU, and {reason}")
    card = gpu.current()
    code = _C.weights_name(card.facts).removeprefix(card.facts.architecture)
    name = re.sub(r"\W+", "-", (card.facts.name + code).lower().removeprefix("nvidia "))
    if seed is None:
        seed = next(x for x in count() if not (into / f"{name}-seed-{x}.json.xz").exists())
    file = into / f"{name}-seed-{seed}.json.xz"
    if file.exists():
        sys.exit(f"{file} exists; give another --seed or folder")
    file.parent.mkdir(parents=True, exist_ok=True)
    facts = {x: getattr(card.facts, x) for x in dir(card.facts) if not x.startswith("_")}
    del facts["architecture"]  # which follows from the rest
    subjects = [subject for subject in subjects if subject.runs_on(card.facts)]
    if not subjects:
        sys.exit(f"Our kernels run none of that on {card.facts.name}")
    rows: dict[str, list[Row]] = {subject.name: [] for subject in subjects}
    end = time.monotonic() + seconds
    for index, subject in enumerate(subjects):
        share = subject.share / sum(x.share for x in subjects[index:])
        now, shapes = time.monotonic(), subject.shapes(seed)
        try:
            rows[subject.name].extend(_rows(card, subject, shapes, now + share * (end - now)))
        finally:  # an interrupted sweep keeps what it has
            file.write_bytes(lzma.compress(json.dumps({"device": facts, **rows}).encode()))
            print(f"{subject.name}: {len(rows[subject.name])} timed, in {file}", flush=True)
    if empty := [name for name, found in rows.items() if not found]:
        sys.exit(f"Nothing was measured of {', '.join(empty)}")
    return file
