"""LU and QR at sizes whose panels span many blocks, and on a share of the GPU or of its memory."""

import pytest
import torch

from tests.linalg.routes import ours
from tests.support.backend import adjusted
from tests.support.gpu_room import MIB, with_peak_bytes
from tests.support.routes import run_python
from torch_sgemm._extension import _C
from torch_sgemm._tools.linalg.decompositions import Case, Contract
from torch_sgemm._tools.linalg.matrices import FAMILIES

pytestmark = pytest.mark.gpu


def assert_within_contract(case):
    inputs = case.inputs("cuda")
    with adjusted(take=True):
        outputs = ours(inputs.run)
    assert Contract(inputs).failures(outputs) == {}, case


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "case",
    [
        Case("lu_factor", 1301, 1100, batch=2),
        Case("solve", 1100, 300),
        Case("qr", 2101, 600, batch=2),
        Case("lstsq", 2500, 300),
    ],
    ids=lambda case: case.solver,
)
def test_contracts_on_the_hard_inputs(case, family):
    assert_within_contract(case.but(family=family))


@pytest.mark.parametrize(
    "case",
    [
        Case("lu_factor", 4100, 4100),
        Case("lu_factor", 600, 5000, layout="column_major"),
        Case("lu_factor", 2000, 70, batch=100),  # more blocks than can run at once
        Case("lu_factor", 3, 3, batch=70_000),
        Case("lu_solve", 2000, 3001, left=False, adjoint=True),
        Case("inv", 2049, 2049),
        Case("qr", 2049, 2049),
        Case("qr", 1500, 300, mode="complete"),
        Case("qr", 300, 5000, mode="r"),
        Case("qr", 3000, 40, batch=100),
        Case("qr", 300_001, 70),
        Case("qr", 300_001, 70, mode="r"),
        Case("geqrf", 3000, 700),
        Case("lstsq", 300_001, 70),
    ],
    ids=lambda x: f"{x.solver} {x.batch}x{x.rows}x{x.columns} {x.mode}",
)
def test_contracts_at_large_sizes(case):
    assert_within_contract(case)


@pytest.mark.usefixtures("gpu_memory")
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (torch.linalg.lu_factor_ex, (16384, 16384)),
        (torch.linalg.qr, (1_000_000, 256)),
        (torch.linalg.qr, (1000, 512, 512)),
    ],
)
def test_memory_beside_the_results_keeps_to_the_cap(function, shape):
    a = torch.randn(shape, device="cuda")
    with adjusted(take=True):
        results, peak = with_peak_bytes(lambda: ours(function, a))
    assert peak <= sum(x.nbytes for x in results) + _C.WORKSPACE_CAP + 16 * MIB


def test_panels_fit_a_green_context_or_are_left_to_torch():
    """A panel's blocks wait for each other, so more of them than the context has SMs would hang."""
    if tuple(map(int, torch.version.cuda.split("."))) < (12, 8):
        pytest.skip("torch's green contexts need CUDA 12.8")
    run_python("""
        import torch, torch_sgemm
        from tests.support.backend import adjusted
        from tests.support.routes import reasons_for
        from torch_sgemm._tools.linalg.decompositions import Case, Contract

        sizes = [("lu_factor", 4000), ("qr", 6000), ("qr", 20_000), ("lu_factor", 6000)]
        *cases, too_tall = [Case(name, rows, 100, batch=3).inputs("cuda") for name, rows in sizes]
        green = torch.cuda.GreenContext.create(num_sms=8, device_id=0)
        green.set_context()
        with adjusted(take=True), torch_sgemm.enable() as counts:
            results = [inputs.run() for inputs in cases]
        green.pop_context()  # which fails unless it is still the current one
        assert [reasons_for(x, counts) for x in ("lu_factor", "qr")] == [{"": 1}, {"": 2}]
        for inputs, outputs in zip(cases, results):
            assert Contract(inputs).failures(outputs) == {}

        green.set_context()  # for good, since torch's LU may leave it
        with adjusted(take=True), torch_sgemm.enable() as counts:
            too_tall.run()
        assert "1 because a panel has more rows" in counts.report(), counts.report()
    """)


@pytest.mark.parametrize("order", [65, 67, 257])
def test_a_rank_that_is_low_but_for_rounding_seldom_gives_a_zero_pivot(order):
    """It would make `inv` raise. With a last panel of one column, one matrix in ten has one."""
    a = Case("lu_factor", order, order, batch=200, family="rank_1").inputs("cuda").matrix
    with adjusted(take=True):
        assert ours(torch.linalg.lu_factor_ex, a).info.count_nonzero() <= 2
