"""Temporary memory stays under its cap, and a full GPU costs neither a result nor much time."""

import pytest
import torch

import torch_sgemm
from tests.support.gpu_room import MIB, only_free
from tests.support.routes import deterministic, run_python
from tests.support.tensors import randn
from torch_sgemm._extension import _C
from torch_sgemm._tools.products.accuracy import contract_error

pytestmark = pytest.mark.gpu


def failed_allocations():
    return torch.cuda.memory_stats()["num_ooms"]


@pytest.fixture
def large():
    """Factors and an output, for which the best plan needs workspace."""
    a, b, out = randn("cuda", (4096, 4096), (4096, 4096), (4096, 4096))
    if torch_sgemm.explain(a, b).workspace_bytes == 0:
        pytest.skip("this GPU's best kernel needs no workspace")
    return a, b, out


def test_with_no_room_for_workspace_only_a_kernel_that_needs_it_fails(large):
    a, b, out = large
    kernel = torch_sgemm.explain(a, b).kernel
    with only_free(0):
        with pytest.raises(torch.OutOfMemoryError):
            torch_sgemm.mm(a, b, out=out, kernel=kernel)
        torch_sgemm.mm(a, b, out=out)
    assert contract_error(out, a, b) <= 1


def test_a_failed_allocation_is_tried_again_only_when_there_is_room(large):
    a, b, out = large
    usual = torch_sgemm.mm(a, b)
    with only_free(0):
        before = failed_allocations()
        for _ in range(5):
            torch_sgemm.mm(a, b, out=out)
        assert failed_allocations() - before <= 1
    assert not torch.equal(out, usual)
    assert torch.equal(torch_sgemm.mm(a, b), usual)


def test_workspace_does_not_crowd_out_a_program_that_just_fits(large):
    a, b, _ = large

    def step():
        return [a @ b for _ in range(6)]

    with only_free(6 * a.nbytes + 40 * MIB):
        step()
        retries = torch.cuda.memory_stats()["num_alloc_retries"]
        with torch_sgemm.enable() as counts:
            step()
        assert counts.taken == 6 and torch.cuda.memory_stats()["num_alloc_retries"] == retries


def test_another_allocator_gives_workspace_too(large):
    run_python("""
        import os
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
        import torch, torch_sgemm
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
        x = torch.randn(4096, 4096, device="cuda")
        kernel = torch_sgemm.explain(x, x).kernel
        assert torch.equal(torch_sgemm.mm(x, x), torch_sgemm.mm(x, x, kernel=kernel))
    """)


def test_determinism_gives_an_error_and_not_other_bits(large):
    a, b, out = large
    with only_free(0):
        torch_sgemm.mm(a, b, out=out)  # so the shortage is known
        with deterministic():
            with pytest.raises(torch.OutOfMemoryError):
                torch_sgemm.mm(a, b, out=out)
            with torch_sgemm.enable(), pytest.raises(torch.OutOfMemoryError):
                torch.mm(a, b, out=out)


def test_with_no_room_for_copies_the_operands_are_read_in_place():
    x, y, out = randn("cuda", (384, 384, 64), (384, 384, 64), (64, 384, 384))
    a, b = x.permute(2, 0, 1), y.permute(2, 1, 0)
    with only_free(0):
        torch_sgemm.bmm(a, b, out=out)
    assert contract_error(out[-1], a[-1], b[-1]) <= 1


def assert_is_gram_matrix(result, x):
    rows = x[::51].to(torch.complex128)
    exact = rows @ rows.mH
    assert (result[::51, ::51] - exact).abs().max() <= 1e-5 * exact.abs().max()


def test_complex_copies_and_workspace_stay_under_the_cap():
    (x,) = randn("cuda", (256, 1 << 18), dtype=torch.complex64)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = torch_sgemm.mm(x, x.mH)
    rounding = 4 * MIB  # of the allocator, and the result
    assert torch.cuda.max_memory_allocated() - before <= _C.WORKSPACE_CAP + rounding
    assert_is_gram_matrix(result, x)


@pytest.mark.parametrize(("free_mib", "taken"), [(900, 1), (200, 1), (4, 0)])
def test_a_complex_product_needs_no_more_room_than_torchs(free_mib, taken):
    x, out = randn("cuda", (256, 1 << 18), (256, 256), dtype=torch.complex64)
    # torch's own product of a conjugate view may copy it.
    other = x.conj().resolve_conj().mT
    with only_free(free_mib * MIB), torch_sgemm.enable("ieee") as counts:
        torch.mm(x, other, out=out)
    assert (counts.taken, counts.passed_on) == (taken, 1 - taken), counts.report()
    if taken:
        assert_is_gram_matrix(out, x)
    else:
        assert torch.equal(out, x @ other) and "no memory" in counts.report()


def test_a_complex_gram_matrix_under_enable_with_little_room():
    (x,) = randn("cuda", (256, 1 << 18), dtype=torch.complex64)
    with only_free(900 * MIB), torch_sgemm.enable():
        result = x @ x.mH
    assert_is_gram_matrix(result, x)
