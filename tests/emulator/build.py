"""Compiles the product's kernels, planner and execute() with g++ and sanitizers."""

import fcntl
import os
import platform
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = Path("build/emulator")
UNSANITIZED = {"scheduler.cpp", "memory.cpp", "operand.cpp"}

FLAGS = "-std=c++17 -g1 -fno-pie -fno-strict-aliasing -fcf-protection=none"
FLAGS += " -Itests/emulator/include -iquote tests/emulator -Icsrc"
if platform.machine() == "x86_64":
    FLAGS += " -mfma"
SANITIZERS = "-fsanitize=address,alignment -fno-sanitize-recover=all"
# -O2 takes twice as long to compile. The second flag keeps its fusing of a * b + c, as nvcc's does.
KERNEL_FLAGS = f"-O1 -fexpensive-optimizations {SANITIZERS}"
PRELUDE = FOLDER / "prelude.h"  # what nvcc includes by itself, precompiled

RULES = f"""\
builddir = {FOLDER}
rule compile
  command = {os.environ.get("CXX", "g++")} {FLAGS} $flags -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
rule link
  command = g++ {SANITIZERS} -no-pie -Wl,--wrap=__asan_register_globals $in -o $out
rule prelude
  command = echo '#include <cuda_runtime.h>' >$out
build {PRELUDE}: prelude
build {PRELUDE}.gch: compile {PRELUDE}
  flags = {KERNEL_FLAGS} -x c++-header
"""


def _sources():
    folders = "attention", "conv", "gemm", "ladder", "linalg"
    kernels = (f"csrc/{folder}/**/*.cu" for folder in folders)
    for pattern in ("tests/emulator/*.cpp", "csrc/core/*.cpp", "csrc/plan/**/*.cpp", *kernels):
        yield from (path.relative_to(ROOT) for path in sorted(ROOT.glob(pattern)))


def _flags(source):
    kernel_flags = f"{KERNEL_FLAGS} -include {PRELUDE} -x c++"
    if source.stem.endswith("_ampere"):
        return f"{kernel_flags} -fno-expensive-optimizations"
    # These run their code for Hopper, and tf32x3 runs that for sm_80.
    if {"attention", "conv"} & {*source.parts} or source.name.startswith("multiply"):
        return f"{kernel_flags} -fno-expensive-optimizations -D__CUDA_ARCH_FEAT_SM90_ALL"
    if source.name == "tensor_core.cpp":
        return "-O3 -march=native -fopenmp-simd -fno-trapping-math"  # to vectorise its sums
    if source.suffix == ".cu":
        return kernel_flags
    return "-O2" if source.name in UNSANITIZED else "-O1"


def build(overlay=None):
    """Returns the program's path.

    Sources in the folder `overlay` replace those of csrc/, and see its headers first.
    """
    program = (overlay or FOLDER) / "emulator"
    lines, objects = [RULES], []
    for source in _sources():
        target, flags = FOLDER / f"{source}.o", _flags(source)
        if overlay and (overlay / source).exists():
            source, target = overlay / source, overlay / f"{source}.o"
            flags += f" -iquote {overlay}/csrc"
        lines.append(f"build {target}: compile {source} | {PRELUDE}.gch\n  flags = {flags}")
        objects.append(str(target))
    lines.append(f"build {program}: link {' '.join(objects)}\n")

    (ROOT / FOLDER).mkdir(parents=True, exist_ok=True)
    with open(ROOT / FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers share the folder
        (ROOT / FOLDER / "build.ninja").write_text("\n".join(lines))
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
        command = ["ninja", "-f", FOLDER / "build.ninja", "-j", jobs]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"the emulator did not build:\n{result.stdout}{result.stderr}")
    return ROOT / program


if __name__ == "__main__":
    build()
