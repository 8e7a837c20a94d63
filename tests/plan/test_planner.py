"""Which plan a product gets."""

import itertools
import random
from types import SimpleNamespace

import pytest

from benchmarks.costs.products import problem_of
from tests.kernels.cases import Product
from tests.kernels.machines import with_fewer_sms
from tests.kernels.test_cuts import SHARING_B
from tests.support.backend import VOLTA
from torch_sgemm._extension import _C
from torch_sgemm._tools import plans as _plans
from torch_sgemm._tools.products.shapes import LAYOUTS, Shape
from torch_sgemm._tools.products.shapes_file import SUITE_FILE, read_shapes

from .gpus import (
    AMPERE,
    BLACKWELL,
    GEFORCE,
    GPUS,
    HOPPER,
    HOPPER_FROM_PTX,
    HOPPER_WITH_FASTER_MEMORY,
    TURING,
    WITHOUT_CODE,
    gpu,
)

LARGE = Shape(4096, 4096, 4096)


def plan(shape, device=HOPPER, kernel="auto", **options):
    return _C.plan(problem_of(shape), device, kernel, **options)


def shapes(count=60):
    rng = random.Random(0)
    yield from read_shapes(SUITE_FILE)
    for _ in range(count):
        m, n, k = (int(2 ** rng.uniform(0, 16)) for _ in range(3))
        yield Shape(m, n, k, rng.choice([1, 1, 3, 500]), rng.choice(LAYOUTS))


@pytest.mark.parametrize(
    ("device", "kernel"),
    [
        (HOPPER, "fp16x3"),
        (HOPPER_FROM_PTX, "fp16x3"),
        (AMPERE, "fp16x3"),
        (BLACKWELL, "fp16x3"),
        (TURING, "fp16x3"),
        (GEFORCE, "large"),
    ],
)
def test_a_large_product_gets_the_gpus_fastest_arithmetic(device, kernel):
    assert plan(LARGE, device).kernel.name == kernel


def test_a_b200_is_costed_at_what_mma_sync_reaches_there():
    flash_attention_2 = 381e12  # float16 FLOP/s, as reported on a B200
    shape = Shape(16384, 16384, 16384)
    estimate = plan(shape, BLACKWELL, "tf32x3").estimate
    names = [term.name for term in estimate.model.terms]
    seconds = estimate.amounts[names.index("steps")]  # the busiest SM's, at the assumed peak
    float16_rate = 2 * 3 * shape.flops / seconds  # three products, each at half float16's rate
    assert flash_attention_2 < float16_rate < 1.5 * flash_attention_2


@pytest.mark.parametrize("policy", ["auto", "invariant"])
@pytest.mark.parametrize("device", [GEFORCE, gpu("cut Hopper", 90, 78, 227, 44, 1.7, 4)])
def test_slow_tensor_cores_are_left_idle(device, policy):
    assert not any(plan(shape, device, policy).kernel.uses_tensor_cores for shape in shapes())


def test_tensor_cores_must_win_by_a_margin():
    narrow_wins = 0
    for shape in shapes(300):
        fma = plan(shape, kernel="ieee").seconds
        margins = {"fp16x3": 1 if shape.k < 96 else 0.2, "tf32x3": 0.5 if shape.k < 64 else 0.2}
        tensor = {name: plan(shape, kernel=name).seconds for name in margins}
        handicapped = min(t + margins[name] * max(t - 20e-6, 0) for name, t in tensor.items())
        assert plan(shape).kernel.uses_tensor_cores == (handicapped < fma), shape
        narrow_wins += min(tensor.values()) < fma < handicapped
    assert narrow_wins > 0


def test_a_short_k_avoids_the_variants_whose_failures_cost_most_there():
    """Those of fp16x3 in which a block has an SM to itself."""
    faster_in_fp16x3 = [Shape(15905, 4737, 68, layout="NT"), Shape(11351, 8249, 69)]
    for shape in [*faster_in_fp16x3, Shape(15904, 4736, 68), Shape(3351, 24888, 56)]:
        chosen = plan(shape)
        assert chosen.kernel.name != "fp16x3" or chosen.variant.holds_a, shape
    for shape in faster_in_fp16x3:
        assert plan(shape, kernel="fp16x3").seconds < plan(shape).seconds, shape


def test_ieee_uses_only_fma():
    assert not any(plan(shape, kernel="ieee").kernel.uses_tensor_cores for shape in shapes())


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("cap", [0, 1 << 22, _C.WORKSPACE_CAP])
def test_every_product_has_a_plan_that_fits(device, cap):
    for shape in shapes():
        chosen = plan(shape, device, workspace_cap=cap)
        assert chosen.workspace_bytes <= cap
        assert chosen.variant.shared_bytes <= device.shared_per_block
        assert not chosen.kernel.why_unusable(device)


@pytest.mark.parametrize("device", GPUS)
def test_a_named_kernel_is_run_or_refused_but_never_swapped(device):
    for kernel in _C.kernel_table():
        for shape in shapes(5):
            if kernel.why_unusable(device):
                with pytest.raises(RuntimeError, match=f"kernel '{kernel.name}' cannot run"):
                    plan(shape, device, kernel.name)
            else:
                assert plan(shape, device, kernel.name).kernel.name == kernel.name


@pytest.mark.parametrize(
    ("device", "kernel", "reason"),
    [
        (VOLTA, "fp16x3", "needs compute capability 7.5"),
        (gpu("cut A100", 80, 108, 48, 19.5, 8, 2), "fp16x3", "needs more shared memory"),
        (TURING, "tf32x3", "needs compute capability 8.0"),
        (
            gpu("H100", 90, 132, 227, 67, 7.4, 3.35, code_capability=75, has_wgmma=False),
            "tf32x3",
            "TORCH_CUDA_ARCH_LIST=9.0a pip install",
        ),
        (WITHOUT_CODE, "auto", "TORCH_CUDA_ARCH_LIST=7.5 pip install"),
    ],
)
def test_a_refusal_gives_its_reason(device, kernel, reason):
    with pytest.raises(RuntimeError, match=reason):
        plan(LARGE, device, kernel)


def test_workspace_is_about_the_operands_size_until_the_cap():
    operands = 2 * 4096 * 4096 * 4
    assert operands <= plan(LARGE).workspace_bytes < 1.05 * operands
    huge = plan(Shape(40960, 40960, 40960))
    assert huge.kernel.name == "fp16x3"
    assert _C.WORKSPACE_CAP / 4 < huge.workspace_bytes <= _C.WORKSPACE_CAP


def test_long_k_is_sliced_until_it_fills_the_gpu():
    chosen = plan(Shape(64, 64, 1 << 20, layout="TN"))
    tile_m, tile_n, _ = chosen.variant.tile
    assert chosen.k_slices * -(-64 // tile_m) * -(-64 // tile_n) >= HOPPER.sm_count - 4


@pytest.mark.parametrize(("m", "n", "is_of_rows"), [(3072, 768, True), (768, 3072, False)])
def test_a_last_wave_that_is_nearly_empty_is_cut_off(m, n, is_of_rows):
    shape = Shape(m, n, 8192, layout="TN")
    chosen = plan(shape)
    assert chosen.cut == (is_of_rows, HOPPER.sm_count // 6 * 128)
    assert chosen.k_slices == 1 < chosen.rest.k_slices
    assert chosen.workspace_bytes >= chosen.rest.workspace_bytes
    assert plan(shape, kernel="fp16x3").rest.kernel.name == "fp16x3"
    assert not plan(shape, kernel="invariant").rest


@pytest.mark.parametrize("case", SHARING_B, ids=lambda case: f"{case.a}-{case.m}x{case.n}")
@pytest.mark.parametrize("device", [HOPPER, HOPPER_WITH_FASTER_MEMORY, HOPPER_FROM_PTX, AMPERE])
def test_the_last_wave_uses_the_b_that_the_first_has_split(case, device):
    """The kernels' test of that relies on this."""
    product = Product(SimpleNamespace(device="cpu"), case)
    problem = _plans.problem(product.a, product.b, product.d)
    plans = _plans.candidates(problem, "fp16x3", with_fewer_sms(device, 4))
    (chosen,) = (plan for plan in plans if plan.rest)
    assert chosen.rest.uses_prepared_b and chosen.rest.k_slices > 1
    assert chosen.rest.transposed == chosen.transposed == (case.m < case.n)
    assert chosen.workspace_bytes >= chosen.rest.workspace_bytes + 4 * case.k * min(case.m, case.n)


@pytest.mark.parametrize("kernel", ["auto", "fp16x3"])
@pytest.mark.parametrize("device", [HOPPER, HOPPER_WITH_FASTER_MEMORY])
def test_one_row_of_tiles_too_many_is_cut_off_with_any_memory(device, kernel):
    """The GPU's test of cuts relies on this."""
    assert plan(Shape(2944, 768, 8192, layout="TN"), device, kernel).cut == (True, 2816)
    assert plan(Shape(768, 2944, 8192, layout="TN"), device, kernel).cut == (False, 2816)


def test_nothing_is_cut_that_is_square_or_would_have_a_square_part():
    """The one may have to be symmetric, and the other could be a Gram matrix by chance."""
    sizes, cuts = range(1280, 1792, 64), 0
    for m, n in itertools.product(sizes, sizes):
        if (chosen := plan(Shape(m, n, 8192))).rest:
            is_of_rows, at = chosen.cut
            long, short = (m, n) if is_of_rows else (n, m)
            assert short not in (long, at, long - at), (m, n)
            cuts += 1
    assert cuts > 0


@pytest.mark.parametrize("device", GPUS)
def test_invariant_keeps_one_arithmetic_and_order_whatever_m_is(device):
    orders = set()
    for m in (1, 2, 7, 64, 129, 8192, 1 << 20):
        for n, k in [(1, 100000), (3, 3), (14336, 4096)]:
            chosen = plan(Shape(m, n, k, layout="NT"), device, "invariant")
            orders.add((chosen.kernel.name, chosen.k_slices, chosen.panel[3] == k))
    assert len(orders) == 1


def test_no_launch_passes_the_grid_limit():
    for shape in [Shape(1, 1, 1, batch=1 << 33), Shape(1 << 33, 2, 2), Shape(2, 1 << 33, 2)]:
        for chosen in _plans.candidates(problem_of(shape), "auto", HOPPER):
            batch, m, n, _ = chosen.panel
            tile_m, tile_n, _ = chosen.variant.tile
            assert max(m, n, batch * chosen.k_slices * -(-m // tile_m) * -(-n // tile_n)) < 2**31


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("kernel", ["auto", "ieee", "invariant", "gemv"])
def test_ruling_plans_out_early_never_changes_the_choice(device, kernel):
    for shape in shapes(100):
        first = _plans.candidates(problem_of(shape), kernel, device)[0]
        assert _plans.describe(plan(shape, device, kernel)) == _plans.describe(first), shape
