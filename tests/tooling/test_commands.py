"""The command line as a whole, `info`, and the timing method."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torch_sgemm
from tests.plan.gpus import AMPERE, GEFORCE, HOPPER, TURING, WITHOUT_CODE
from tests.support.backend import StandIn
from tests.support.stand_in import memory
from torch_sgemm._tools import timing
from torch_sgemm._tools.cli import first_run
from torch_sgemm._tools.ops import OPS


@pytest.mark.slow
def test_the_first_run_needs_no_gpu_and_no_optional_package():
    code = (
        "import runpy, sys; sys.modules.update(rich=None, numpy=None, matplotlib=None); "
        "runpy.run_module('torch_sgemm', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(torch_sgemm.__file__).parent.parent,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("No GPU figures")
    assert "within the accuracy contract" in done.stdout
    assert "TFLOP" not in done.stdout


@pytest.fixture
def small_first_run(invented_gpu, monkeypatch, plain_cpu_convolutions):
    shapes = ["8x8x8", "1x2x16x16x8", "2x4x6:5x5:3:backward", "cholesky:30"]
    work = zip(first_run.WORK.items(), shapes, strict=True)
    monkeypatch.setattr(first_run, "WORK", {op: (x[0], "", shape) for (op, x), shape in work})


def test_the_first_runs_shapes_are_in_the_grammar():
    assert all(OPS[op].parse(x) for op, (_, *shapes) in first_run.WORK.items() for x in shapes)


@pytest.mark.usefixtures("small_first_run")
def test_the_first_run_shows_each_op_and_the_next_command(command):
    run = command()
    ways = re.findall(r"(\S+) 3.00 1.00 3.00x \d.\de-0[78] \d.\de-0[78]$", run.out, re.M)
    assert (run.status, ways) == (0, ["smem", "pipelined", *["enable()"] * 4])
    assert "torch_sgemm run" in run.lines[-1] and "Warning" not in run.out


@pytest.mark.usefixtures("small_first_run")
def test_the_first_run_tells_of_wrong_left_and_unsteady_rows(command, invented_gpu):
    def wrong(launch):
        memory.matrices_at(launch.problem.d, 1, 8, 8)[...] = 1

    invented_gpu.time = lambda calls, _: [timing.Timing(1, 0.3, call()) for call in calls]
    with StandIn(kernels={"product": wrong}, take=False):
        run = command()
    assert (run.status, run.out.count("WRONG"), "spread by up to 30%" in run.out) == (1, 3, True)
    assert re.search("Cholesky .* left to torch: torch is faster", run.out)


def test_the_version(command):
    run = command("--version")
    assert (run.status, run.out) == (0, f"torch_sgemm {torch_sgemm.__version__}")


def test_the_check_on_the_cpu_can_fail(command, no_gpu, monkeypatch):
    monkeypatch.setattr(first_run, "matmul", lambda a, b: (a @ b).half().float())
    run = command()
    assert (run.status, "OUTSIDE" in run.out) == (1, True)


@pytest.mark.parametrize("line", ["bench", "check", "profile smem"])
def test_commands_that_need_a_gpu_say_so(command, no_gpu, line):
    run = command(line)
    assert (run.status, run.out) == (2, "")
    assert "needs a GPU" in run.err


@pytest.mark.parametrize("name", ["", "run", "bench", "check", "profile", "info"])
def test_help(command, name):
    run = command(f"{name} --help")
    assert run.status == 0
    assert run.out.startswith(f"usage: torch-sgemm {name}".strip())


def test_info_without_a_gpu(command, no_gpu):
    run = command("info")
    assert run.status == 0
    assert f"torch {torch.__version__}" in run.lines
    assert any(line.startswith("GPU none: ") for line in run.lines)
    assert any(line.startswith("smem float32 FMA no ") for line in run.lines)


def test_info_tells_why_a_kernel_cannot_run(command, invented_gpu):
    invented_gpu.facts = TURING
    run = command("info")
    assert "T4, sm_75, 40 SMs" in run.out
    assert any(line.startswith("smem float32 FMA yes ") for line in run.lines)
    assert "tf32x3: it needs compute capability 8.0" in run.out


@pytest.mark.parametrize(
    ("facts", "products", "offers_refit"),
    [
        (HOPPER, "taken", False),
        (AMPERE, "taken where it is predicted to win by 1.25x", True),
        (GEFORCE, "left to torch, because the GPU has no tensor cores that beat float32 FMA", True),
        (WITHOUT_CODE, "left to torch, because this build has no code for the GPU", False),
    ],
    ids=["H100", "A100", "RTX 4090", "no code"],
)
def test_info_says_what_the_gpu_gets(command, invented_gpu, facts, products, offers_refit):
    invented_gpu.facts = facts
    run = command("info")
    assert f"products {products}" in run.lines
    assert ("would run fp16x3" in run.out) == products.startswith("taken")
    assert ("benchmarks.costs refit" in run.out) == offers_refit
    assert ("but for depthwise" in run.out) == (facts is GEFORCE)


class SimulatedQueue:
    """A host and a GPU with a clock each. The GPU starts no work before the host has queued it."""

    def __init__(self):
        self.host = self.gpu = 0.0
        self.order = []

    def launch(self, name, host_seconds, gpu_seconds):
        self.host += host_seconds
        self.gpu = max(self.gpu, self.host) + gpu_seconds
        self.order.append(name)
        return name

    def synchronize(self):
        self.host = max(self.host, self.gpu)

    def event(self, enable_timing):
        def record():
            event.time = self.gpu = max(self.gpu, self.host)

        event = SimpleNamespace(
            record=record,
            query=lambda: self.host >= event.time,
            elapsed_time=lambda end: 1e3 * (end.time - event.time),
        )
        return event


def test_timing_leaves_out_the_hosts_time(monkeypatch):
    queue = SimulatedQueue()
    scratch = SimpleNamespace(zero_=lambda: queue.launch("flush", 5e-6, 70e-6))
    cuda = SimpleNamespace(
        Event=queue.event,
        synchronize=queue.synchronize,
        current_device=lambda: 0,
        get_device_properties=lambda index: SimpleNamespace(L2_cache_size=1),
    )
    fake_torch = SimpleNamespace(cuda=cuda, int32=None, empty=lambda *_, **__: scratch)
    monkeypatch.setattr(timing, "torch", fake_torch)

    slow_host, fast_host = timing.time_calls(
        [lambda: queue.launch("a", 500e-6, 3e-6), lambda: queue.launch("b", 5e-6, 7e-6)]
    )
    assert (slow_host.seconds, fast_host.seconds) == pytest.approx((3e-6, 7e-6))
    assert (slow_host.result, fast_host.result) == ("a", "b")
    calls = [index for index, name in enumerate(queue.order) if name != "flush"][-10:]
    assert [queue.order[index] for index in calls] == ["a", "b"] * 5
    assert {queue.order[index - 1] for index in calls} == {"flush"}
