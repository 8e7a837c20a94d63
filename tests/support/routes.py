"""Runs a test on each route that a call can take, and shows what enable() made of it."""

import contextlib
import functools
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from tests.support.backend import StandIn
from torch_sgemm import enable
from torch_sgemm._extension import _C

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
needs_kernels = pytest.mark.skipif(not _C.HAS_CUDA, reason="it asks the kernels what they need")


def on_routes(*routes, skip_unfit_gpu=lambda: None):
    """Gives the test a `device`. On "lowered" that is the CPU with a StandIn, and the test fails
    if torch computes it all, unless it is marked with @launches_nothing."""

    def decorate(test):
        @pytest.mark.parametrize("device", routes)
        @functools.wraps(test)
        def run(device, **arguments):
            torch.manual_seed(0)
            if device == "cuda":
                skip_unfit_gpu()
            if device != "lowered":
                return test(device=device, **arguments)
            with StandIn() as gpu:
                test(device="cpu", **arguments)
            assert bool(gpu.launches) != hasattr(test, "launches_nothing")

        return run

    return decorate


def launches_nothing(test):
    """For a test of what is refused, or left to torch."""
    test.launches_nothing = True
    return test


on_every_route = on_routes("cpu", "lowered", CUDA)
on_our_routes = on_routes("lowered", CUDA)
on_each_device = on_routes("cpu", CUDA)


def enabled_if(is_on):
    return enable() if is_on else contextlib.nullcontext()


@contextlib.contextmanager
def deterministic():
    """torch then also fills each new tensor with NaN."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def within(context, function):
    def call(*inputs):
        with context():
            return function(*inputs)

    return call


def reasons_for(line, counts):
    """The calls on a line of report(), by why they were left to torch; "" for those taken."""
    return {why: n for (name, why), n in counts._counts().items() if name == line}


def assert_torchs_own_errors(*calls):
    """Each raises the same error with enable() as without."""
    for call in calls:
        with pytest.raises(RuntimeError) as torchs:
            call()
        with enable(), pytest.raises(RuntimeError) as ours:
            call()
        assert str(ours.value) == str(torchs.value)


def run_python(source):
    """In a process of its own, which can import the tests."""
    root = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})\n"
    command = [sys.executable, "-c", root + textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr
