import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from torch_sgemm._tools.bench import nsight
from torch_sgemm._tools.cli import profile

# From ncu under `profile smem --shape 2048x2048x2048` on an H200, less its other columns.
NCU_OUTPUT = Path(__file__).parent / "data" / "ncu_smem.txt"


def report(**changes):
    fields = {
        "function": "_ZN5sgemm12_GLOBAL__N_111smem_kernelILi32EEEvNS_7ProblemE",
        "blocks": 540,
        "threads": 1024,
        "registers": 32,
        "shared_bytes": 8192,
        "local_bytes": 0,
        "resident_blocks": 2,
    }
    return SimpleNamespace(**fields | changes)


@pytest.fixture
def run_with_ncu(command, invented_gpu, tmp_path, monkeypatch):
    """Profiles smem, with this shell script as ncu."""
    invented_gpu.report_launches = lambda work: [report()]
    cat = shutil.which("cat")
    monkeypatch.setenv("PATH", str(tmp_path))

    def run(script):
        if script:
            (tmp_path / "ncu").write_text(f'#!/bin/sh\ncat={cat}\necho "$@" >arguments\n{script}\n')
            (tmp_path / "ncu").chmod(0o755)
        return command("profile smem --shape 100x200x200")

    return run


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "is not on the PATH"),
        ("echo '==ERROR== ERR_NVGPUCTRPERM - no permission'; exit 1", "may not read"),
        ("echo '==ERROR== LibraryNotLoaded'; echo bye; exit 9", "failed: LibraryNotLoaded"),
        ("exit 0", "failed: no message"),
    ],
)
def test_without_counters_the_rest_is_printed(run_with_ncu, script, reason):
    run = run_with_ncu(script)
    assert run.status == 0
    assert reason in run.out
    assert {"smem_kernel", "theoretical occupancy 100%", "waves an SM 2.50"} <= set(run.lines)
    assert "32% of 1, the speed of a copy" in run.out
    assert run.lines[-1] == "The bottleneck is arithmetic, at 80% of its ceiling."


def test_with_counters(run_with_ncu):
    run = run_with_ncu(f"$cat '{NCU_OUTPUT}'")
    assert "--clock-control none" in Path("arguments").read_text()
    assert "sectors a request: loads 4.0" in run.lines
    assert not [line for line in run.lines if line.endswith(" -")], "a counter was not read"
    assert run.lines[-1].startswith("The bottleneck is shared memory (")


@pytest.mark.parametrize(
    ("changes", "occupancy", "limits"),
    [
        ({}, 1, ["registers", "threads"]),
        ({"threads": 256, "registers": 129, "resident_blocks": 1}, 1 / 8, ["registers"]),
        (
            {"threads": 128, "shared_bytes": 82 * 1024, "resident_blocks": 1},
            1 / 16,
            ["shared memory"],
        ),
        ({"threads": 32, "shared_bytes": 0, "resident_blocks": 32}, 1 / 2, ["block slots"]),
    ],
)
def test_what_limits_occupancy(invented_gpu, changes, occupancy, limits):
    launch = profile.describe_launch(report(**changes), invented_gpu)
    assert (launch.occupancy, launch.limits) == (occupancy, limits)


SHARED = {"l1": 90, "shared_wavefronts": 9, "wavefronts": 10}


@pytest.mark.parametrize(
    ("counters", "blocks", "expected"),
    [
        ({"fma": 80, "l1": 65}, 540, "the FMA pipe (80% busy)"),
        ({"tensor": 90, "l2": 70}, 540, "the tensor cores"),
        ({"dram": 90, "l2": 70}, 540, "DRAM"),
        ({"l1": 99, "load_sectors": 33, "load_requests": 2}, 540, "uncoalesced global loads"),
        ({"l1": 99, "load_sectors": 32, "load_requests": 2}, 540, "global loads"),
        (SHARED, 540, "shared memory (90% busy)"),
        (SHARED | {"load_conflicts": 3}, 540, "shared memory, where bank conflicts make 33%"),
        ({"fma": 30}, 16, "too little parallel work: 16 blocks for 108 SMs"),
        ({"fma": 30}, 540, "latency"),
    ],
)
def test_bottleneck(invented_gpu, counters, blocks, expected):
    launch = profile.describe_launch(report(blocks=blocks), invented_gpu)
    launch = launch._replace(counters=nsight.Counters(dict.fromkeys(nsight.METRICS, 0) | counters))
    assert profile.bottleneck([launch], 10, 10, 1e-3, 108).startswith(expected)


@pytest.mark.gpu
def test_on_the_gpu(command):
    run = command("profile smem --shape 320x320x320 --no-ncu")
    assert run.status == 0
    assert "blocks x threads 100 x 1024" in run.lines
    assert run.lines[-1].startswith("The bottleneck is ")
