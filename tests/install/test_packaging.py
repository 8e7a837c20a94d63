"""The build's choices, the backend and the loader. Nothing here compiles."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import venv
from pathlib import Path

import architectures
import cuda_toolkit
import prerequisites
import pytest
import torch
import units

import torch_sgemm
from torch_sgemm import _extension

ROOT = Path(__file__).parents[2]
CUDA_13 = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121}
CUDA_12_6 = {50, 60, 70, 75, 80, 86, 87, 89, 90}


def python(code, cwd, executable=sys.executable, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [executable, "-c", code]
    return subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("requested", "visible", "known", "expected"),
    [
        ("", [], CUDA_13, "sm_75 sm_80 compute_80 sm_90a sm_100 sm_120"),
        ("", [], CUDA_12_6, "sm_75 sm_80 compute_80 sm_90a"),
        ("", [90, 90], CUDA_13, "sm_90a"),
        ("native", [89, 75], CUDA_13, "sm_75 sm_89"),
        ("", [120], CUDA_12_6, "compute_90"),
        ("8.0+PTX", [90], CUDA_13, "sm_80 compute_80"),
        ("9.0", [], CUDA_13, "sm_90a"),
        ("9.0a+PTX", [], CUDA_13, "compute_90 sm_90a"),
        ("7.5 8.6;10.0a,12.0+PTX;", [], CUDA_13, "sm_75 sm_86 sm_100a sm_120 compute_120"),
        ("Ada;Hopper", [], CUDA_13, "sm_89 compute_89 sm_90a compute_90"),
    ],
)
def test_architectures(requested, visible, known, expected):
    targets = architectures.choose_targets(requested, visible, known)
    assert sorted(target.code for target in targets) == sorted(expected.split())


def test_flags_keep_the_suffix_out_of_ptx():
    assert {target.flag for target in architectures.choose_targets("9.0a+PTX", [], CUDA_13)} == {
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90,code=compute_90",
    }


def test_each_file_of_the_binding_is_in_one_unit(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    written = units.write_units(tmp_path)
    included = re.findall(r'#include "torch/(.*)"', "".join(path.read_text() for path in written))
    assert sorted(units.BINDING / name for name in included) == sorted(units.BINDING.rglob("*.cpp"))
    for path in written:
        os.utime(path, (0, 0))
    assert {path.stat().st_mtime for path in units.write_units(tmp_path)} == {0}


@pytest.mark.parametrize(
    ("requested", "visible", "message"),
    [("sm_90", [], "'sm_90'"), ("7.0;8.0", [], "names 7.0,"), ("", [61], "nothing to compile")],
)
def test_impossible_architectures(requested, visible, message):
    with pytest.raises(SystemExit, match=message):
        architectures.choose_targets(requested, visible, CUDA_13)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    prerequisites.check_compiler()
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(SystemExit, match=r"apt install g\+\+"):
        prerequisites.check_compiler()
    monkeypatch.setenv("CXX", "g++-99 -pipe")
    with pytest.raises(SystemExit, match=r"CXX names g\+\+-99,"):
        prerequisites.check_compiler()


def test_missing_python_headers_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr(prerequisites.sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(SystemExit, match=r"apt install python3\.\d+-dev"):
        prerequisites.check_compiler()


def test_backend_sees_the_torch_that_isolation_hides(tmp_path):
    venv.create(tmp_path / "target")
    (site,) = tmp_path.glob("target/lib/*/site-packages")
    (tmp_path / "isolation").mkdir()
    hide = f"import sys; sys.path.remove({str(site)!r})"  # as pip does it
    (tmp_path / "isolation" / "sitecustomize.py").write_text(hide)

    def requirements():
        code = "import build_backend; print(*build_backend.get_requires_for_build_wheel())"
        executable = tmp_path / "target" / "bin" / "python"
        isolated = {"PYTHONPATH": str(tmp_path / "isolation"), "PATH": "/nowhere"}
        chosen = {"CXX": shutil.which("g++"), "TORCH_CUDA_ARCH_LIST": "8.0"}
        return python(code, ROOT / "tools", executable, **isolated, **chosen).stdout.split()

    assert requirements() == ["setuptools>=77", "ninja", "torch>=2.11,==2.*", cuda_toolkit.WHEELS]
    (site / "torch.py").write_text("class version: cuda = None")
    assert requirements() == ["setuptools>=77", "ninja"]
    (site / "setuptools-80.0.dist-info").mkdir()
    (site / "setuptools-80.0.dist-info" / "METADATA").write_text("Name: setuptools\nVersion: 80.0")
    shutil.copy(shutil.which("true"), tmp_path / "target" / "bin" / "ninja")
    assert requirements() == []


@pytest.fixture
def source(tmp_path):
    left_out = shutil.ignore_patterns(".*", "build", "*.so", "*-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=left_out)


def test_sdist_holds_what_the_build_needs(source, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from setuptools import build_meta; "
    done = python(code + f"build_meta.build_sdist({str(tmp_path)!r})", source)
    assert done.returncode == 0, done.stderr
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
        metadata = archive.extractfile(f"{archive.getnames()[0]}/PKG-INFO").read().decode()
    assert f"Requires-Dist: {prerequisites.TORCH}" in metadata.splitlines()
    assert "Dynamic: requires-dist" not in metadata  # or uv would refuse match-runtime
    files = [path for top in ("csrc", "tools", "torch_sgemm") for path in (source / top).rglob("*")]
    needed = {str(path.relative_to(source)) for path in files if "__pycache__" not in path.parts}
    assert needed | {"setup.py", "pyproject.toml"} <= packed


def test_the_record_describes_this_build():
    assert _extension.BUILD["torch"] == torch.__version__
    assert bool(_extension.BUILD["architectures"]) == _extension._C.HAS_CUDA


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "not built for this Python"),
        (b"", "is damaged"),
        (b'\x7fELF torch_sgemm build record {"torch": "1.2"}\0', "against torch 1.2, and this is"),
    ],
)
def test_an_unfit_library_is_refused_with_the_cure(content, message, tmp_path, monkeypatch):
    library = tmp_path / "_C.so"
    if content is not None:
        library.write_bytes(content)
    monkeypatch.setattr(_extension, "_libraries", lambda: tmp_path.glob("*.so"))
    with pytest.raises(ImportError, match=message) as raised:
        _extension._find()
    assert str(raised.value).endswith(_extension.REBUILD_COMMAND)


@pytest.mark.parametrize(
    ("pip", "install"),
    [("present", "'/a b/python' -m pip install"), (None, "uv pip install --python '/a b/python'")],
)
def test_the_cure_uses_an_installer_that_is_there(pip, install, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", "/a b/python")
    if pip:
        (tmp_path / "pip.py").touch()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        command = _extension._rebuild_command()
    assert command == f"{install} --no-cache-dir --no-deps --force-reinstall ."


@pytest.mark.slow
def test_setuptools_still_imports_after_us():
    """Inductor and torch.utils.cpp_extension import it."""
    done = python("import torch_sgemm, setuptools", Path(torch_sgemm.__file__).parents[1])
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_checkout_borrows_the_installed_library(tmp_path):
    checkout, installed = (tmp_path / place / "torch_sgemm" for place in ("checkout", "site"))
    package = Path(torch_sgemm.__file__).parent
    shutil.copytree(package, checkout, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    installed.mkdir(parents=True)
    library = shutil.copy(_extension._C.__file__, installed)
    code = "import torch_sgemm as t; print(t.__path__[0], t._extension._C.__file__)"
    done = python(code, checkout.parent, PYTHONPATH=str(installed.parent))
    assert done.stdout.split() == [str(checkout), library], done.stderr
