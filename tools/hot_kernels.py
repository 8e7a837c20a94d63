"""Compiles Hopper's hot kernels with optimisation, and fails on new spills or serialised wgmma.

Both cost much speed and change no result, so no test would notice. The limits hold for one version
of nvcc, which this installs under build/.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NVCC = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.2"
FOLDER = Path("build/hot_kernels")
# Bytes of spill stores, in all the source's kernels. Attention's are in its float64 fallbacks,
# and most of the A-stationary variant's in its code for unusual values.
MOST_SPILLED = {
    "csrc/gemm/tf32x3/tf32x3.cu": 0,
    "csrc/gemm/fp16x3/multiply.cu": 344,
    "csrc/gemm/fp16x3/multiply_direct.cu": 0,
    "csrc/gemm/fp16x3/multiply_short.cu": 64,
    "csrc/gemm/fp16x3/multiply_stationary.cu": 252,
    "csrc/conv/multiply.cu": 0,
    "csrc/attention/tiled/forward.cu": 1900,
    "csrc/attention/tiled/query_gradients.cu": 1550,
    "csrc/attention/tiled/key_gradients.cu": 3000,
}


def faults_in(log: str, most_spilled: int) -> list[str]:
    """`log` is what `ptxas -v` printed."""
    spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", log)]
    faults = re.findall(r"wgmma\S* instructions are serialized.*", log)
    if not spills:
        faults.append(f"ptxas reported no kernel:\n{log}")
    elif sum(spills) > most_spilled:
        faults.append(f"it spills {sum(spills)} bytes, and {most_spilled} are allowed")
    return faults


def check(source: str) -> list[str]:
    nvcc = FOLDER / "nvidia/cu13/bin/nvcc"
    flags = ["-std=c++17", "-O3", "--expt-relaxed-constexpr", "-arch=sm_90a", "-Xptxas=-v"]
    cubin = FOLDER / f"{source.replace('/', '_')}.cubin"
    command = [str(nvcc), *flags, "-Icsrc", "-cubin", source, "-o", str(cubin)]
    log = subprocess.run(command, capture_output=True, text=True).stderr
    return [f"{source}: {fault}" for fault in faults_in(log, MOST_SPILLED[source])]


def main() -> str | None:
    os.chdir(Path(__file__).parents[1])
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", str(FOLDER)]
    subprocess.run([*install, NVCC], check=True)
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        faults = [fault for found in pool.map(check, MOST_SPILLED) for fault in found]
    if not faults:
        print("The hot kernels have no new spills, and no serialised wgmma.")
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main())
