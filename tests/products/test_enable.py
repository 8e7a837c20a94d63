"""enable() puts our kernels behind torch's own products, and disable() takes them away."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_sgemm
from tests.support.backend import StandIn, invented_hopper, problems_of, skip
from tests.support.routes import (
    assert_torchs_own_errors,
    launches_nothing,
    on_our_routes,
    run_python,
)
from tests.support.stand_in.products import ACTIVATIONS
from tests.support.tensors import DTYPES, assert_near, precise, randn
from torch_sgemm import disable, enable

pytestmark = pytest.mark.usefixtures("switch")


@on_our_routes
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("mm", [(4, 5), (5, 3)]),
        ("bmm", [(2, 4, 5), (2, 5, 3)]),
        ("mv", [(4, 5), (5,)]),
        ("addmm", [(4, 3), (4, 5), (5, 3)]),
        ("baddbmm", [(2, 4, 3), (2, 4, 5), (2, 5, 3)]),
        ("addmv", [(4,), (4, 5), (5,)]),
    ],
)
def test_every_form_is_taken(device, dtype, name, shapes):
    tensors = [x.conj() for x in randn(device, *shapes, dtype=dtype)]
    scalars = {"alpha": 2, "beta": -0.5} if len(shapes) == 3 else {}
    function = getattr(torch, name)
    with enable("ieee") as counts:  # "auto" leaves small complex products to torch
        out = tensors[0].new_empty(0)
        results = [function(*tensors, **scalars), function(*tensors, **scalars, out=out), out]
        if scalars:
            addend = tensors[0].clone()
            results += [getattr(addend, name + "_")(*tensors[1:], **scalars), addend]
    assert (counts.taken, counts.passed_on) == (3 if scalars else 2, 0)
    assert_near(results, [function(*map(precise, tensors), **scalars)] * len(results))


@on_our_routes
@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("kernel", ["auto", "smem"])
@pytest.mark.parametrize("addend", [(), (3,), (4, 1), (4, 3)])
def test_a_product_with_an_activation_is_taken(device, activation, kernel, addend):
    tensors = randn(device, addend, (4, 5), (5, 3))
    options = {"alpha": 2, "beta": -0.5}
    out = torch.empty(3, 4, device=device).T
    with enable(kernel) as counts:
        result = torch._addmm_activation(*tensors, **options, use_gelu=activation == "gelu")
        torch._addmm_activation(*tensors, **options, use_gelu=activation == "gelu", out=out)
    assert counts.report() == "_addmm_activation: 2 taken, 0 left to torch"
    exact = ACTIVATIONS[activation](torch.addmm(*map(precise, tensors), **options))
    assert_near([result, out], [exact, exact])


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_an_encoder_layer_in_evaluation_gives_torchs_result(activation):
    """torch's fused GELU is the tanh approximation on CUDA, and this notices if that changes."""
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, activation=activation, batch_first=True)
    layer, x = layer.cuda().eval(), torch.randn(16, 200, 256, device="cuda")
    with torch.no_grad():
        with enable() as counts:
            result = layer(x)
        assert_near(result, layer(x))
    assert "_addmm_activation: 1 taken" in counts.report() and counts.passed_on == 0


@on_our_routes
@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda x, w: x @ w, 3),
        (lambda x, w: F.linear(x, w, w[0]), 3),
        (lambda x, w: torch.einsum("ij,kj->ki", x, w), 3),
        (lambda x, w: torch.cdist(x, w), 3),
        (lambda x, w: checkpoint(lambda: (x @ w).sin(), use_reentrant=False), 4),
    ],
    ids=["matmul", "linear", "einsum", "cdist", "checkpoint"],
)
def test_composites_and_their_backward_are_taken(device, function, products):
    def step(*inputs):
        result = function(*inputs)
        return result, *torch.autograd.grad(result.sum(), inputs)

    inputs = randn(device, (30, 8), (8, 8), grad=True)
    with enable() as counts:
        results = step(*inputs)
    assert (counts.taken, counts.passed_on) == (products, 0)
    assert_near(results, step(*map(precise, inputs)))


@on_our_routes
@pytest.mark.filterwarnings("ignore:.*while TF32 is allowed")
@launches_nothing
def test_other_dtypes_autocast_and_tf32_are_passed_on_unchanged(device):
    a, b = randn(device, (64, 256), (256, 64))

    def products():
        yield a.double() @ b.double()
        yield a.bfloat16() @ b[:, 0].bfloat16()
        with torch.autocast(device):
            yield a @ b
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            yield a @ b
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False

    with enable() as counts:
        results = list(products())
    assert (counts.taken, counts.passed_on) == (0, 4)
    assert all(map(torch.equal, results, products()))
    assert counts.report().splitlines() == [
        "mm: 0 taken, 3 left to torch",
        "  2 because the dtype is not float32 or complex64",
        "  1 because TF32 is allowed",
        "mv: 0 taken, 1 left to torch",
        "  1 because the dtype is not float32 or complex64",
    ]


@on_our_routes
@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_out_dtype_float32_is_taken(device, name):
    batch, adds = (2,) * ("b" in name), "add" in name
    tensors = randn(device, *[(*batch, 4, 3)] * adds, (*batch, 4, 5), (*batch, 5, 3))
    scalars = {"alpha": 2, "beta": -0.5} if adds else {}
    op, out = getattr(torch.ops.aten, name), torch.empty(*batch, 4, 3, device=device)
    with enable() as counts:
        result = op.dtype(*tensors, torch.float32, **scalars)
        op.dtype_out(*tensors, torch.float32, **scalars, out=out)
        with pytest.raises(RuntimeError):
            op.dtype(*tensors, torch.float64, **scalars)
    assert counts.taken == 2
    assert_near([result, out], [op(*map(precise, tensors), **scalars)] * 2)


def test_tf32_and_a_gpu_without_code_each_warn_once():
    run_python("""
        import warnings
        import torch, torch_sgemm
        from tests.support.backend import invented_hopper, problems_of
        from torch_sgemm._extension import _C

        def check(words, reason, device):
            x = torch.ones(2, 2)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                for _ in range(3):
                    assert not problems_of(lambda: torch.ops.aten.mm(x, x), device=device)
            (warning,) = caught
            assert all(word in str(warning.message) for word in words), warning
            assert _C.override_counts()["mm", reason] == 3

        torch_sgemm.enable("smem")
        t4 = invented_hopper(name="T4", capability=75, code_capability=0)
        check(["T4", "TORCH_CUDA_ARCH_LIST=7.5"], "this build has no code for the GPU", t4)
        torch.backends.cuda.matmul.allow_tf32 = True
        check(["allow_tf32", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"], "TF32 is allowed", None)
    """)


@pytest.mark.parametrize(
    ("batch", "m", "n", "k", "changes", "is_taken"),
    [
        (1, 1024, 1024, 1024, {}, True),
        (8, 512, 512, 512, {}, True),
        (1, 1024, 1024, 1024, {"tensor_ratio": 1, "has_wgmma": False}, False),
        (1, 256, 256, 256, {}, False),
        (1, 2048, 2048, 64, {"bytes_per_second": 1e12}, False),
        (4096, 1, 1, 300, {}, False),
        (256, 32, 64, 64, {}, False),
    ],
)
def test_only_auto_leaves_torch_the_complex_products_it_would_lose(
    batch, m, n, k, changes, is_taken
):
    a, b = (torch.zeros(batch, *sizes, dtype=torch.complex64) for sizes in [(m, k), (k, n)])

    def is_ours(product):
        device = invented_hopper(**changes)
        return bool(problems_of(product, device=device, kernels={"product": skip}, take=None))

    with enable() as counts:
        assert is_ours(lambda: a @ b) == is_taken
        assert is_ours(lambda: torch_sgemm.bmm(a, b))
    assert bool(re.search("torch is faster|only clear wins", counts.report())) != is_taken
    for kernel in ["ieee", "invariant", "smem"]:
        with enable(kernel):
            assert is_ours(lambda: a @ b)


@pytest.mark.parametrize("capability", [90, 100, 103, 120])
def test_emulation_in_bfloat16_is_left_to_torch_where_it_works(request, capability):
    flags = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    try:
        flags.fp32_precision = "bfx9"
    except RuntimeError:
        pytest.skip("this torch has no bfx9")
    x, device = torch.ones(2, 2), invented_hopper(capability=capability)
    for kernel, is_left in [("auto", capability in (100, 103)), ("ieee", False)]:
        with enable(kernel) as counts, StandIn(device):
            x @ x
        assert (counts.passed_on, "bfx9" in counts.report()) == (is_left, is_left)


def test_torchs_kernels_may_come_and_go_around_enable():
    """Newer torch does this with its own Triton kernels. It needs a process of its own, in which
    the other kernel is there before the first enable()."""
    run_python("""
        import torch
        from tests.support.backend import StandIn
        from torch_sgemm._extension import _C

        calls = []

        def wrap_bmm():
            before = torch.library.get_kernel("aten::bmm", "CPU")
            library = torch.library.Library("aten", "IMPL")
            wrapper = lambda keys, *x: (calls.append(1), before.call_boxed(keys, *x))[1]
            library.impl("bmm", wrapper, "CPU", with_keyset=True, allow_override=True)
            return library

        def check(wrapped):
            calls.clear()
            x = torch.ones(1, 2, 2, dtype=torch.float64)
            assert torch.bmm(x, x).eq(2).all() and len(calls) == wrapped

        library = wrap_bmm()
        for kernel in ["auto", None, "auto"]:
            _C.override_aten(kernel)
            with StandIn():
                check(wrapped=True)
                library._destroy()
                check(wrapped=False)
            library = wrap_bmm()

        with StandIn() as gpu:
            torch.bmm(*torch.ones(2, 1, 2, 2))
        assert len(gpu.problems) == 1
    """)


def test_fake_sparse_and_meta_tensors_go_their_own_way():
    x = torch.ones(3, 3)

    def products():
        assert (x.to_sparse() @ x).eq(3).all()
        assert (x.to("meta") @ x.to("meta")).shape == (3, 3)
        with torch._subclasses.FakeTensorMode() as mode:
            assert (mode.from_tensor(x) @ mode.from_tensor(x)).shape == (3, 3)

    with enable() as counts:
        assert not problems_of(products)
    assert (counts.taken, counts.passed_on) == (0, 0)


@on_our_routes
def test_a_decorated_function_compiles_with_dynamic_shapes(device):
    counts = enable()
    step = counts(
        torch.compile(
            lambda x, w: F.linear(x, w, w[0]) @ w[0],
            backend="aot_eager",
            dynamic=True,
            fullgraph=True,
        )
    )
    for rows in (5, 7):
        x, w = randn(device, (rows, 8), (8, 8))
        exact_x, exact_w = precise(x), precise(w)
        assert_near(step(x, w), F.linear(exact_x, exact_w, exact_w[0]) @ exact_w[0])
    assert (counts.taken, counts.passed_on) == (4, 0)


@on_our_routes
def test_disable_gives_torchs_bits_back(device):
    a, b = randn(device, (256, 2000), (2000, 256))
    theirs = a @ b
    counts = enable()
    assert torch.equal(a @ b, torch_sgemm.mm(a, b)) and not torch.equal(a @ b, theirs)
    disable()
    assert torch.equal(a @ b, theirs)
    assert (counts.taken, counts.passed_on) == (2, 0)


@on_our_routes
@launches_nothing
def test_bad_input_gets_torchs_own_error(device):
    x = torch.ones(2, 3, device=device)
    assert_torchs_own_errors(
        lambda: x @ x,
        lambda: x @ x.T.double(),
        lambda: x[0, :2].addmm_(x + 1, x.T + 1),
        lambda: torch.addmm(x[:, :2], x, x.T, out=x.new_empty(2).expand(2, 2)),
    )


@on_our_routes
@launches_nothing
def test_an_output_of_another_shape_gets_torchs_own_warning(device):
    x = torch.ones(2, 2, device=device)
    with enable(), pytest.warns(UserWarning, match="resized since it had shape"):
        assert torch.mm(x, x, out=x.new_empty(3)).eq(2).all()


@on_our_routes
def test_an_output_may_be_a_lazy_clone_of_a_factor(device):
    x = torch.ones(2, 2, device=device)
    with enable():
        assert x._lazy_clone().addmm_(x, x).eq(3).all() and x.eq(1).all()


@pytest.mark.skipif(not hasattr(torch.Tensor, "refine_names"), reason="it has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
@on_our_routes
@launches_nothing
def test_named_dimensions_are_left_to_torch(device):
    a, b = randn(device, (2, 3), (3, 4))
    with enable() as counts:
        result = a.refine_names("rows", None).mm(b.refine_names(None, "columns"))
    assert result.names == ("rows", "columns")
    assert (counts.taken, counts.passed_on) == (0, 1)


@on_our_routes
def test_an_empty_output_may_share_a_factors_storage(device):
    memory, w = randn(device, (32,), (4, 4))
    a = memory[:16].view(4, 4)
    with enable() as counts:
        result = torch.mm(a, w, out=memory[32:32])
    assert counts.taken == 1
    assert_near(result, precise(a) @ precise(w))


@on_our_routes
@launches_nothing
def test_an_output_that_overlaps_a_factor_is_refused(device):
    x = torch.ones(3, 3, device=device)
    with enable(), pytest.raises(RuntimeError, match="overlaps a factor"):
        x.addmm_(x, x)
    assert x.eq(1).all()


@pytest.mark.parametrize(
    ("operands", "is_taken"),
    [
        (lambda x: (x[:1], x), False),
        (lambda x: (x.T, x.new_ones(2048, 1)), False),
        (lambda x: (x[:1], x.T), True),  # as in a linear layer
        (lambda x: (x[:2], x), True),
        (lambda x: (x.new_ones(1, 1024), x.new_ones(1024, 1024)), True),
    ],
)
def test_a_vector_times_the_rows_of_a_large_matrix_is_left_to_torch(operands, is_taken):
    left, right = operands(torch.ones(2048, 2048))
    with StandIn(take=None), enable() as counts:
        assert (left @ right == len(right)).all()
    assert ("torch is as fast on a vector" not in counts.report()) == is_taken == bool(counts.taken)
