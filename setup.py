"""Builds torch_sgemm._C. The metadata is in pyproject.toml; docs/installation.md explains more."""

import copy
import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup

sys.path.insert(0, str(Path(__file__).resolve().parent / "tools"))
import architectures
import cuda_toolkit
import prerequisites
import units

NAME = "torch_sgemm._C"
# These follow Python's own flags, which ask for debug information. torch chooses the -std.
CXX_FLAGS = ["-O2", "-g0", "-fvisibility=hidden"]
# The kernels include nothing of torch, and C++20's library takes much longer to parse.
NVCC_FLAGS = ["-std=c++17", "-O3", "-Xcompiler=-fvisibility=hidden"]
# nvcc would read these by itself, but then ninja would not notice when they change.
NVCC_FLAGS += shlex.split(os.environ.pop("NVCC_APPEND_FLAGS", ""))


def sources(pattern: str) -> list[str]:
    """Those that are compiled singly."""
    paths = Path("csrc").rglob(pattern)
    return sorted(str(path) for path in paths if not path.is_relative_to(units.BINDING))


def cpu_extension() -> Extension:
    from torch.utils.cpp_extension import CppExtension

    files = [name for name in sources("*.cpp") if name != "csrc/plan/execute.cpp"]
    flags = {"cxx": [*CXX_FLAGS, "-DSGEMM_WITHOUT_CUDA"]}
    return CppExtension(NAME, files, extra_compile_args=flags)


def cuda_extension(toolkit: cuda_toolkit.Toolkit, targets: list[architectures.Target]) -> Extension:
    from torch.utils.cpp_extension import CUDAExtension

    flags = {"cxx": [*CXX_FLAGS], "nvcc": [*NVCC_FLAGS, *(target.flag for target in targets)]}
    extension = CUDAExtension(NAME, sources("*.cpp") + sources("*.cu"), extra_compile_args=flags)
    # NVIDIA's wheels have the runtime only under its full name.
    extension.libraries[extension.libraries.index("cudart")] = f":libcudart.so.{toolkit.major}"
    return extension


def build_arguments() -> dict[str, Any]:
    import torch

    prerequisites.check_compiler()
    if torch.__version__ < f"{prerequisites.OLDEST_TORCH}.dev0":
        sys.exit(f"torch_sgemm needs {prerequisites.TORCH}, and this is {torch.__version__}")
    record: dict[str, Any] = {"torch": str(torch.__version__), "nvcc": None, "architectures": []}
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    visible = [10 * major + minor for major, minor in map(torch.cuda.get_device_capability, gpus)]
    toolkit, targets = None, []
    if torch.version.cuda:
        toolkit = cuda_toolkit.find(torch.version.cuda, required=bool(requested or visible))
    if toolkit is None:
        cause = "there is no GPU and no nvcc" if torch.version.cuda else "this torch has no CUDA"
        print(f"torch_sgemm: building without kernels, as {cause}", file=sys.stderr)
        extension = cpu_extension()
    else:
        os.environ["CUDA_HOME"] = str(toolkit.root)  # cpp_extension reads it on import
        targets = architectures.choose_targets(requested, visible, toolkit.capabilities)
        record.update(nvcc=toolkit.version, architectures=[target.code for target in targets])
        extension = cuda_extension(toolkit, targets)
    extension.include_dirs.insert(0, os.path.abspath("csrc"))
    extension.extra_link_args.append("-s")
    # Another torch's headers may be older files; a changed command makes ninja recompile anyway.
    extension.extra_compile_args["cxx"].append(f"-DSGEMM_TORCH={torch.__version__}")

    from torch.utils.cpp_extension import BuildExtension

    class Build(BuildExtension):
        def build_extension(self, extension: Extension) -> None:
            folder = Path(self.build_temp)
            # _extension.py reads this note of the build without loading the library.
            note = json.dumps("torch_sgemm build record " + json.dumps(record))
            text = f"[[gnu::used]] static const char kBuildRecord[] = {note};\n"
            written = [units.write_if_changed(folder / "build_record.cpp", text)]
            written += units.write_units(folder)
            whole = copy.copy(extension)
            whole.sources = [*map(str, written), *extension.sources]
            super().build_extension(whole)

    return {"ext_modules": [extension], "cmdclass": {"build_ext": Build}}


# A source archive needs neither torch nor a toolkit.
setup(**({} if "sdist" in sys.argv else build_arguments()))
