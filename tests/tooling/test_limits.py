"""The benchmarks that have a limit, on small shapes and the invented GPU's clock."""

import csv
import itertools
import math

import pytest
import torch

import torch_sgemm
from benchmarks import calls, everyday, scaling, sweep, worst
from benchmarks.attention import masked
from tests.support.backend import StandIn
from tests.support.routes import run_python
from tests.tooling.small_ops import SHAPES, small_shapes, spoiled
from torch_sgemm._tools.ops import OPS

pytestmark = pytest.mark.usefixtures("plain_cpu_convolutions")


@pytest.fixture(autouse=True)
def small_work(monkeypatch, invented_gpu):
    for op in OPS.values():
        monkeypatch.setattr(op, "hostile_shapes", SHAPES[op.name])
        monkeypatch.setattr(op, "random_shapes", lambda seed, op=op: small_shapes(op))
    monkeypatch.setattr(masked, "SHAPE", OPS["attention"].parse("1x1x256x256x8:backward"))
    monkeypatch.setattr(scaling, "SERIES", {"attention": [["1x2/1x1x8x16", "1x2/1x1x80x16"]]})
    monkeypatch.setattr(sweep, "CALLS_IN_A_ROW", 1)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    invented_gpu.set_clock([1])


@pytest.mark.parametrize(
    ("clock", "status"),
    [([1, 1, 2], 0), ([1, 1.1, 2, 1, 1.1, 1.1, 1], 1), ([1, 1.1, 2, 1, 1.1, 1, 1.1], 0)],
    ids=["as fast", "slower in either order", "slower only in second place"],
)
def test_sweep(op, invented_gpu, tmp_path, capsys, clock, status):
    invented_gpu.set_clock(clock)
    assert sweep.main([op.name, "--csv", str(tmp_path / "out.csv")]) == status
    assert ("OVER" in capsys.readouterr().out) == status
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(dict.fromkeys(op.parse(row["shape"]) for row in rows)) == small_shapes(op)
    assert {float(row["by_name_gpu"]) for row in rows} == {2e6}


@pytest.mark.parametrize(
    ("take", "kernels", "microseconds", "status"),
    [
        (False, (["potrf"], ["potrf"]), 105, 0),
        (False, (["potrf"], ["copy", "potrf"]), 105, 1),
        (False, ([], []), 105, 1),
        (False, (["potrf"], ["potrf"]), 120, 1),
        (True, (["potrf"], ["potrf"]), 105, 1),
    ],
    ids=["only noise", "other kernels", "a blind profiler", "slow to judge", "taken"],
)
def test_a_left_call_is_not_timed_against_itself(
    invented_gpu, monkeypatch, take, kernels, microseconds, status
):
    seen = itertools.cycle(kernels)
    monkeypatch.setattr(sweep, "kernels_of", lambda call: next(seen))
    monkeypatch.setattr(
        sweep, "host_seconds", lambda call: (100, microseconds)[torch_sgemm.is_enabled()] * 1e-6
    )
    invented_gpu.set_clock([1, 1.1, 2, 1, 1.1, 1.1, 1])
    with StandIn(take=take):
        assert sweep.main(["solvers", "--count", "1"]) == status


@pytest.mark.gpu
def test_the_profiler_tells_our_kernels_from_torchs():
    """In a process of its own, in which no other test has used the profiler."""
    run_python("""
        import torch, torch_sgemm
        from benchmarks.sweep import kernels_of

        x = torch.ones(64, 64, device="cuda")
        torchs, ours = (kernels_of(lambda: mm(x, x)) for mm in (torch.mm, torch_sgemm.mm))
        assert torchs and ours and torchs != ours, (torchs, ours)
    """)


@pytest.mark.parametrize(("ours", "status"), [(2.4, 0), (2.6, 1)])
def test_worst(op, invented_gpu, capsys, ours, status):
    invented_gpu.set_clock([1, 1] * (len(op.hostile_families) - 1) + [1, ours])
    assert worst.main([op.name]) == status
    out = capsys.readouterr().out
    assert f"The worst is {ours:.2f}" in out and op.hostile_families[-1] in out
    assert "WRONG" not in out


@pytest.mark.parametrize(("torchs", "status"), [(40e-6, 0), (60e-6, 1)])
def test_a_random_shape_is_judged_only_if_it_takes_long_enough(
    invented_gpu, monkeypatch, torchs, status
):
    monkeypatch.setattr(OPS["grouped"], "hostile_families", OPS["grouped"].costliest_families)
    invented_gpu.set_clock([1, 1] * 2 + [torchs, 3 * torchs] * 2)
    assert worst.main(["grouped", "--random-shapes", "1"]) == status


def test_a_random_shape_gets_only_families_that_suit_it(monkeypatch):
    op, tried = OPS["solvers"], []

    def measure(card, op, shape, family):
        tried.append((shape.group, family))
        return worst.Trial(shape, family, 1, 1, True)

    monkeypatch.setattr(worst, "measure", measure)
    monkeypatch.setattr(op, "random_shapes", lambda seed: map(op.parse, ["svd:9", "qr:9"]))
    worst.random_shapes(None, op, 2, 0)
    assert tried == [("svd", "mixed_units"), ("qr", "mixed_units"), ("qr", "all NaN")]


@pytest.mark.parametrize("fault", [2, math.nan])
@pytest.mark.parametrize("name", ["products", "attention"])
@pytest.mark.parametrize("benchmark", [sweep, worst])
def test_a_wrong_result_fails(monkeypatch, capsys, benchmark, name, fault):
    monkeypatch.setattr(OPS[name], "by_name", spoiled(OPS[name].by_name, "result", fault))
    assert benchmark.main([name]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_a_result_that_is_wrong_under_enable_fails_the_sweep(monkeypatch):
    right = OPS["products"].through_torch
    sides = {False: right, True: spoiled(right, "dB", 2)}
    monkeypatch.setattr(
        OPS["products"], "through_torch", lambda inputs: sides[torch_sgemm.is_enabled()](inputs)
    )
    assert sweep.main(["products"]) == 1


def test_a_lost_nan_fails_the_worst_case(op, monkeypatch, capsys):
    def losing_nan(inputs, right=op.by_name):
        return {name: x.nan_to_num() for name, x in right(inputs).items()}

    monkeypatch.setattr(op, "hostile_families", ["normal", "all NaN"])
    monkeypatch.setattr(op, "by_name", losing_nan)
    assert worst.main([op.name]) == 1
    assert "all NaN  WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(("longer", "status"), [(10, 0), (13, 1)])
def test_time_must_grow_no_faster_than_the_work(invented_gpu, longer, status):
    invented_gpu.set_clock([1, 1, 1, longer])
    assert scaling.main(["attention"]) == status


def test_a_long_attention_is_judged_relative_to_its_small_result(monkeypatch):
    op = OPS["attention"]
    monkeypatch.setattr(scaling, "SERIES", {"attention": [["1x1x1x40000x16"]]})
    assert scaling.main(["attention"]) == 0
    monkeypatch.setattr(op, "by_name", spoiled(op.by_name, "result", 1.05))
    assert scaling.main(["attention"]) == 1


@pytest.mark.parametrize(("peaks", "status"), [((1, 10), 0), ((1, 13), 1), ((200, 200), 1)])
def test_memory_must_grow_no_faster_and_stay_under_the_cap(invented_gpu, peaks, status):
    peaks = iter([0, peaks[0] * 1e7, 0, peaks[1] * 1e7])
    invented_gpu.peak_bytes = lambda call: next(peaks)
    assert scaling.main(["attention"]) == status


@pytest.mark.parametrize(("ours", "factor", "status"), [(1, 1, 0), (1.2, 1, 1), (1, 2, 1)])
def test_everyday(invented_gpu, monkeypatch, ours, factor, status):
    x = torch.ones(3)
    steps = (everyday.step_of(f, x, gradient=x) for f in (torch.exp, lambda x: factor * x.exp()))
    monkeypatch.setattr(everyday, "ROWS", [lambda _: [everyday.Row("exp", 1.1, *steps)]])
    invented_gpu.set_clock([1, ours])
    assert everyday.main([]) == status


@pytest.mark.parametrize(("ours", "status"), [(0.25, 0), (0.9, 1)])
def test_masked(invented_gpu, capsys, ours, status):
    invented_gpu.set_clock([5, ours, 1])
    assert masked.main([]) == status
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[2] for row in rows if row[:1] == ["padding,"]] == ["25%"] * 2


def test_the_sweep_can_keep_to_some_classes_and_to_a_time(tmp_path, capsys):
    def swept(*options):
        assert sweep.main(["solvers", "--csv", str(tmp_path / "out.csv"), *options]) == 0
        return [line.partition(":")[0] for line in (tmp_path / "out.csv").read_text().split()[1:]]

    assert swept("--only", "cholesky_solve") == ["cholesky_solve"]
    assert swept("--seconds", "0") == ["cholesky"]
    assert sweep.main(["solvers", "--only", "eigh"]) == 2
    assert "has the class eigh" in capsys.readouterr().err


@pytest.mark.parametrize(("fault", "status"), [(1, 0), (-1, 1), (math.nan, 1)])
@pytest.mark.parametrize("text", ["lu_factor:12x9", "complex_svd:12x9", "lu_solve:9x2"])
@pytest.mark.parametrize("benchmark", [sweep, worst])
def test_a_decomposition_is_judged_too(monkeypatch, benchmark, text, fault, status):
    op = OPS["solvers"]
    monkeypatch.setattr(op, "hostile_shapes", [text])
    monkeypatch.setattr(op, "random_shapes", lambda seed: [op.parse(text)])
    first, *_ = op.by_name(op.inputs(op.parse(text), "cpu"))
    monkeypatch.setattr(op, "by_name", spoiled(op.by_name, first, fault))
    assert benchmark.main(["solvers"]) == status


@pytest.mark.parametrize(
    ("gain", "factor", "verdict"), [(2, 1, ""), (1.9, 1, "UNDER"), (2, 1.1, "WRONG")]
)
def test_calls(monkeypatch, capsys, gain, factor, verdict):
    def step():
        return {"result": torch.full([3], factor if torch_sgemm.is_enabled() else 1.0)}

    monkeypatch.setattr(calls, "KINDS", {"one": lambda _: [calls.Row("ones", step, 2)]})
    monkeypatch.setattr(calls, "loop_seconds", lambda *_: 1 if torch_sgemm.is_enabled() else gain)
    assert calls.main([]) == bool(verdict)
    assert capsys.readouterr().out.rstrip().endswith(verdict or "2x")


@pytest.mark.parametrize(("gain", "verdict"), [(1.4, "UNDER"), (1.6, calls.SHORT), (2.1, "2x")])
def test_a_call_that_is_short_of_its_target_must_keep_its_gain(monkeypatch, capsys, gain, verdict):
    row = calls.Row("ones", lambda: {"result": torch.ones(3)}, target=2, reached=1.5)
    monkeypatch.setattr(calls, "KINDS", {"one": lambda _: [row]})
    monkeypatch.setattr(calls, "loop_seconds", lambda *_: 1 if torch_sgemm.is_enabled() else gain)
    assert calls.main([]) == (verdict == "UNDER")
    assert capsys.readouterr().out.rstrip().endswith(verdict)
