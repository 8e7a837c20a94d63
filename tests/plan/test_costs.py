"""The cost models' weights, and the command that measures and refits them."""

import contextlib
import math
import random
import re
import shutil
import statistics
import subprocess
from itertools import count, islice
from types import SimpleNamespace

import pytest
import torch

from benchmarks.costs import choices, fit, sweeps
from benchmarks.costs.__main__ import SUBJECTS, main
from benchmarks.costs.cases import results_of
from benchmarks.costs.products import problem_of
from tests.support.backend import VOLTA, StandIn, invented_hopper
from tests.support.routes import needs_kernels
from torch_sgemm._extension import _C
from torch_sgemm._tools import plans as _plans
from torch_sgemm._tools.bench import gpu

from .gpus import (
    AMPERE,
    BLACKWELL,
    GEFORCE,
    GPUS,
    HOPPER,
    HOPPER_FROM_PTX,
    HOPPER_WITH_FASTER_MEMORY,
    TURING,
)

TINY = {
    "attention": ["1x2x70x70x8:causal", "1x4/2x70x70x8:bias:backward"],
    "convolutions": ["2x4x4:6x6:3:backward", "1x4x4:9:3:stride=2:groups=2:backward"],
    "complex": ["8x8x8", "2x8x8x8"],
    "solvers": ["cholesky:8", "solve_triangular:2x8x3"],
}


def random_contests(name, shapes):
    subject = SUBJECTS[name]
    for shape in islice(subject.shapes(0), shapes):
        for part in ("", "unfused") if name == "attention" else subject.part_names:
            yield shape, part, subject.contest(shape, part, HOPPER)


def estimates():
    for shape in islice(SUBJECTS["products"].shapes(0), 48):
        yield from (x.estimate for x in _plans.candidates(problem_of(shape), "auto", HOPPER))
    for name in ("attention", "convolutions", "complex"):
        for *_, contest in random_contests(name, 40 if name == "complex" else 500):
            yield from (contest.ours, contest.torchs)


@needs_kernels
def test_every_term_has_a_weight_and_every_weight_a_term():
    models = {x.model for x in estimates()} | {*map(_C.thresholds_of, _C.Op.__members__.values())}
    rows = re.findall(r'(?m)^\{"Hopper", "(.*?)", (.*)', fit.WEIGHTS_FILE.read_text())
    written = {(row, name) for row, rest in rows for name in re.findall('"(.*?)"', rest)}
    assert written == {(term.row, term.name) for model in models for term in model.terms}


@needs_kernels
def test_the_fit_uses_the_builds_own_formula():
    some = list(estimates())
    models = list({x.model for x in some})
    predictor = fit.Predictor(models, len(some[0].amounts), {}, HOPPER)
    present = {
        (term.row, term.name): weight
        for model in models
        for term, weight in zip(model.terms, model.weights(HOPPER), strict=False)
    }
    predictor.guesses = torch.tensor([present[key] for key in predictor.keys])
    numbers = torch.tensor([models.index(x.model) for x in some])
    predicted = predictor(numbers, torch.tensor([x.amounts for x in some]))
    assert predicted.tolist() == pytest.approx([x.seconds(HOPPER) for x in some], rel=1e-4)


def test_the_weights_choose_well_on_the_sweep_that_they_come_from():
    """A change to an amount, or to a kernel's variants, needs a new fit."""
    (sweep,) = sweeps.load([sweeps.FOLDER / "h100.json.xz"], [SUBJECTS["products"]])
    cases = [case for case in sweep.cases() if "auto" in case.kind]
    losses = [(x.seconds[0] or math.inf) / x.seconds[x.best] - 1 for x in cases]
    assert statistics.median(losses) < 0.01 and statistics.fmean(losses) < 0.05


@needs_kernels
@pytest.mark.parametrize(
    ("name", "weights", "gain"),
    [
        ("attention", "Hopper", 1.8),
        ("convolutions", "Hopper", 1.4),
        ("attention", "Hopper from PTX", 1.6),
        ("convolutions", "Hopper from PTX", 1.03),
        ("solvers", "Hopper from PTX", 2),
    ],
)
def test_no_call_of_the_stored_sweep_is_taken_at_a_loss(name, weights, gain):
    (sweep,) = (x for x in sweeps.load(sweeps.stored(), [SUBJECTS[name]]) if x.name == weights)
    speedups = [x.speedup for x in results_of(sweep.cases())]
    assert min(speedups) >= fit.LEAST_SPEEDUP and statistics.geometric_mean(speedups) > gain


@needs_kernels
@pytest.mark.parametrize("device", [HOPPER, HOPPER_WITH_FASTER_MEMORY], ids=lambda x: x.name)
@pytest.mark.parametrize("name", ["attention", "convolutions"])
def test_the_shapes_of_bench_are_taken_unless_they_are_thin(name, device):
    subject = SUBJECTS[name]
    for shape in (shape for named in subject.op.suite() for shape in subject.op.modes(named)):
        expected = {"stem": (), "depthwise": ("dWeight",)}.get(shape.name, subject.part_names)
        if shape.name != "bottleneck":  # a plain product, which has no contest
            wins = [
                x for x in subject.part_names if subject.contest(shape, x, device).is_won(device)
            ]
            assert wins == [*expected], shape


@needs_kernels
def test_a_tiled_fft_is_expected_of_cudnn_only_if_it_searches():
    subject = SUBJECTS["convolutions"]
    shape = subject.op.parse("32x96x96:56x56:5")
    parts = "result", "result" + choices.SEARCHED
    assert [subject.contest(shape, x, HOPPER).is_won(HOPPER) for x in parts] == [True, False]


@needs_kernels
@pytest.mark.parametrize("device", [HOPPER, AMPERE, GEFORCE, TURING], ids=lambda x: x.name)
def test_a_large_depthwise_gradient_needs_no_tensor_cores_to_win(device):
    subject = SUBJECTS["convolutions"]
    shape = subject.op.parse("48x96x96:56x56:7:groups=96:channels_last")
    assert subject.contest(shape, "dWeight", device).is_won(device)
    assert not subject.contest(shape.but(filter=3), "dWeight", device).is_won(device)


@needs_kernels
def test_many_short_heads_under_a_bias_are_taken_on_the_code_for_sm_80():
    subject = SUBJECTS["attention"]
    (windows,) = subject.op.choose("windows")
    assert subject.contest(windows, "", HOPPER_FROM_PTX).is_won(HOPPER_FROM_PTX)


def test_complex_products_are_taken_only_where_real_ones_use_tensor_cores():
    subject, devices = SUBJECTS["complex"], (HOPPER, AMPERE, BLACKWELL, GEFORCE)
    wins = [subject.contest(subject.op.parse("8192x8192x8192"), "", x).is_won(x) for x in devices]
    assert wins == [True, True, True, False]


@pytest.mark.parametrize("op", _C.Op.__members__.values(), ids=_C.Op.__members__)
def test_borrowed_weights_never_count_as_measured(op):
    sm_75 = invented_hopper(code_capability=75, has_wgmma=False)
    fitted = [
        x
        for x in [*GPUS, sm_75, invented_hopper(tensor_ratio=1.85)]
        if _C.thresholds_of(op).is_fitted(x)
    ]
    assert fitted in ([HOPPER], [HOPPER, HOPPER_FROM_PTX])


@needs_kernels
@pytest.mark.parametrize(
    ("name", "text", "part", "wins_on_volta"),
    [
        ("attention", "8x32/8x1x8192x128", "", True),
        ("attention", "2x32x4096x4096x128", "", False),
        ("convolutions", "8x256x256:128x128:3", "result", False),
    ],
)
def test_only_a_variant_that_the_gpu_can_run_wins(name, text, part, wins_on_volta):
    subject = SUBJECTS[name]
    wins = [subject.contest(subject.op.parse(text), part, x).is_won(x) for x in (AMPERE, VOLTA)]
    assert wins == [True, wins_on_volta]


@needs_kernels
def test_attention_meets_torchs_on_the_same_tensor_cores_however_slow():
    subject = SUBJECTS["attention"]
    long, decoding = map(subject.op.parse, ["2x32x4096x4096x128", "8x32/8x1x8192x128"])
    assert subject.contest(long, "", GEFORCE).is_won(GEFORCE)
    assert [subject.contest(x, "", TURING).is_won(TURING) for x in (long, decoding)] == [
        False,
        True,
    ]


@pytest.mark.parametrize("take", [False, True])
@pytest.mark.parametrize("name", TINY)
def test_a_sweep_sees_whether_enable_took_its_call(name, take):
    subject = SUBJECTS[name]
    for part in subject.parts(subject.op.parse(TINY[name][1]), torch.device("cpu")):
        with subject.op.settings(is_timed=True), StandIn(take=take):
            assert subject.is_taken(part) == take


@pytest.fixture
def weights_file(monkeypatch, tmp_path):
    file = shutil.copy(fit.WEIGHTS_FILE, tmp_path / "weights.inc")
    monkeypatch.setattr(fit, "WEIGHTS_FILE", file)
    return file


@pytest.fixture
def card(monkeypatch):
    """The CPU, on which each look at the clock takes a second, and ours takes half torch's time."""

    def time(calls, seconds):
        return [
            SimpleNamespace(seconds=x, result=call()) for x, call in zip((1, 2), calls, strict=True)
        ]

    card = SimpleNamespace(device=torch.device("cpu"), facts=HOPPER, time=time)
    monkeypatch.setattr(gpu, "why_none", lambda: None)
    monkeypatch.setattr(gpu, "current", lambda: card)
    monkeypatch.setattr(sweeps, "time", SimpleNamespace(monotonic=count().__next__))
    monkeypatch.setattr(choices.Choice, "is_taken", lambda *_: True)
    for name, texts in TINY.items():
        shapes = [SUBJECTS[name].op.parse(text) for text in texts]
        monkeypatch.setattr(SUBJECTS[name], "shapes", lambda _, x=shapes: iter(x * 100))
    return card


@needs_kernels
def test_a_sweep_ends_on_time_and_outlives_a_failure(card, tmp_path, capsys):
    calls, time = count(), card.time
    card.time = lambda *arguments: time(*arguments) if next(calls) != 2 else 1 / 0
    main(["measure", "--into", str(tmp_path), "--seconds", "40"])
    assert sweeps.time.monotonic() < 45
    assert capsys.readouterr().out.count("failed: ZeroDivisionError") == 1
    main(["report", "--sweeps", str(tmp_path / "hopper-seed-0.json.xz")])
    assert re.findall(r"(\w+), on Hopper", capsys.readouterr().out) == list(TINY)
    with pytest.raises(SystemExit, match="exists"):
        main(["measure", "--into", str(tmp_path), "--seed", "0"])


@needs_kernels
def test_one_command_measures_fits_rebuilds_and_benches(card, weights_file, tmp_path, monkeypatch):
    commands = []

    def run(command, cwd):
        commands.append((command, weights_file.read_text()))
        return SimpleNamespace(returncode=0)

    card.facts = AMPERE
    monkeypatch.setattr(subprocess, "run", run)
    # Weights that are once set count as fitted for the rest of the process.
    monkeypatch.setattr(sweeps, "using", lambda *_: contextlib.nullcontext())
    main(["refit", "solvers", "--into", str(tmp_path), "--seconds", "4"])
    (rebuild, weights), (bench, _) = commands
    assert '{"Ampere", "solvers", {{"least order", 128}' in weights
    assert {"build_ext", "install"} & {*rebuild} and bench[-2:] == ["bench", "--suite"]


@pytest.mark.parametrize(
    ("solver", "term"),
    [
        *(("cholesky", "least order"), ("lu_solve", "least order"), ("inv", "least order of LU")),
        *(("lstsq", "least order of QR"), ("complex_svd", "least order of SVD")),
    ],
)
def test_a_solvers_least_order_rises_past_a_loss(solver, term):
    subject, times = SUBJECTS["solvers"], {10: [2, 1], 5000: [2, 1], 9000: [1, 2]}
    rows = [
        ({"shape": f"{solver}:{n}", "part": "", "seconds": x}, HOPPER) for n, x in times.items()
    ]
    rules = subject.rules(sweeps.Sweep(subject, rows).cases())
    assert [name for (_, name), x in rules.items() if x == 5001] == [term]


def test_every_product_is_taken_only_where_few_lose():
    subject = SUBJECTS["products"]
    (sweep,) = sweeps.load([sweeps.FOLDER / "h100.json.xz"], [subject])
    measured = sweep._replace(rows=sweep.rows[:120]).cases()
    faster_torch = [case._replace(torch_seconds=0.7 * case.torch_seconds) for case in measured]
    margins = [subject.rules(x).popitem()[1] for x in (measured, faster_torch)]
    assert margins == [0, _C.CLEAR_MARGIN]


@needs_kernels
def test_a_broken_gpu_ends_the_sweep_with_an_error(card, tmp_path, capsys):
    card.time = lambda *_: 1 / 0
    with pytest.raises(SystemExit, match="Nothing was measured of attention"):
        main(["measure", "attention", "--into", str(tmp_path)])
    assert capsys.readouterr().out.count("failed") == sweeps.MOST_FAILURES_IN_A_ROW


@needs_kernels
def test_a_fit_stops_the_losses_on_a_gpu_where_ours_is_slower(monkeypatch, weights_file, capsys):
    noise, rows = random.Random(0), []
    for shape, part, contest in random_contests("attention", 300):
        seconds = 2 * contest.ours.seconds(HOPPER), contest.torchs.seconds(HOPPER)
        seconds = [x * noise.uniform(0.95, 1.05) for x in seconds]
        rows.append(({"shape": str(shape), "part": part, "seconds": seconds}, HOPPER))
    monkeypatch.setattr(sweeps, "load", lambda *_: [sweeps.Sweep(SUBJECTS["attention"], rows)])
    monkeypatch.setattr(fit, "FOLDS", 2)
    monkeypatch.setattr(SUBJECTS["attention"], "steps", 300)
    before = set(weights_file.read_text().splitlines())
    main(["fit", "attention"])

    lines = re.findall(r"(?m)^all .* (\d+)$", capsys.readouterr().out)
    present, held_out, refitted = map(int, lines)
    assert present > 10 and held_out <= 1 and refitted == 0
    after = set(weights_file.read_text().splitlines())
    assert len(after) == len(before) and after != before
    assert all(line.startswith('{"Hopper", "attention') for line in after ^ before)
