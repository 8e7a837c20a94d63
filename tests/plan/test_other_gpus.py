"""What each GPU of the manual's table gets, by its facts alone."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import torch_sgemm
from benchmarks.costs import sweeps
from benchmarks.costs.__main__ import SUBJECTS
from benchmarks.costs.products import problem_of
from benchmarks.harness import LEAST_SPEEDUP
from tests.kernels.machines import with_fewer_sms
from tests.support.backend import StandIn, invented_hopper, skip
from tests.support.routes import needs_kernels
from torch_sgemm._extension import _C
from torch_sgemm._tools import plans
from torch_sgemm._tools.convolution.settings import float32_cudnn
from torch_sgemm._tools.products.shapes import Shape

from .gpus import AMPERE, BLACKWELL, EVERY_CARD, GEFORCE, GEFORCES, HOPPER_FROM_PTX
from .test_planner import plan, shapes

HUGE = Shape(16384, 16384, 16384)
TAKEN, UNCLEAR, SLOW = "1 taken", "only clear wins are taken", "no tensor cores that beat"


def each_of(*devices):
    return pytest.mark.parametrize("device", devices, ids=lambda device: device.name)


@each_of(*EVERY_CARD)
def test_every_plan_fits(device):
    for shape in shapes(30):
        problem = problem_of(shape)
        for policy in ("auto", "invariant"):
            found = plans.candidates(problem, policy, device)
            assert found and all(x.variant.shared_bytes <= device.shared_per_block for x in found)
        if not plans.obstacles(device)["grouped"]:
            assert _C.group_candidates(problem, True, device, 0), shape


@each_of(*(x for x in EVERY_CARD if not x.has_wgmma))
def test_no_gpu_is_credited_with_more_than_its_peak(device):
    peaks = {"fp16x3": 2 * device.tensor_ratio / 3, "large": 1}  # over FMA's
    for kernel, peak in peaks.items():
        assert HUGE.flops / plan(HUGE, device, kernel).seconds < peak * device.fma_flops


@each_of(*GEFORCES)
def test_a_geforce_card_is_not_sent_onto_its_tensor_cores(device):
    for shape in [HUGE, *shapes()]:
        for policy in ("auto", "invariant"):
            assert not plan(shape, device, policy).kernel.uses_tensor_cores, shape
    left = plans.obstacles(device, under_enable=True)
    assert all(SLOW in left[op] for op in ("products", "grouped", "convolutions", "solvers"))


def report_of(device, call):
    kernels = dict.fromkeys(StandIn().kernels, skip)
    with (
        StandIn(device, kernels, take=None, take_product=None),
        float32_cudnn(benchmark=False),
        torch_sgemm.enable() as counts,
        contextlib.suppress(NotImplementedError),  # torch has no fused attention on the CPU
    ):
        call()
    return counts.report()


def zeros(*shapes, **options):
    return [torch.zeros(shape, **options) for shape in shapes]


def product(n, **options):
    torch.mm(*zeros((n, n), (n, n), **options))


def groups(n):
    F.grouped_mm(*zeros((n, n), (1, n, n)), offs=torch.tensor([n], dtype=torch.int32))


def attention(n):
    heads = zeros(*[(1, n, 4, 64)] * 3)
    torch.ops.aten._efficient_attention_forward(*heads, *[None] * 5, 0, 0)


def convolution(n, taps=3):
    F.conv1d(*zeros((1, n, 1024), (n, n, taps)))


def solve(n):
    torch.linalg.solve_triangular(*zeros((n, n), (n, 256)), upper=True, unitriangular=True)


# With a size at which it clearly wins on two SMs of an A100, and one at which it does not.
CALLS = {
    "mm": (product, 1024, 32),
    "complex": (lambda n: product(n, dtype=torch.complex64), 512, 32),
    "grouped_mm": (groups, 1024, 32),
    "attention": (attention, 1024, 65),
    "convolution": (convolution, 512, 2),
    "pointwise": (lambda n: convolution(n, taps=1), 1024, 2),
    "solve_triangular": (solve, 4096, 256),
}


@needs_kernels
@pytest.mark.parametrize("op", CALLS)
def test_without_fitted_weights_only_clear_wins_are_taken(op):
    (call, large, small), device = CALLS[op], with_fewer_sms(AMPERE, 2)
    assert TAKEN in report_of(device, lambda: call(large))
    report = report_of(device, lambda: call(small))
    assert UNCLEAR in report and TAKEN not in report


@needs_kernels
@pytest.mark.parametrize("op", [op for op in CALLS if op != "attention"])
def test_a_geforce_card_leaves_even_large_calls_to_torch(op):
    call, large, _ = CALLS[op]
    report = report_of(with_fewer_sms(GEFORCE, 2), lambda: call(large))
    assert "1 left to torch" in report and TAKEN not in report


def test_tensor_cores_stay_off_if_their_sums_are_unknown():
    device = invented_hopper(tensor_sums="unknown")
    assert plan(HUGE, device).kernel.name == "large"
    for kernel in ["fp16x3", "tf32x3"]:
        with pytest.raises(RuntimeError, match="add in a way"):
            plan(HUGE, device, kernel)
    assert all(plans.obstacles(device, under_enable=True).values())


@needs_kernels
@each_of(HOPPER_FROM_PTX, AMPERE, BLACKWELL)
def test_the_mma_sync_code_takes_long_attention_and_wide_convolutions(device):
    for name, text in [("attention", "long"), ("convolutions", "8x512x512:4096:7")]:
        subject = SUBJECTS[name]
        for shape in (x for named in subject.op.choose(text) for x in subject.op.modes(named)):
            for part in subject.part_names:
                assert subject.contest(shape, part, device).is_won(device), (shape, part)


@pytest.mark.parametrize("file", ["h100", "h200-from-ptx-seed-0"])
def test_no_product_that_is_a_clear_win_lost_in_a_stored_sweep(file):
    """The rule takes our best FMA plan for torch's, which only a measurement can justify."""
    (sweep,) = sweeps.load([sweeps.FOLDER / f"{file}.json.xz"], [SUBJECTS["products"]])
    speedups = []
    for row, device in sweep.rows:
        best, in_fma = (plan(Shape(**row["shape"]), device, x) for x in ("auto", "ieee"))
        seconds = (row["rough"] | row["careful"]).get(plans.describe(best))
        if seconds and in_fma.seconds > _C.CLEAR_MARGIN * best.seconds:
            speedups.append(row["careful"]["torch"] / seconds)
    assert len(speedups) > 100 and min(speedups) >= LEAST_SPEEDUP
