"""The peers of `bench`, and benchmarks/measure_all."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.attention import flex
from torch_sgemm._tools.attention import Case, Contract

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
ROOT = Path(__file__).parents[2]


def test_importing_the_package_imports_none_of_the_tooling():
    code = "import sys, torch_sgemm; sys.exit('torch_sgemm._tools' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_the_triton_peer_takes_the_options_of_bench(invented_gpu, monkeypatch, tmp_path, capsys):
    pytest.importorskip("triton")
    peer = importlib.import_module("benchmarks.triton_peer")
    monkeypatch.setattr(peer, "triton_tf32x3", lambda a, b: a @ b)
    monkeypatch.chdir(tmp_path)
    assert peer.main(["--sizes", "8", "--kernels", "smem", "--no-tf32", "--json", "out.json"]) == 0
    rows = json.loads(Path("out.json").read_text())["rows"]
    assert [row["kernel"] for row in rows] == ["torch", "smem", "triton-tf32x3"]
    assert "triton-tf32x3" in capsys.readouterr().out

    assert peer.main(["--shapes", "missing.csv"]) == 2
    assert "missing.csv" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="no backward"):
        peer.main(["--backward"])


def test_the_xla_peer_multiplies_every_layout(invented_gpu, monkeypatch, capsys):
    pytest.importorskip("jax")
    peer = importlib.import_module("benchmarks.xla_peer")
    monkeypatch.setattr(peer, "ALGORITHMS", ["F32_F32_F32"])  # which a CPU has too
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    assert peer.main(["8x9x10", "8x9x10:NT", "3x8x9x10:TN"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if " XLA " in line]
    assert [0 < float(row[-1]) < 1e-6 for row in rows] == [True] * 3


@pytest.mark.parametrize("mask", ["none", "causal", "padding", "bias"])
def test_the_flex_peer_computes_attention(monkeypatch, mask):
    monkeypatch.setattr(flex, "_compiled", flex.flex_attention)
    inputs = Case(batch=2, heads=4, key_heads=2, mask=mask, backward=False).inputs()
    assert Contract(inputs).failures(inputs.run(flex.flex)) == {}


def test_the_flex_peer_takes_the_options_of_bench(invented_gpu, monkeypatch, capsys):
    monkeypatch.setattr(flex, "_compiled", flex.flex_attention)
    monkeypatch.setattr(flex, "_compile_ahead", lambda shapes: shapes)
    assert flex.main(["--attention", "1x2x1x20x16"]) == 0
    assert " flex " in capsys.readouterr().out


def measure_all(folder, *names, python):
    """With a shell script in the place of Python."""
    stand_in = folder / "python"
    stand_in.write_text(f"#!/bin/sh\n{python}\n")
    stand_in.chmod(0o755)
    path = {"PATH": f"{folder}:{os.environ['PATH']}"}
    command = [ROOT / "benchmarks/measure_all", folder / "my results", *names]
    return subprocess.run(command, env=os.environ | path, capture_output=True, text=True)


def test_each_result_is_stored_with_its_command_and_outlives_a_failure(tmp_path):
    stores_json = 'for last; do :; done; echo {} >"$last"; echo 2.00x; echo Wrote "$last"'
    assert measure_all(tmp_path, "programs", python=stores_json).returncode == 0
    assert measure_all(tmp_path, "programs", python="exit 2").returncode == 1
    assert {path.name: path.read_text() for path in (tmp_path / "my results").iterdir()} == {
        "programs.txt": "$ python benchmarks/programs.py --json programs.json\n2.00x\n",
        "programs.json": "{}\n",
    }


def test_an_unknown_result_runs_nothing(tmp_path):
    run = measure_all(tmp_path, "suite", "sweet", python="echo ran")
    assert (run.returncode, run.stdout) == (2, "")
    assert "no result is named sweet" in run.stderr
