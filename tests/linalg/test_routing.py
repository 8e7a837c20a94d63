"""Which calls are ours, and what report() says of the others."""

import functools

import pytest
import torch

from tests.linalg.routes import gels
from tests.plan.gpus import GEFORCE
from tests.support.backend import BEFORE_HOPPER, StandIn, invented_hopper, skip
from tests.support.routes import assert_torchs_own_errors
from tests.support.stand_in.linalg import KERNELS
from tests.support.tensors import assert_near, precise, with_gradients
from torch_sgemm import enable, linalg
from torch_sgemm._tools.products.accuracy import torch_precision


def report_of(work, kernel="auto", **options):
    with enable(kernel) as counts, StandIn(**options) as gpu:
        work()
    assert bool(gpu.launches) == (": 1 taken" in counts.report())
    assert (counts.taken, counts.passed_on) == (0, 0)
    return counts.report()


def factor_eye(order=3, **options):
    return torch.linalg.cholesky(torch.eye(order, **options))


def test_each_op_has_its_line():
    def work():
        lower = factor_eye()
        torch.linalg.solve_triangular(lower, lower, upper=False)
        torch.cholesky_solve(lower, lower), torch.cholesky_inverse(lower)
        torch.linalg.inv(lower), torch.linalg.qr(lower), torch.geqrf(lower), gels(lower, lower)

    lines = report_of(work).splitlines()
    ops = "cholesky cholesky_inverse cholesky_solve geqrf lstsq lu_factor lu_solve qr"
    ops += " solve_triangular"
    assert lines == [f"{op}: 1 taken, 0 left to torch" for op in ops.split()]


@pytest.mark.filterwarnings("ignore:torch_sgemm.enable")
def test_reasons():
    assert "torch is faster at these sizes" in report_of(factor_eye, take=None)
    assert "only kernel='auto'" in report_of(factor_eye, "ieee")
    assert "not float32" in report_of(lambda: factor_eye(dtype=torch.complex64))
    assert "a size is 0" in report_of(lambda: factor_eye(0))
    assert "only clear wins" in report_of(factor_eye, device=BEFORE_HOPPER, take=None)
    assert "no tensor cores that beat" in report_of(factor_eye, device=GEFORCE)
    with torch_precision("tf32"):
        assert "TF32 is allowed" in report_of(factor_eye)


@pytest.mark.parametrize(
    ("batch", "of_b", "is_taken"),
    [
        ((), (128, 8), True),
        ((), (128, 1), False),
        ((2,), (128, 1), True),
        ((2,), (127, 8), False),
        ((2,), (2, 524_280), False),
        ((2,), (2, 524_281), True),  # cuBLAS is wrong from here on
        ((2, 1), (3, 128, 8), False),  # two passes, both small
        ((2, 1), (3, 128, 1400), True),
    ],
)
def test_sizes_decide(batch, of_b, is_taken):
    a, b = torch.eye(of_b[-2]).repeat(*batch, 1, 1), torch.ones(of_b)
    report = report_of(lambda: torch.linalg.solve_triangular(a, b, upper=True), take=None)
    assert ("1 taken" if is_taken else "torch is faster") in report


def test_reasons_of_the_decompositions():
    lu, qr, x = torch.linalg.lu_factor_ex, torch.linalg.qr, torch.randn(1025, 257)
    for reason, work in [
        ("not float32", lambda: lu(x[:3].double())),
        ("not float32", lambda: gels(x[:3].double(), x[:3].double())),
        ("a size is 0", lambda: qr(x[:0])),
        ("a size is 0", lambda: gels(x[:3], x[:3, :0])),
        ("is not 'gels'", lambda: torch.linalg.lstsq(x[:3], x[:3], driver="gelsd")),
        ("another batch", lambda: gels(x[None, :3], x[:3].expand(2, 3, -1))),
        ("more unknowns", lambda: gels(x[:3], x[:3])),
        ("more rows", lambda: lu(x[:513, :2])),
        ("more rows", lambda: qr(x)),
        ("more rows", lambda: qr(x[:, :2], "complete")),
        ("more rows", lambda: torch.geqrf(x[:, :2])),
        ("more rows", lambda: gels(x[:, :2], x[:, :255])),
    ]:
        assert reason in report_of(work, device=invented_hopper(sm_count=1))
    assert "only kernel='auto'" in report_of(lambda: qr(x[:3]), "ieee")
    assert "no memory" in report_of(lambda: qr(x[:3]), scratch_cap=64)
    with enable() as counts, StandIn(), pytest.raises(RuntimeError, match="on the CPU"):
        lu(x, pivot=False)
    assert "because pivot is False" in counts.report()


@pytest.mark.parametrize(
    ("function", "shape", "on_hopper", "on_others"),
    [
        (torch.linalg.lu_factor_ex, (300, 300), False, False),
        (torch.linalg.lu_factor_ex, (16, 256, 256), True, False),
        (torch.linalg.lu_factor_ex, (4096, 16, 16), False, False),
        (torch.linalg.qr, (30_000, 32), True, False),
        (torch.linalg.lu_factor_ex, (4096, 4096), True, True),
        (torch.linalg.qr, (8, 8), False, False),
        (torch.linalg.qr, (1024, 1024), True, False),
        (torch.linalg.qr, (64, 8, 8), True, True),
        (torch.geqrf, (1024, 1024), True, False),
        (lambda a: gels(a, a), (64, 8, 8), False, False),
    ],
)
def test_sizes_decide_a_decomposition(function, shape, on_hopper, on_others):
    options = {"take": None, "kernels": dict.fromkeys([*KERNELS, "product"], skip)}
    work = functools.partial(function, torch.rand(shape))
    assert ("1 taken" if on_hopper else "torch is faster") in report_of(work, **options)
    report = report_of(work, device=BEFORE_HOPPER, **options)
    assert ("1 taken" if on_others else "only clear wins") in report


def test_only_calls_by_name_are_ours_when_it_is_off_and_none_is_counted():
    with StandIn() as gpu:
        factor_eye()
        assert not gpu.launches
        with enable("ieee") as counts, torch_precision("tf32"):
            linalg.cholesky(torch.eye(3))
    assert gpu.of_kind("factor") and "cholesky" not in counts.report()


def test_backward_by_name_is_ours():
    with StandIn() as gpu:
        linalg.cholesky(torch.eye(3, requires_grad=True)).sum().backward()
    assert len(gpu.of_kind("substitute")) == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.linalg.cholesky(x[0]),
        lambda x: torch.linalg.cholesky(x[:2]),
        lambda x: torch.linalg.cholesky_ex(x, out=(x.clone(), x.new_empty(0))),
        lambda x: torch.linalg.solve_triangular(x, x[:2], upper=True),
        lambda x: torch.linalg.solve_triangular(x, x[:, :2], upper=True, left=False),
        lambda x: torch.linalg.solve_triangular(x.expand(2, 3, 3), x.expand(3, 3, 3), upper=True),
        lambda x: torch.linalg.solve_triangular(x, x, upper=True, out=x[0].expand(3, 3)),
        lambda x: torch.cholesky_inverse(x[:2]),
        lambda x: torch.linalg.lu_factor(x[0]),
        lambda x: torch.linalg.lu_factor(x, out=(x.clone(), x.new_empty(0))),
        lambda x: torch.linalg.lu_factor_ex(x * 0, check_errors=True),
        lambda x: torch.linalg.lu_solve(x, x[0].long() + 1, x),
        lambda x: torch.linalg.lu_solve(x, x[0, :2].int() + 1, x),
        lambda x: torch.linalg.lu_solve(x, x[0].int() + 1, x[0]),
        lambda x: torch.linalg.lu_solve(x, x[0].int() + 1, x[:, :2], left=False),
        lambda x: torch.linalg.solve(torch.stack([x, x.triu(1)]), x),
        lambda x: torch.linalg.inv(x * x[0]),
        lambda x: torch.linalg.qr(x[0]),
        lambda x: torch.linalg.qr(x, "raw"),
        lambda x: torch.linalg.qr(x, out=(x.double(), x.clone())),
        lambda x: torch.geqrf(x[0]),
        lambda x: gels(x, x[:2]),
        lambda x: gels(x, x[:1]),
        lambda x: gels(x, x[None]),
        lambda x: gels(x, x.double()),
        lambda x: gels(x, x, out=[x.int()] * 4),
    ],
)
def test_torch_refuses_bad_calls_in_its_own_words(call):
    with StandIn():
        assert_torchs_own_errors(lambda: call(torch.eye(3)))


def test_a_factorisation_that_raises_is_counted():
    def work():
        with pytest.raises(torch.linalg.LinAlgError):
            torch.linalg.cholesky_ex(-torch.eye(3), check_errors=True)

    assert report_of(work) == "cholesky: 1 taken, 0 left to torch"


def test_torch_takes_over_on_a_full_gpu_unless_out_was_an_operand():
    def full(launch):
        raise MemoryError

    a = torch.eye(4) + 1
    expected, out = torch.linalg.cholesky(a), torch.empty(4, 4)
    with StandIn(kernels={"product": full}, leaf_order=2), enable() as counts:
        assert_near(torch.linalg.cholesky(a, out=out), expected)
        with pytest.raises(torch.OutOfMemoryError):
            torch.linalg.cholesky(a, out=a)
    assert "1 because there is no memory" in counts.report()


@pytest.mark.parametrize(
    ("changes", "is_ours"),
    [({}, True), ({"code_capability": 0}, False), ({"shared_per_block": 48 << 10}, False)],
)
def test_before_hopper_a_call_by_name_is_ours_where_the_leaves_can_run(changes, is_ours):
    ampere = {"capability": 80, "code_capability": 80, "has_wgmma": False}
    a = (torch.eye(300) + 1 / 300).requires_grad_()
    with StandIn(invented_hopper(**ampere | changes), take=None) as gpu:
        results = with_gradients(linalg.cholesky, a)
    assert_near(results, with_gradients(torch.linalg.cholesky, precise(a)))
    assert bool(gpu.of_kind("factor")) == bool(gpu.of_kind("substitute")) == is_ours


@pytest.mark.parametrize(("kib", "order"), [(163, 256), (99, 128)])
def test_the_leaves_fit_the_gpus_shared_memory(kib, order):
    a = torch.eye(300) + 1 / 300
    with StandIn(invented_hopper(has_wgmma=False, shared_per_block=kib << 10)) as gpu:
        assert_near(linalg.cholesky(a), torch.linalg.cholesky(precise(a)))
    assert max(x.order for x in gpu.of_kind("factor") + gpu.of_kind("substitute")) == order


def test_what_cublas_gets_wrong_is_taken_on_any_gpu():
    a, b = torch.eye(2).repeat(2, 1, 1), torch.ones(2, 2, 524_281)
    work = functools.partial(torch.linalg.solve_triangular, a, b, upper=True)
    assert "1 taken" in report_of(work, device=GEFORCE, take=False)
