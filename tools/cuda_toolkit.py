"""Finds a CUDA toolkit that suits torch: the machine's own, or else the one in NVIDIA's wheels."""

import ctypes
import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

# With `nvcc` alone, CUDA 13.0 gets the newest nvvm and crt, whose output its ptxas cannot read.
WHEELS = "cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]"
USUAL_ROOT = "/usr/local/cuda"
FIRST_MAJOR_WITH_WHEELS = 13  # the nvcc wheel of CUDA 12 holds only ptxas
_TRIAL_SOURCE = "#include <cuda_fp16.h>\n__global__ void trial(__half* x) { *x = 1.f; }\n"


class Toolkit(NamedTuple):
    root: Path
    version: str
    capabilities: set[int]  # 90 for compute capability 9.0

    @property
    def major(self) -> int:
        return _major(self.version)


class _UnsuitableError(Exception):
    pass


def find(torch_cuda: str, required: bool) -> Toolkit | None:
    """The toolkit in CUDA_HOME; or else the first one found that suits this torch.

    None if the machine has no toolkit at all, and one is not `required`.
    """
    places = _places(torch_cuda)
    if not (required or _chosen_home() or any(map(shutil.which, places))):
        return None
    toolkit, faults = _first_suitable(torch_cuda)
    if toolkit:
        return toolkit
    major = _major(torch_cuda)
    if major < FIRST_MAJOR_WITH_WHEELS:
        cure = (
            f"NVIDIA's wheels have no nvcc {major}.x. Install that toolkit and set CUDA_HOME to "
            f"it, or install a torch for CUDA {FIRST_MAJOR_WITH_WHEELS} or later."
        )
    elif _chosen_home():
        cure = "Unset CUDA_HOME and CUDA_PATH, and the build finds or brings a toolkit by itself."
    else:
        cure = f'To get one, run: pip install "{_pinned_wheels(torch_cuda)}"'
    raise SystemExit(
        f"torch_sgemm: this torch was built for CUDA {torch_cuda}, so the kernels need "
        f"nvcc {major}.x, but {'; '.join(faults)}.\n{cure}"
    )


def missing_wheels(torch_cuda: str | None) -> list[str]:
    """What an installer must bring for `find` to succeed."""
    if not torch_cuda or _major(torch_cuda) < FIRST_MAJOR_WITH_WHEELS or _chosen_home():
        return []
    if not are_kernels_wanted(torch_cuda) or _first_suitable(torch_cuda)[0]:
        return []
    return [_pinned_wheels(torch_cuda)]


def are_kernels_wanted(torch_cuda: str = "") -> bool:
    """Whether anything here points to a GPU: an architecture list, any nvcc, or a driver."""
    if os.environ.get("TORCH_CUDA_ARCH_LIST") or any(map(shutil.which, _places(torch_cuda))):
        return True
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _major(version: str) -> int:
    return int(version.split(".")[0])


def _pinned_wheels(torch_cuda: str) -> str:
    torchs = (dist.requires or [] for dist in importlib.metadata.distributions(name="torch"))
    pin = re.search(r"^cuda-toolkit(?:\[.*?\])? *== *([\d.*]+)", "\n".join(next(torchs, [])), re.M)
    # A torch from conda or from source pins no wheels.
    return f"{WHEELS}=={pin[1] if pin else f'{torch_cuda}.*'}"


def _chosen_home() -> str | None:
    return os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")


def _places(torch_cuda: str) -> list[str]:
    if home := _chosen_home():
        return [f"{home}/bin/nvcc"]
    in_wheels = [
        str(wheel.locate_file(file))
        for wheel in importlib.metadata.distributions(name="nvidia-cuda-nvcc")
        for file in wheel.files or []
        if file.match("bin/nvcc")
    ]
    usual = [f"{USUAL_ROOT}-{torch_cuda}/bin/nvcc", f"{USUAL_ROOT}/bin/nvcc"]
    return ["nvcc", *usual, *in_wheels]


def _first_suitable(torch_cuda: str) -> tuple[Toolkit | None, list[str]]:
    """With it comes what was wrong with each one before it."""
    faults: list[str] = []
    for place in _places(torch_cuda):
        try:
            return _examine(place, _major(torch_cuda)), faults
        except _UnsuitableError as fault:
            faults.append(str(fault))
    return None, faults


def _examine(place: str, major: int) -> Toolkit:
    nvcc = shutil.which(place)
    if not nvcc:
        raise _UnsuitableError(f"{place} is missing")
    release = re.search(r"release (\d+\.\d+)", _run(nvcc, "--version").stdout)
    if not release or _major(release[1]) != major:
        raise _UnsuitableError(f"{nvcc} is CUDA {release[1] if release else 'of no known version'}")
    _try_compiling(nvcc)
    # nvcc may be a wrapper script far from its toolkit; the real one prints its root as TOP.
    steps = _run(nvcc, "--dryrun", "-x", "cu", "-E", os.devnull).stdout
    top = re.search(r"^#\$ TOP=(.+)$", steps, re.M)
    root = Path(top[1]).resolve() if top else None
    if root is None or not (root / "bin" / "nvcc").exists():
        root = Path(nvcc).parent.parent
    codes = re.findall(r"sm_(\d+)", _run(nvcc, "--list-gpu-code").stdout)
    return Toolkit(root, release[1], set(map(int, codes)))


def _try_compiling(nvcc: str) -> None:
    """A toolkit may lack headers, have parts of several versions, or refuse this g++."""
    host = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []  # as torch passes it
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.cu")
        source.write_text(_TRIAL_SOURCE)
        done = _run(nvcc, *host, "-cubin", "-o", f"{source}.cubin", str(source))
    if done.returncode:
        complaint = re.search(r".*(error|fatal).*", done.stdout)
        raise _UnsuitableError(
            f"{nvcc} cannot compile ({complaint[0] if complaint else done.stdout.strip()})"
        )


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
