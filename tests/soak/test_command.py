"""`python -m tests.soak` with its workers, on the CPU."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
from unittest import mock

import pytest
import torch

# Even a count of the GPUs starts the driver, which the forked workers then could not use.
with mock.patch.multiple(torch.cuda, is_available=None, device_count=None, _lazy_init=None):
    from tests.soak import __main__ as command
    from tests.soak import tally
    from tests.soak.test_soak import as_if_ours

FORKING = multiprocessing.get_context("forkserver")
FORKING.set_forkserver_preload([__name__])  # so torch is imported only once


def on_the_cpu(options, fault, out):
    """The command, in a session of its own. Rounds have 2 calls, which torch computes."""

    def soak(op, first_seed, cases, device, streams, is_over):
        if first_seed == 20 * 10**7:
            exec(fault)
        return tally.soak(op, first_seed, cases, "cpu", launched_by=as_if_ours, is_over=is_over)

    os.setsid()
    os.dup2(out.fileno(), sys.stdout.fileno())
    tally.GroupedProducts.most_calls = 2
    torch.cuda.get_device_name, torch.cuda.Stream = lambda: "No GPU", lambda: None
    command.plans.obstacles, command.gpu_under_test = dict, contextlib.nullcontext
    command.soak, command.SECONDS_BETWEEN_SAVES = soak, 0
    sys.argv[1:] = "--ops", "grouped_mm", "--processes", "2", *options
    sys.exit(not command.main())


@pytest.fixture
def run(tmp_path):
    """Gives the exit status and the stored result."""

    def run(*options, in_a_later_step="pass", interrupt=None):
        path, (reader, writer) = tmp_path / "soak.json", FORKING.Pipe(duplex=False)
        arguments = [*options, "--json", str(path)], in_a_later_step, writer
        process = FORKING.Process(target=on_the_cpu, args=arguments)
        with writer:
            process.start()
        with reader, open(reader.fileno(), closefd=False) as out:
            try:
                if interrupt:
                    assert "cases passed" in out.readline()
                    interrupt(process.pid, signal.SIGINT)
                process.join(120)
            finally:
                if process.is_alive():
                    os.killpg(process.pid, signal.SIGKILL)
            (total,) = (line.split() for line in out if line.startswith("all "))
        result = json.loads(path.read_text())
        assert total[1] == f"{result['counts']['all']['cases']:,}"
        return process.exitcode, result

    return run


def test_a_whole_run_counts_each_case_once(run):
    status, result = run("--cases", "200")
    assert (status, result["gpu"], result["failures"]) == (0, "No GPU", [])
    counts = result["counts"]["all"]
    assert (counts["cases"], counts["passed"], counts["geometries"]) == (200, 200, 100)


def test_the_time_limit_cuts_a_step_short(run):
    status, result = run("--cases", "100000000", "--seconds", "3")
    assert (status, result["failures"]) == (1, [])
    assert 0 < result["counts"]["all"]["passed"] < 1_000_000


@pytest.mark.parametrize("interrupt", [os.kill, os.killpg])
def test_an_interrupted_run_keeps_its_counts(run, interrupt):
    status, result = run("--cases", "10000", interrupt=interrupt)
    assert (status, result["failures"]) == (1, [])
    assert 100 <= result["counts"]["all"]["passed"] < 10_000


@pytest.mark.parametrize(
    ("fault", "error"), [("os._exit(1)", "BrokenProcessPool"), ("1 / 0", "ZeroDivisionError")]
)
def test_a_broken_worker_ends_the_run_with_one_error(run, fault, error):
    status, result = run("--cases", "200", in_a_later_step=fault)
    (failure,) = result["failures"]
    assert status == 1 and error in failure["error"]
    assert 0 < result["counts"]["all"]["passed"] < 200
