"""A project that pins torch gets a build for that torch. Real installers run on stub wheels."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow
# Ours, but for the compilers: it stops once it has its torch.
BACKEND = """
from build_backend import cuda_toolkit, get_requires_for_build_wheel, target_environment

cuda_toolkit.are_kernels_wanted = lambda: False

def prepare_metadata_for_build_wheel(*_, **__):
    target_environment.reveal()
    import torch
    raise SystemExit(f"builds for {torch.VERSION}.")

build_wheel = prepare_metadata_for_build_wheel
"""
MATCH_RUNTIME = """
[tool.uv.extra-build-dependencies]
torch_sgemm = [{ requirement = "torch", match-runtime = true }]"""


def write_wheel(folder, name, version):
    """Into a simple index."""
    info, file = f"{name}-{version}.dist-info", f"{name}-{version}-py3-none-any.whl"
    (folder := folder / name).mkdir(parents=True, exist_ok=True)
    with open(folder / "index.html", "a") as index:
        print(f'<a href="{file}">{file}</a>', file=index)
    with zipfile.ZipFile(folder / file, "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version!r}\nclass version: cuda = None")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def run(tmp_path):
    """In a folder with an empty `.venv`, our `source`, and wheels of torch 2.12 to 2.16."""
    uv = pytest.importorskip("uv").find_uv_bin()
    source, wheels = tmp_path / "source", tmp_path / "wheels"
    shutil.copytree(ROOT / "tools", source / "tools")
    shutil.copy(ROOT / "README.md", source)
    (source / "tools/backend.py").write_text(BACKEND)
    project = (ROOT / "pyproject.toml").read_text()
    (source / "pyproject.toml").write_text(project.replace('"build_backend"', '"backend"'))
    for version in ("2.12.0+cpu", "2.13.0", "2.16.0"):
        write_wheel(wheels, "torch", version)
    for name in ("setuptools", "ninja"):
        write_wheel(wheels, name, "99.0")
    venv.create(tmp_path / ".venv", symlinks=True)
    (tmp_path / "requirements.txt").write_text("Torch == 2.13.0  # as the cluster has\n./source\n")
    (source / "nested.txt").write_text("-r ../requirements.txt  # from this file's folder\n")
    variables = {
        "PATH": os.defpath,
        "HOME": str(tmp_path),
        "PIP_CONFIG_FILE": os.devnull,
        "uv": f"{uv} --offline",
        "pip": f"{sys.executable} -m pip --python .venv/bin/python",
        "from": f"--index-url {wheels.as_uri()}",
    }

    def output_of(command):
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    return output_of


@pytest.mark.parametrize("installer", ["$pip", "$uv pip"])
@pytest.mark.parametrize(
    ("installed", "wanted", "version"),
    [
        (None, "./source", "2.16.0"),
        (None, "torch==2.13.0 ./source", "2.13.0"),
        (None, "'torch<2.14' ./source", "2.13.0"),
        (None, "-r requirements.txt", "2.13.0"),
        (None, "--requirement=source/nested.txt", "2.13.0"),
        ("2.16.0", "torch==2.13 ./source", "2.13.0"),
        ("2.12.0+cpu", "torch==2.12.0 ./source", "2.12.0+cpu"),
    ],
)
def test_a_pin_beside_us(run, installer, installed, wanted, version):
    if installed:
        run(f"$uv pip install $from torch=={installed}")
    assert f"builds for {version}." in run(f"{installer} install $from {wanted}")


@pytest.mark.parametrize(
    ("version", "addition", "expected"),
    [
        ("2.13.0", "", "builds for 2.13.0."),
        ("2.12.0+cpu", "", MATCH_RUNTIME.splitlines()[-1]),
        ("2.12.0+cpu", MATCH_RUNTIME, "builds for 2.12.0+cpu."),
    ],
    ids=["plain", "another index", "matched"],
)
@pytest.mark.parametrize("command", ["$uv sync $from", "$uv lock $from && $uv sync --frozen $from"])
def test_a_locked_project(run, tmp_path, command, version, addition, expected):
    (tmp_path / "pyproject.toml").write_text(f"""
        [project]
        name = "mine"
        version = "1"
        requires-python = ">=3.10"
        dependencies = ["torch=={version}", "torch_sgemm"]

        [tool.uv.sources]
        torch_sgemm = {{ path = "source" }}
        {addition}
    """)
    assert expected in run(command)
