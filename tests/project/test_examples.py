"""The examples run, and show what they claim to."""

import re
import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*.py"))
COMPARISONS = [path for path in EXAMPLES if path.stem != "plain_torch"]


@pytest.mark.gpu
@pytest.mark.parametrize("path", COMPARISONS, ids=lambda path: path.stem)
def test_our_error_is_float32s_and_not_tf32s(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    rows = re.findall(r"^(\w+) .* error (\S+),", capsys.readouterr().out, re.MULTILINE)
    errors = {name: float(error) for name, error in rows}
    assert errors["torch_sgemm"] <= 1.5 * errors["torch"]
    has_tf32_row = path.stem != "gaussian_process"
    if has_tf32_row and torch.cuda.get_device_capability() >= (8, 0):
        assert errors["TF32"] > 5 * errors["torch_sgemm"]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_without_a_gpu_they_say_so(path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a CUDA GPU"):
        runpy.run_path(str(path), run_name="__main__")
