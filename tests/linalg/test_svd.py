"""The SVD under enable(): its accuracy, what a program sees of it, and what is left to torch."""

import contextlib
import math

import pytest
import torch
from torch import linalg
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.backend import BEFORE_HOPPER, StandIn, adjusted, invented_hopper
from tests.support.gpu_room import only_free
from tests.support.routes import CUDA, assert_torchs_own_errors, reasons_for
from tests.support.tensors import DTYPES, derivatives, precise, randn
from torch_sgemm import enable
from torch_sgemm._tools.linalg import residuals
from torch_sgemm._tools.linalg.decompositions import Case
from torch_sgemm._tools.linalg.matrices import FAMILIES
from torch_sgemm._tools.products.accuracy import UNIT_ROUNDOFF, torch_precision

MAY_BE_LEFT = {"zero", "identity", "mixed_units", "rank_1", "one_nan", "one_inf", "one_zero_matrix"}

on_each_device = pytest.mark.parametrize("device", ["cpu", CUDA])
of_each_dtype = pytest.mark.parametrize("dtype", DTYPES)


@contextlib.contextmanager
def at_any_size(device, reason=""):
    """Fails unless each SVD in it is taken, or else left for this reason."""
    with StandIn() if device == "cpu" else adjusted(take=True), enable() as counts:
        yield counts
    (why,) = reasons_for("svd", counts)
    assert reason in why if reason else not why


def assert_accurate(a, u, s, vh):
    """Against LAPACK's float64 SVD, which squares nothing. torch's errors allow us no more."""
    a, u, vh = (x.reshape(-1, *x.shape[-2:]) for x in (a, u, vh))
    s, exact = s.reshape(len(a), -1), linalg.svdvals(precise(a))
    assert ((s.cpu() - exact).abs() <= 2 * UNIT_ROUNDOFF * exact[:, :1]).all()
    assert (s.diff() <= 0).all() and (s >= 0).all()
    for name, errors in residuals.of_singular_vectors(a, u, s, vh).items():
        assert errors.max() <= 24 * UNIT_ROUNDOFF, (name, a.shape)


def looks_of(results):
    return [(x.shape, x.stride(), x.dtype, x.is_conj(), x._is_view()) for x in results]


@on_each_device
@pytest.mark.parametrize("solver", ["svd", "complex_svd"])
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - MAY_BE_LEFT))
def test_hard_inputs_are_taken_and_accurate(device, solver, family):
    order = 40 if device == "cpu" else 300
    for rows, columns, is_full in [(1, 1, False), (3, 1, False), (1, 2, True)]:
        a = Case(solver, rows * order, columns * order, 2, family).inputs(device).matrix
        with at_any_size(device):
            (u, s, vh), values = linalg.svd(a, is_full), linalg.svdvals(a)
        assert_accurate(a, u, s, vh)
        assert_accurate(a, u, values, vh)


@on_each_device
@of_each_dtype
def test_ranks_and_zeros(device, dtype):
    left, right, a = randn(device, (90, 7), (7, 60), (60, 60), dtype=dtype)
    low_rank, ones = left @ right, torch.ones_like(a)
    with at_any_size(device):
        assert linalg.matrix_rank(low_rank, rtol=8 * UNIT_ROUNDOFF) == 7
        assert linalg.matrix_rank(ones, rtol=4 * UNIT_ROUNDOFF) == 1
        assert 1e6 < linalg.cond(low_rank) < math.inf
        a[:, ::3] = 0
        assert linalg.svdvals(a).count_nonzero() == linalg.svd(a.mT).S.count_nonzero() == 40
        factors = linalg.svd(ones)
    assert_accurate(ones, *factors)


@on_each_device
@of_each_dtype
@pytest.mark.parametrize("shape", [(40, 40), (2, 50, 36), (2, 3, 36, 50), (1, 40, 36)])
def test_results_look_like_torchs(device, dtype, shape):
    (a,) = randn(device, shape, dtype=dtype)
    strided = a.mT.repeat_interleave(2, -1)[..., ::2].mH

    def work(x):
        values = torch.ops.aten._linalg_svd(x, False, False)
        return [*linalg.svd(x, False), *linalg.svd(x, True), *values]

    for x in (a, strided):
        torchs, before = work(x), x.clone()
        with at_any_size(device):
            ours = work(x)
        assert looks_of(ours) == looks_of(torchs) and torch.equal(x, before)
        assert_accurate(x, *ours[:3])
        assert_accurate(x, *ours[3:6])


@on_each_device
@of_each_dtype
def test_out(device, dtype):
    (a,) = randn(device, (2, 40, 36), dtype=dtype)
    empty = lambda: (a.new_empty(0), a.real.new_empty(0), a.new_empty(0))  # noqa: E731
    torchs, in_place = linalg.svd(a, False, out=empty()), a.clone()
    given = in_place, a.real.new_empty(2, 72)[:, ::2], a.new_empty(2, 36, 36).mT
    with at_any_size(device):
        resized = linalg.svd(a, False, out=empty())
        assert linalg.svd(in_place, False, out=given).U is in_place
        values = linalg.svdvals(a, out=a.real.new_empty(0))
    assert [x.stride() for x in resized] == [x.stride() for x in torchs]
    assert_accurate(a, *given)
    assert_accurate(a, resized.U, values, resized.Vh)


def projector(a):
    u, _, vh = linalg.svd(a, False)
    return u[..., :3] @ vh[..., :3, :]


@on_each_device
@of_each_dtype
@pytest.mark.parametrize("shape", [(9, 5), (2, 4, 7)])
@pytest.mark.parametrize(
    "function",
    [projector, linalg.svdvals, linalg.pinv, linalg.cond, lambda a: linalg.matrix_norm(a, "nuc")],
)
def test_what_is_built_on_it_and_its_derivatives(device, dtype, shape, function):
    a = torch.randn(shape, dtype=dtype).to(device).requires_grad_()
    with at_any_size(device):
        ours = derivatives(function, [a], 2)
    for one, exact in zip(ours, derivatives(function, [precise(a)], 2), strict=True):
        assert (precise(one) - exact).norm() <= 1e-4 * exact.norm()


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


@on_each_device
@of_each_dtype
@pytest.mark.parametrize("rank", [7, 70])
def test_the_programs_state_and_ours_stay_apart(device, dtype, rank):
    left, right = randn(device, (70, rank), (rank, 150), dtype=dtype)
    a, mode = left @ right, PassThrough()
    mode.ops, generator = [], torch if device == "cpu" else torch.cuda
    state = generator.get_rng_state()
    with at_any_size(device) as counts:
        expected = linalg.svd(a, False)
        for context in (torch_precision("tf32"), torch.autocast(device), torch.inference_mode()):
            with context:
                assert all(map(torch.equal, linalg.svd(a, False), expected))
        with mode:
            results = linalg.svd(a, False)
    assert all(map(torch.equal, results, expected))
    assert mode.ops == [torch.ops.aten._linalg_svd.default]
    assert counts.report() == "svd: 5 taken, 0 left to torch"
    assert torch.equal(state, generator.get_rng_state())


def outcome(call):
    try:
        return [x.nan_to_num().tolist() for x in call()]
    except RuntimeError as error:
        return str(error)


@on_each_device
@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("Inf or NaN", lambda a: a[3, 4].fill_(math.nan)),
        ("Inf or NaN", lambda a: a[3, 4].fill_(-math.inf)),
        ("float32's range", lambda a: a.mul_(1e32)),
        ("float32's range", lambda a: a.mul_(1e-36)),
        ("diagonal", lambda a: a.zero_()),
        ("diagonal", lambda a: a.copy_(a[0].diag().flip(0))),
        ("in scale", lambda a: a[:, 5].mul_(1e-7)),
        ("in scale", lambda a: a[5].mul_(1e7)),
    ],
)
def test_one_matrix_can_leave_its_batch_to_torch(device, reason, change):
    (a,) = randn(device, (2, 12, 12))
    change(a[1])
    torchs = outcome(lambda: linalg.svd(a))
    with at_any_size(device, reason):
        assert outcome(lambda: linalg.svd(a)) == torchs


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@on_each_device
def test_a_failing_eigh_leaves_the_call_to_torch(device):
    (a,) = randn(device, (12, 12))
    calls = [lambda: linalg.svd(a), lambda: [linalg.svdvals(a)]]
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in ("_linalg_eigh", "_linalg_eigh.eigenvalues"):  # which leaves them no kernel
            library.impl(op, torch.library.fallthrough_kernel, device.upper())
        with at_any_size(device, "eigh failed"):
            outcomes = [outcome(call) for call in calls]
    assert outcomes == [outcome(call) for call in calls]


@on_each_device
@of_each_dtype
@pytest.mark.parametrize(("of_rows", "of_columns"), [(0, 5.5), (5.5, 0), (4, 3)])
def test_graded_matrices_keep_the_relative_accuracy_of_small_values(
    device, dtype, of_rows, of_columns
):
    """Their scales span so many decades. Of the other two matrices, one has a small column."""
    order = 60 if device == "cpu" else 300
    (a,) = randn(device, (3, order, order), dtype=dtype)
    a[1, :, 3] *= 1e-5
    rows, columns = (10 ** -(x * torch.rand(order, device=device)) for x in (of_rows, of_columns))
    a[2] *= rows[:, None] * columns
    with at_any_size(device):
        factors, values = linalg.svd(a), linalg.svdvals(a)
    assert_accurate(a, *factors)
    exact = linalg.svdvals(precise(a))
    for s in (factors.S, values):
        assert ((s.cpu() - exact).abs() <= order * UNIT_ROUNDOFF * exact).all()


@on_each_device
def test_small_rows_beside_enough_large_ones_do_not_matter(device):
    (a,) = randn(device, (60, 12))
    a[::2] *= 1e-9
    with at_any_size(device):
        factors = linalg.svd(a, False)
    assert_accurate(a, *factors)


@pytest.mark.parametrize(
    ("reason", "shape", "dtype", "gpu"),
    [
        ("1 taken", (128, 128), torch.float32, invented_hopper()),
        ("1 taken", (64, 1000), torch.complex64, invented_hopper()),
        ("1 taken", (8, 40, 8), torch.float32, invented_hopper()),
        ("torch is faster", (96, 96), torch.float32, invented_hopper()),
        ("torch is faster", (500, 8, 8), torch.float32, invented_hopper()),
        ("only clear wins", (128, 128), torch.float32, BEFORE_HOPPER),
        ("float64 is slow", (128, 128), torch.float32, invented_hopper(float64_ratio=1 / 64)),
        ("not float32 or complex64", (128, 128), torch.float64, invented_hopper()),
        ("a size is 0", (0, 128, 128), torch.float32, invented_hopper()),
    ],
)
def test_sizes_and_gpus_decide(reason, shape, dtype, gpu):
    with StandIn(gpu, take=None), enable() as counts:
        linalg.svdvals(torch.randn(shape, dtype=dtype))
    assert reason in counts.report()


@pytest.mark.parametrize(("order", "reason"), [(128, "in scale"), (512, "1 taken")])
def test_only_large_graded_matrices_are_worth_a_second_pass(order, reason):
    with StandIn(take=None), enable() as counts:
        linalg.svdvals(torch.randn(order, order) * torch.logspace(0, -5, order))
    assert reason in counts.report()


@pytest.mark.gpu
def test_torch_takes_over_on_a_full_gpu(gpu_memory):
    a = torch.randn(2048, 2048, device="cuda")
    with only_free(8 * a.nbytes), at_any_size("cuda", "no memory"):
        values = linalg.svd(a).S
    assert torch.equal(values, linalg.svd(a).S)


@on_each_device
def test_torch_refuses_bad_calls_in_its_own_words(device):
    (a,) = randn(device, (5, 5))
    with at_any_size(device, "invalid"):
        assert_torchs_own_errors(
            lambda: linalg.svd(a[0]),
            lambda: linalg.svdvals(a, out=a[0].double()),
            lambda: linalg.svd(a, out=(a.double(), a[0].clone(), a.clone())),
        )
    with at_any_size(device, "a driver is named"):
        assert_torchs_own_errors(lambda: linalg.svd(a, driver="unknown"))
