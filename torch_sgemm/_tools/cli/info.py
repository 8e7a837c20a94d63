"""The `info` command: what each GPU will get, and what a bug report needs."""

import argparse
import platform

import torch

from torch_sgemm._extension import _C, BUILD

from .. import plans
from ..bench import gpu
from ..bench.display import Table
from ..ops import OPS

_LARGE = 8192  # each size of the product whose gain is predicted
_REFIT = "python -m benchmarks.costs refit"


def run(options: argparse.Namespace) -> int:
    software = gpu.software()
    if BUILD["nvcc"]:
        build = f"nvcc {BUILD['nvcc']}, for {', '.join(BUILD['architectures'])}"
    else:
        cause = "there was no GPU and no nvcc" if torch.version.cuda else "torch has no CUDA"
        build = f"without kernels, as {cause}"
    lines = [
        ("torch_sgemm", software["torch_sgemm"]),
        ("extension", _C.__file__),
        ("built", build),
        ("torch", software["torch"]),
        ("python", f"{software['python']} on {platform.platform()}"),
        ("driver", software["driver"] or "none"),
    ]
    reason = gpu.why_none()
    cards = [] if reason else gpu.all_visible()
    lines += [(f"GPU {card.facts.index}", _describe(card)) for card in cards]
    for name, value in lines if cards else [*lines, ("GPU", f"none: {reason}")]:
        print(f"{name:12} {value}")
    for card in cards:
        _print_prospects(card.facts)

    print()
    table = Table(["kernel", "arithmetic", "usable", "idea"], left=range(4))
    obstacles = []
    for kernel in _C.kernel_table():
        why = {card.facts.index: kernel.why_unusable(card.facts) for card in cards}
        able = [f"GPU {index}" for index, reason in why.items() if not reason]
        usable = "no" if not able else "yes" if len(able) == len(cards) else ", ".join(able)
        table.add(kernel.name, kernel.arithmetic, usable, kernel.idea)
        obstacles += [f"{kernel.name}: {reason}" for reason in why.values() if reason]
    table.print()
    for obstacle in dict.fromkeys(obstacles):
        print(obstacle)
    return 0


def _describe(card: gpu.Gpu) -> str:
    facts = card.facts
    code = f"code for sm_{facts.code_capability}{'a' * facts.has_wgmma}"
    return (
        f"{facts.name}, sm_{facts.capability}, {facts.sm_count} SMs, "
        f"{card.properties.total_memory / 2**30:.0f} GiB, {facts.l2_bytes / 2**20:.0f} MiB of L2; "
        f"this build has {code if facts.code_capability else 'no code for it'}"
    )


def _print_prospects(facts: plans.Device) -> None:
    print(
        f"\nGPU {facts.index} has {facts.shared_per_block >> 10} KiB of shared memory for a block."
    )
    if facts.tensor_sums in ("Ampere", "Hopper"):
        print(
            f"Its tensor cores have {2 * facts.tensor_ratio:.3g} times FMA's peak in float16, "
            f"and add as {facts.tensor_sums}'s do."
        )
    obstacles = plans.obstacles(facts, under_enable=True)
    table, has_unfitted = Table(["op", "under enable()"], left=(0, 1)), False
    for op in OPS:
        is_product = op in ("products", "grouped")
        is_fitted = _C.thresholds_of(getattr(_C.Op, "products" if is_product else op)).is_fitted(
            facts
        )
        has_unfitted |= not is_fitted
        if why := obstacles[op]:
            takes_depthwise = op == "convolutions" and not plans.obstacles(facts)[op]
            exception = " but for depthwise filters' gradients" * takes_depthwise
            table.add(op, f"left to torch{exception}, because {why}")
        elif is_product and _C.takes_every_product(facts):
            table.add(op, "taken")
        else:
            margin = "" if is_fitted and not is_product else f" by {_C.CLEAR_MARGIN}x"
            table.add(op, f"taken where it is predicted to win{margin}")
    table.print()
    if not obstacles["products"]:
        x, y = torch.empty(2, _LARGE, _LARGE, device="meta")
        best, in_fma = (_C.plan(plans.problem(x, y, y), facts, name) for name in ("auto", "ieee"))
        print(
            f"A product of {_LARGE}^3 would run {plans.describe(best)}, at a predicted "
            f"{in_fma.seconds / best.seconds:.1f}x the speed of float32 FMA."
        )
    if has_unfitted and facts.code_capability:
        print(f"To measure this GPU and fit the planner to it, in the source folder: {_REFIT}")
