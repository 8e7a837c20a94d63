import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("module", ["opinfo_samples", "opinfo_attention_samples"])
def test_pytorchs_own_samples(module, device):
    tests = Path(__file__).parent
    command = [sys.executable, "-m", f"tests.{module}", device]
    result = subprocess.run(command, cwd=tests.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "samples pass" in result.stdout
