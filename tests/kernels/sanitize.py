"""Runs every variant of every kernel under compute-sanitizer's four tools, side by side.

python -m tests.kernels.sanitize [--tools racecheck ...] [--kernels fp16x3 ...] [--shared-kib 99]
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import torch_sgemm
from tests.kernels.cases import Case, Product
from tests.kernels.layouts import GUARD, memory_of
from tests.kernels.machines import KERNELS, Gpu, tile_of, with_fewer_sms
from tests.kernels.sanitized_ops import other_ops
from tests.kernels.variants import MAJORS, TRANSPOSE_SHAPES, fitted, typical_case
from tests.support.backend import gpu_under_test
from torch_sgemm._tools import plans as planner
from torch_sgemm._tools.products.accuracy import Reference

PROCESSES = {"memcheck": 2, "initcheck": 3, "synccheck": 2, "racecheck": 7}  # that share the work


def to_gpu(view):
    """Without its guard bands, so that the tools see where it ends."""
    memory = memory_of(view)[GUARD:-GUARD].cuda()
    return memory.as_strided(view.shape, view.stride(), view.storage_offset() - GUARD)


def run_product(gpu, kernel, case, tile=None, sliced=False, facts=None):
    """Returns how many products ran: none if the variant does not take the case."""
    product = Product(gpu, case)
    a, b = to_gpu(product.a), to_gpu(product.b)
    c = to_gpu(product.addend) if case.c else None
    d = torch.full(product.d.shape, torch.nan).cuda()
    problem = planner.problem(a, b, d, c, case.alpha, case.beta, case.activation)
    plans = [
        plan
        for plan in planner.candidates(problem, kernel)
        if tile in (None, tile_of(plan.variant)) and (plan.k_slices > 1) == sliced
    ]
    if not plans:
        return 0
    plan = min(plans, key=lambda plan: plan.transposed)
    planner.run(problem, plan, device=facts or gpu.facts)
    reference = Reference(product.a, product.b, product.addend, case.alpha, case.beta)
    if case.activation == "relu":  # which moves no two numbers further apart
        reference.exact.relu_()
    assert reference.worst(d.cpu()) <= 1, f"{kernel} {tile} is wrong on {case}"
    return 1


def run_variant(gpu, kernel, tile):
    typical = typical_case(gpu, kernel, tile)
    if tile[3] == 1:
        typical = typical.but(batch=1)
    short = typical.but(k=min(typical.k, 4 * tile[2] + 5))
    biased = short.but(a="odd_offset", b="dense", c="same_rows", beta=1)
    cases = [short, biased, biased.but(activation="relu")]
    for (a, b), family in zip(MAJORS[1:], ("few_dwarfed", "many_dwarfed", "nans"), strict=True):
        cases.append(short.but(a="aligned" + a, b="aligned" + b, family=family))
    count = sum(run_product(gpu, kernel, case, tile) for case in cases)
    if KERNELS[kernel].uses_tensor_cores:  # one block meets failures in tile after tile
        case = Case(11 * tile[0], 40, 20, c="dense", beta=1, family="infinities")
        # The second has unaligned results, operands fit for boxes, and enough K for epilogue warps.
        ragged = case.but(m=3 * tile[0], n=41, k=196, b="aligned")
        # In the third, fp16x3's consumers finish most strips, and bulk copies store them.
        biased = ragged.but(n=40, c="same_rows", family="few_dwarfed")
        selecting = biased.but(m=tile[0] + 1, family="one_hot")
        for each in (case, ragged, biased, biased.but(n=200, family="normal"), selecting):
            each = fitted(each, kernel, tile)
            count += run_product(gpu, kernel, each, tile, facts=with_fewer_sms(gpu.facts, 1))
    return count + run_product(gpu, kernel, typical, tile, sliced=True)


def exercise(kernels, share, shares):
    """Operands are made and results checked on the CPU, so only our kernels are launched."""
    torch.set_num_threads(1)
    # A thread of autograd's that is still freeing tensors as Python exits aborts the process.
    torch.autograd.set_multithreading_enabled(False)
    gpu = Gpu()
    gpu.device = "cpu"
    count = run_product(gpu, "smem", Case(5, 7, 0, c="dense", beta=2))
    usable = gpu.kernels()
    variants = [(kernel, tile) for kernel in kernels or usable for tile in usable.get(kernel, [])]
    count += sum(run_variant(gpu, *variant) for variant in variants[share::shares])
    for shape in TRANSPOSE_SHAPES[share::shares]:
        x = torch.randn(shape)
        assert torch.equal(torch_sgemm.transpose(x.cuda()).cpu(), x.mT)
        assert torch.equal(torch_sgemm.transpose(x.cuda().mT).cpu(), x)
        assert torch.equal(torch.ops.sgemm.add(x.cuda(), x.cuda()).cpu(), x + x)
    others = [(name, run) for name, run in other_ops(gpu) if name in kernels or not kernels][
        share::shares
    ]
    for _, run in others:
        run()
    print(count, "products ran", *(f"and {name}" for name, _ in others))


def run_tool(tool, share, options):
    start = time.monotonic()
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode=1", "--print-limit=4"]
    if tool == "synccheck":  # by itself, it makes room for too few of the panels' barriers
        command += ["--num-cuda-barriers=64"]
    command += ["--show-backtrace=device", sys.executable, "-m", __spec__.name]
    command += ["--share", str(share), str(PROCESSES[tool]), "--kernels", *options.kernels]
    command += ["--shared-kib", str(options.shared_kib)]
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    verdict = "FAILED" if result.returncode else "clean"
    title = f"{tool}, part {share + 1} of {PROCESSES[tool]}"
    print(
        f"{title}: {verdict} in {time.monotonic() - start:.0f} s\n{result.stdout}{result.stderr}",
        flush=True,
    )
    return result.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tools", nargs="+", choices=PROCESSES, default=list(PROCESSES))
    parser.add_argument(
        "--kernels",
        nargs="*",
        default=[],
        help="or other ops; by default all",
    )
    parser.add_argument("--shared-kib", type=int, default=0, help="as for pytest")
    parser.add_argument("--share", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.share:
        with gpu_under_test(options.shared_kib):
            return exercise(options.kernels, *options.share)
    if not shutil.which("compute-sanitizer"):
        return "compute-sanitizer is not on the PATH; it comes with the CUDA toolkit"
    parts = [(tool, share) for tool in options.tools for share in range(PROCESSES[tool])]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return int(any(list(pool.map(lambda part: run_tool(*part, options), parts))))


if __name__ == "__main__":
    sys.exit(main())
