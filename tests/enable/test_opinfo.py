"""Holds every op, and its gradients, to torch's in float64 on PyTorch's own OpInfo samples."""

import functools

import pytest
import torch
from torch.autograd.profiler import profile
from torch.utils._pytree import tree_leaves

import torch_sgemm
from tests.linalg.routes import on_our_kernels
from tests.support.backend import StandIn, adjusted
from tests.support.routes import CUDA, reasons_for, run_python
from tests.support.tensors import assert_near
from torch_sgemm._tools import plans


def outputs(function, sample, dtype=torch.float32, has_gradients=True):
    """The results, and the gradient of each tensor but pivots."""
    leaves = []

    def leaf(x):
        if isinstance(x, torch.Tensor) and x.dtype != torch.int32:
            leaves.append(x := x.detach().to(dtype).requires_grad_())
        return x

    sample = sample.transform(leaf)
    result = function(sample.input, *sample.args, **sample.kwargs)
    results = result if isinstance(result, tuple) else [result]
    loss = [x for x in results if x.requires_grad and has_gradients]
    weights = [torch.arange(x.numel()).view(x.shape).to(x.device) % 5 - 2 for x in loss]
    weights = [x.to(dtype) for x in weights]
    gradients = loss and torch.autograd.grad(loss, leaves, weights, materialize_grads=True)
    assert {x.dtype for x in (*loss, *gradients)} == ({dtype} if has_gradients else set())
    return [*(x.detach() for x in results), *gradients]


def samples_of(op, device, dtype=torch.float32, **options):
    samples = list(op.sample_inputs(device, dtype, **options))
    assert samples
    for sample in [*samples, *(sample.noncontiguous() for sample in samples)]:
        print(op.name, sample.summary())  # a failure shows the last of these
        yield sample


def check_product(op, by_name, device):
    for dtype, wide in [(torch.float32, torch.float64), (torch.complex64, torch.complex128)]:
        taken = 0
        for sample in samples_of(op, device, dtype):
            with torch_sgemm.enable() as counts:
                enabled = outputs(op.op, sample, dtype)
            taken += counts.taken
            exact = outputs(op.op, sample, wide)
            for ours in [enabled, outputs(by_name, sample, dtype)] if by_name else [enabled]:
                # Entries are under 9 in size and sums are short: TF32 is 100 times further off.
                torch.testing.assert_close(ours, exact, rtol=1e-5, atol=2e-4, check_dtype=False)
        assert taken


def check_distances(op, _, device):
    taken = 0
    for sample in samples_of(op, device):
        with torch_sgemm.enable() as counts:
            ours = outputs(op.op, sample)
        taken += reasons_for("cdist", counts).get("", 0)
        sides = ours, outputs(op.op, sample), outputs(op.op, sample, torch.float64)
        for x, torchs, exact in zip(*sides, strict=True):  # near points cancel in torch too
            assert (x - exact).norm() <= 4 * (torchs - exact).norm() + 1e-4 * exact.norm()
    assert taken


def check_solver(op, by_name, device):
    run = functools.partial(outputs, has_gradients=op.supports_autograd)

    def check(function, sample, exacts, torchs):
        for ours, exact, theirs in zip(run(function, sample), exacts, torchs, strict=True):
            exact = exact.double()  # `info` and pivots too
            # Random triangles are ill-conditioned, so torch's own error sets the limit.
            limit = 4 * (theirs - exact).norm() + 1e-5 * exact.norm()
            assert ours.shape == exact.shape and (ours - exact).norm() <= limit, sample.summary()

    samples = samples_of(op, device, requires_grad=op.supports_autograd)
    samples = [x for x in samples if x.kwargs.get("driver", "gels") == "gels"]
    cases = [(x, run(op.op, x, torch.float64), run(op.op, x)) for x in samples]
    if by_name:
        on_our_kernels(device, lambda: [check(by_name, *case) for case in cases], leaf_order=2)
    with torch_sgemm.enable():
        on_our_kernels(device, lambda: [check(op.op, *case) for case in cases], leaf_order=2)


def check_svd(op, _, device):
    """Each sample says how to make the vectors' signs not matter."""
    for dtype, wide in [(torch.float32, torch.float64), (torch.complex64, torch.complex128)]:
        counts = []
        for sample in samples_of(op, device, dtype, requires_grad=True):

            def function(x, *args, sample=sample):
                results = sample.output_process_fn_grad(op.op(x, *args, **sample.kwargs))
                return tuple(y.to(x.dtype) for y in tree_leaves(results))

            operands = type(sample)(sample.input, args=sample.args)  # `rtol` has no gradient
            with torch_sgemm.enable() as of_sample:
                results = outputs(function, operands, dtype)
            counts.append(reasons_for("svd", of_sample))
            for ours, exact in zip(results, outputs(function, operands, wide), strict=True):
                assert ours.shape == exact.shape
                assert (ours - exact).norm() <= 1e-4 * max(exact.norm(), 1), sample.summary()
        assert op.variant_test_name == "hermitian" or any("" in x for x in counts)


def check_convolution(op, by_name, device):
    for sample in samples_of(op, device):
        exact = outputs(op.op, sample, torch.float64)
        with (
            adjusted(take_depthwise=True),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            assert_near(outputs(by_name, sample), exact)
            with torch_sgemm.enable() as counts:
                assert_near(outputs(op.op, sample), exact)
        assert counts.report().count(" 1 taken, 0 left") == 3, counts.report()


def check_attention(op, by_name, device):
    """Our dropout has a mask of its own, so with dropout only shapes and finiteness can match."""
    compared = 0
    for sample in samples_of(op, device):
        with profile() as ran:
            results = outputs(by_name, sample)
        assert "sgemm::_attention" in {event.name for event in ran.function_events}
        for ours, exact in zip(results, outputs(op.op, sample, torch.float64), strict=True):
            assert ours.shape == exact.shape and ours.isfinite().all()
            if not sample.kwargs.get("dropout_p"):
                # Entries are up to 9 in size, so a logit's rounding alone moves a weight by 1e-5.
                limit = 2e-4 * max(float(exact.abs().max()) if exact.numel() else 0, 1)
                torch.testing.assert_close(ours.double(), exact, rtol=0, atol=limit)
                compared += 1
    assert compared


# By the tooling's name for each op.
CHECKS = {
    "products": (
        check_product,
        "mm bmm mv addmm baddbmm matmul nn.functional.linear addmv __rmatmul__ einsum",
    ),
    "distances": (check_distances, "cdist"),
    "solvers": (
        check_solver,
        "linalg.cholesky linalg.cholesky_ex linalg.solve_triangular cholesky_solve "
        "cholesky_inverse linalg.lu_factor linalg.lu_factor_ex linalg.lu linalg.lu_solve "
        "linalg.solve linalg.solve_ex linalg.inv linalg.inv_ex linalg.det linalg.slogdet logdet "
        "linalg.tensorinv linalg.tensorsolve linalg.qr geqrf linalg.lstsq",
    ),
    "svd": (check_svd, "svd linalg.svd linalg.svdvals linalg.pinv linalg.cond"),
    "convolutions": (
        check_convolution,
        " ".join(
            f"nn.functional.conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)
        ),
    ),
    "attention": (check_attention, "nn.functional.scaled_dot_product_attention"),
}


def check_all(op_db, device, share, shares):
    obstacles = {} if device == "cpu" else plans.obstacles()
    with StandIn() if device == "cpu" else adjusted(take=True, take_product=True):
        for check, names in (x for op, x in CHECKS.items() if not obstacles.get(op)):
            torch.manual_seed(0)
            ops = [op for op in op_db if op.name in names.split()]
            assert {op.name for op in ops} == set(names.split())
            for op in ops[share::shares]:
                module = torch_sgemm.linalg if op.name.startswith("linalg.") else torch_sgemm
                check(op, getattr(module, op.name.split(".")[-1], None), device)


@pytest.mark.parametrize(
    ("device", "share", "shares"),
    [("cpu", 0, 1), *(pytest.param("cuda", share, 4, marks=CUDA.marks) for share in range(4))],
)
def test_pytorchs_own_samples(device, share, shares):
    """In a process of its own: importing the samples changes torch's settings."""
    run_python(f"""
        from torch.testing._internal.common_methods_invocations import op_db
        from tests.enable.test_opinfo import check_all
        check_all(op_db, "{device}", {share}, {shares})
    """)
