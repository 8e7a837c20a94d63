"""benchmarks/programs.py, on the CPU at tiny sizes."""

import dataclasses
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_sgemm
from benchmarks import programs
from benchmarks.workloads import PROGRAMS, measure, networks, reference
from benchmarks.workloads.program import Outputs, Program, seeded
from benchmarks.workloads.results import ENABLED, TORCH, Results, Row, read_json
from torch_sgemm._tools.observe.profile import Kernel, Profile

pytestmark = pytest.mark.usefixtures("plain_cpu_convolutions")

CPU = torch.device("cpu")
LIBRARIES = {"transformers", "timm", "gpytorch", "linear_operator", "e3nn", "neuralop"}
LIBRARIES |= {"pytorch_optimizer", "sklearn", "torchdiffeq"}


class NarrowOps(TorchDispatchMode):
    """Collects the ops that give single precision."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        result = op(*arguments, **keywords or {})
        if {getattr(x, "dtype", None) for x in tree_leaves(result)} & {torch.float32, torch.cfloat}:
            self.names.add(op.__name__.split(".")[0])
        return result


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_repeats_itself_and_is_near_float64(name, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "compile", lambda module: None)  # it takes a minute
    program = PROGRAMS[name]
    assert program.tiny.keys() == program.usual.keys() >= set(program.for_float64 or {})
    try:
        step = seeded(program.build, program.tiny, CPU)
        first = step()
    except ModuleNotFoundError as error:
        if error.name not in LIBRARIES:
            raise
        pytest.skip(f"needs {error.name}, of the extra `programs`")
    with torch_sgemm.enable():
        second = step()
    with NarrowOps() as narrow:
        exact = reference.in_float64(step)
    assert (first.result.dtype, exact.result.dtype) == (torch.float32, torch.float64)
    assert narrow.names <= {"randn", "eye", "repeat"}  # inputs: a sketch, an identity, a grid
    most = 0.05 if name in ("resnet", "unet") else 1e-4  # where a ReLU may flip
    for outputs in (first, second):
        errors = reference.errors(outputs, exact)
        assert 0 < errors["result"] < 1e-3 and 0 < errors.get("gradients", 1e-9) < most


@pytest.mark.parametrize(
    ("build", "parameters"), [(networks.resnet50, 25_557_032), (networks.unet, 31_037_698)]
)
def test_the_networks_have_their_usual_sizes(build, parameters):
    with torch.device("meta"):
        assert sum(x.numel() for x in build().parameters()) == parameters


@pytest.mark.parametrize("channels_last", [False, True])
def test_channels_last_reaches_the_images_and_the_weights(channels_last):
    row = programs.empty_row("unet", SimpleNamespace(tiny=True, channels_last=channels_last))
    network, images = seeded(PROGRAMS["unet"].build, row.sizes, CPU).args
    assert {x.stride(1) == 1 for x in (images, network[0].weight)} == {channels_last}


def test_errors_are_norm_wise_over_all_gradients():
    exact = Outputs(torch.tensor([3.0, 4]), [torch.tensor([6.0]), torch.tensor([8j])])
    found = Outputs(torch.tensor([3.0, 5]), [torch.tensor([6.0]), torch.tensor([1 + 8j])])
    assert reference.errors(found, exact) == pytest.approx({"result": 0.2, "gradients": 0.1})


def test_overlaps_count_once_and_the_rest_is_the_hosts():
    spans = [(7, 8, "sgemm::a"), (0, 4, "sgemm::a"), (1, 2, "Memset"), (3, 6, "sgemm::conv::b")]
    (profile := Profile()).add(Kernel(*span) for span in spans)
    busy = profile.kernels
    expected = [("our products", 0.5), ("host", 0.3), ("our convolutions", 0.2)]
    assert list(measure.shares(busy, 10).items()) == expected
    assert measure.shares(busy, 6) == {"our products": 5 / 7, "our convolutions": 2 / 7}


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs the command in this process, with a program "extra" that is the given function."""
    monkeypatch.setattr(programs, "new_worker", partial(ThreadPoolExecutor, 1))
    monkeypatch.setattr(measure, "gc", SimpleNamespace(collect=list))  # it would take most time

    def run(function, *names):
        extra = Program("Extra", lambda: partial(function, torch.rand(4)), {}, {})
        monkeypatch.setitem(PROGRAMS, "extra", extra)
        path = tmp_path / "out.json"
        status = programs.main(["extra", *names, "--cpu", "--tiny", "--json", str(path)])
        return status, capsys.readouterr().out, read_json(path)

    return run


def test_the_command_times_each_way_with_tf32_off(run, monkeypatch):
    def timed(step):
        return 1 if torch_sgemm.is_enabled() else 3, step()

    def program(x):
        cudnn = torch.backends.cudnn
        assert cudnn.enabled and "tf32" not in (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
        return Outputs(x.exp())

    monkeypatch.setattr(measure, "timed", timed)
    status, out, results = run(program, "k-means")
    assert status == 0 and "Geometric mean of 2 of 2 programs: 3.00x" in out
    assert results.environment["torch"] == torch.__version__
    for row in results.rows:
        assert row.samples == {TORCH: [3] * 5, ENABLED: [1] * 5}
        assert 0 < row.errors[ENABLED]["result"] < 1e-6
        assert sum(row.shares.values()) == pytest.approx(1) and row.longest_kernels and row.ops


def out_of_memory(x):
    raise torch.OutOfMemoryError("no room")


def scaled_under_enable(factor, x):
    return Outputs(x * (factor if torch_sgemm.is_enabled() else 1))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: __import__("absent_library"), "No module named 'absent_library'"),
        (out_of_memory, "OutOfMemoryError: no room"),
        (lambda x: scaled_under_enable(1.1, x), "is wrong"),
        (lambda x: scaled_under_enable(math.nan, x), "is wrong"),
    ],
)
def test_a_failure_is_named_and_spares_the_others(run, function, cause):
    status, out, results = run(function, "k-means")
    assert status == 1 and re.search(f"FAILED extra: .*{cause}", out)
    assert "1 of 2 programs" in out and results.rows[1].shares and not results.rows[1].failure


@pytest.mark.parametrize(
    ("gain", "result", "gradients", "missed"),
    [(1.7, 2, 10, ""), (1.5, 1, 1, "under 1.6x"), (2, 2.1, 1, "result"), (2, 1, 11, "gradients")],
)
def test_a_network_must_keep_its_limits(monkeypatch, gain, result, gradients, missed):
    errors = {TORCH: {"result": 1, "gradients": 1}}
    errors[ENABLED] = {"result": result, "gradients": gradients}
    row = Row("unet", "", {}, {}, {TORCH: [gain], ENABLED: [1]}, errors, shares={"host": 1})
    monkeypatch.setattr(programs, "new_worker", partial(ThreadPoolExecutor, 1))
    monkeypatch.setattr(measure, "measured", lambda measurement, row, settings: row)
    programs.measure_all(Results({}, [row]), None, None, has_limits=True)
    assert bool(row.failure) == bool(missed) and missed in row.failure


def test_a_stored_result_is_shown_and_drawn(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    errors = {TORCH: {"result": 1e-6}, ENABLED: {"result": 1e-7}}
    rows = [
        Row("a", "A", {"tokens": 8}, {"tokens": 4}, {TORCH: [8], ENABLED: [1]}, errors),
        Row("b", "B", {}, samples={TORCH: [1], ENABLED: [2]}, errors=errors),
        Row("unchecked", "C", {}, samples={TORCH: [9], ENABLED: [1]}),
    ]
    results = Results({"gpu": "Invented GPU", "torch": "2", "remarks": ""}, rows)
    stored, plot = tmp_path / "in.json", tmp_path / "out.png"
    results.write_json(stored)
    assert programs.main(["--load", str(stored), "--plot", str(plot)]) == 0
    out = capsys.readouterr().out
    assert "2 of 3 programs: 2.00x" in out and "a: the errors are for 4 tokens, not 8" in out
    assert plot.read_bytes().startswith(b"\x89PNG")
    stored.write_text(json.dumps(dataclasses.asdict(rows[0])))
    assert programs.main(["--load", str(stored)]) == 2
