"""grouped_mm with the rest of torch: strides, derivatives, compilers, errors and enable()."""

import pytest
import torch

import torch_sgemm
from tests.grouped.routes import (
    FORMS,
    offsets,
    on_every_route,
    on_grouped_routes,
    on_our_routes,
    ours,
    reference,
    shapes_of,
    torchs,
    with_gradients,
)
from tests.support.backend import StandIn, invented_hopper
from tests.support.routes import CUDA, launches_nothing
from tests.support.tensors import assert_near, derivatives, precise, randn
from torch_sgemm._tools.products.accuracy import torch_precision

ENDS = [3, 3, 8]
each_form = pytest.mark.parametrize("form", FORMS)


def inputs(form, device, sizes=(8, 8, 8), grad=False):
    a, b = randn(device, *shapes_of(form, len(ENDS), *sizes), grad=grad)
    return a, b, None if form == "batch" else offsets(ENDS, device)


def exact(a, b):
    return reference(a, b, ENDS)


@on_every_route
@each_form
@pytest.mark.parametrize("n", [8, 9])
def test_the_result_is_torchs_with_its_strides(device, form, n):
    a, b, offs = inputs(form, device, (8, n, 8))
    b = b.mT.contiguous().mT  # torch takes only aligned lines
    offs = offsets([3, 3, n], device) if form == "n" else offs
    result, expected = ours(a, b, offs), torchs(a, b, offs)
    assert_near(result, expected)
    on_meta = ours(a.to("meta"), b.to("meta"), offs)
    assert result.stride() == on_meta.stride() == expected.stride()


@on_our_routes
@each_form
def test_a_gradient_has_its_factors_layout(device, form):
    a, b, offs = inputs(form, device)
    for x, y in [(a.mT, b), (a, b.mT)]:
        _, of_x, of_y, _ = with_gradients(x, y, offs)
        assert (of_x.stride(), of_y.stride()) == (x.stride(), y.stride())


@on_every_route
def test_one_operand_may_run_on_past_the_last_group(device):
    a, b = randn(device, (4, 12), (8, 4))
    d, of_a, of_b, seed = with_gradients(a, b, offsets(ENDS))
    assert_near(d, torchs(a, b, offsets(ENDS, device)))
    a, b = precise(a).requires_grad_(), precise(b).requires_grad_()
    assert_near([of_a, of_b], torch.autograd.grad(exact(a[:, :8], b), (a, b), precise(seed)))


@on_our_routes
@each_form
def test_second_derivatives_under_enable(device, form):
    a, b, offs = inputs(form, device, (9, 10, 11), grad=True)
    with torch_sgemm.enable():
        results = derivatives(lambda a, b: torchs(a, b, offs), [a, b], 2)
    assert_near(results, derivatives(exact, [precise(a), precise(b)], 2))


def check_compiled(function, form, device, backend, all_sizes):
    torch._dynamo.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for sizes in all_sizes:
        a, b, offs = inputs(form, device, sizes, grad=True)
        x, y = precise(a), precise(b)
        got, expected = compiled(a, b, offs), exact(x, y)
        assert_near(got, expected)
        assert_near(
            torch.autograd.grad(got.square().sum(), (a, b)),
            torch.autograd.grad(expected.square().sum(), (x, y)),
        )


@on_grouped_routes("lowered")
@each_form
def test_it_compiles_with_dynamic_sizes(device, form):
    check_compiled(ours, form, device, "aot_eager", [(9, 10, 11), (14, 13, 9)])


@pytest.mark.slow
@on_grouped_routes(CUDA)
def test_inductor_keeps_its_strides(device):
    check_compiled(ours, "m", device, "inductor", [(9, 10, 11)])


@pytest.mark.skipif(torch.__version__ < "2.16.dev0", reason="torch traces it only in bfloat16")
@on_our_routes
def test_torchs_own_is_taken_in_compiled_code(device):
    with torch_sgemm.enable() as counts:
        check_compiled(torchs, "m", device, "aot_eager", [(12, 16, 8)])
    assert "grouped_mm: 3 taken, 0 left to torch" in counts.report()


@pytest.mark.parametrize(
    ("a", "b", "offs", "cause"),
    [
        ((4,), (2, 4, 4), offsets([1, 4]), "2-D or 3-D"),
        ((4, 4), (1, 2, 4, 4), offsets([1, 4]), "2-D or 3-D"),
        ((4, 5), (2, 4, 4), offsets([1, 4]), "equal inner sizes"),
        ((3, 4, 4), (2, 4, 4), None, "equal batch sizes"),
        ((2, 4, 4), (2, 4, 4), offsets([1, 4]), "no offs with two 3-D"),
        ((4, 4), (2, 4, 4), None, "only with offs"),
        ((4, 4), (2, 4, 4), offsets([1, 4]).long(), "takes torch.int32"),
        ((4, 4), (2, 4, 4), offsets([[1, 4]]), "takes a 1-D"),
        ((4, 4), (2, 4, 4), offsets([4]), "1 offsets for 2 matrices"),
        ((2, 4, 4), (4, 4), offsets([1, 2, 4]), "3 offsets for 2 matrices"),
    ],
)
def test_bad_shapes_name_their_cause(a, b, offs, cause):
    with pytest.raises(RuntimeError, match=f"sgemm.grouped_mm: got .*{cause}"):
        ours(torch.ones(a), torch.ones(b), offs)


def test_other_bad_input_names_its_cause():
    a, b, offs = inputs("m", "cpu")
    for other, cause in [(b.half(), "dtype Half"), (b.to("meta"), "device")]:
        with pytest.raises(RuntimeError, match=f"sgemm.grouped_mm: got .*{cause}"):
            ours(a, other, offs)
    with pytest.raises(RuntimeError, match="Bias"):
        torch_sgemm.grouped_mm(a, b, offs=offs, bias=a)
    with pytest.raises(RuntimeError, match="dtype"):
        torch_sgemm.grouped_mm(a, b, offs=offs, out_dtype=torch.half)


@on_every_route
@launches_nothing
def test_other_dtypes_are_torchs(device):
    a, b, offs = inputs("m", device)
    assert torch.equal(ours(a.half(), b.half(), offs), torchs(a.half(), b.half(), offs))


@on_our_routes
def test_enable_reports_it_apart_from_products(device):
    with torch_sgemm.enable() as counts:
        with_gradients(*inputs("m", device), enabled=True)
        torchs(*inputs("batch", device))
    assert (counts.taken, counts.passed_on) == (0, 0)
    assert counts.report() == "grouped_mm: 4 taken, 0 left to torch"


@pytest.mark.filterwarnings("ignore:torch_sgemm.enable")
@pytest.mark.parametrize(
    ("change", "reason", "products_taken"),
    [
        ({"kernel": "ieee"}, "only kernel='auto'", 3),
        ({"dtype": torch.half}, "the dtype is not float32", 0),
        ({"precision": "tf32"}, "TF32 is allowed", 0),
        ({"gpu": {"code_capability": 0}}, "this build has no code", 0),
        ({"gpu": {"tensor_ratio": 1, "has_wgmma": False}}, "the GPU has no tensor cores", 3),
    ],
)
def test_what_enable_leaves_to_torch(change, reason, products_taken):
    def work():
        a, b, offs = inputs("m", "cpu")
        a, b = (x.to(change.get("dtype", torch.float32)) for x in (a, b))
        expected = torchs(a, b, offs)
        with (
            torch_precision(change.get("precision", "ieee")),
            torch_sgemm.enable(change.get("kernel", "auto")) as counts,
        ):
            assert_near(torchs(a, b, offs), expected)
        assert f"grouped_mm: 0 taken, 1 left to torch\n  1 because {reason}" in counts.report()
        assert (counts.taken, counts.passed_on) == (products_taken, 3 - products_taken)

    with StandIn(invented_hopper(**change.get("gpu", {}))) as gpu:
        work()
    assert not gpu.of_kind("groups")


@pytest.mark.filterwarnings("ignore:torch_sgemm.enable")
def test_two_batches_are_torchs_too_on_a_gpu_without_code():
    a, b, _ = inputs("batch", "cpu")
    with StandIn(invented_hopper(code_capability=0)), torch_sgemm.enable() as counts:
        result = torchs(a, b, None)
    assert "grouped_mm: 0 taken, 1 left to torch\n  1 because this build has no" in counts.report()
    assert_near(result, precise(a) @ precise(b))


@on_our_routes
@launches_nothing
def test_under_enable_bad_input_gets_torchs_error(device):
    a, b, offs = inputs("m", device)
    with torch_sgemm.enable() as counts:
        with pytest.raises(RuntimeError, match="have to be int32"):
            torchs(a, b, offs.long())
        with pytest.raises(RuntimeError, match="Bias"):
            torch.nn.functional.grouped_mm(a, b, offs=offs, bias=a)
    assert "2 because the arguments are invalid" in counts.report()
