"""Every function by name, in every mode of differentiation, against torch's in float64."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp, vmap
from torch.utils.checkpoint import checkpoint

import torch_sgemm
from tests.attention import routes as attention
from tests.convolution.routes import LAYERS
from tests.grouped import routes as grouped
from tests.support.backend import StandIn, adjusted
from tests.support.gpu_room import skip_unless_it_runs
from tests.support.tensors import assert_near, derivatives, precise, randn, squares
from torch_sgemm._tools.linalg.contract import positive_definite

pytestmark = [
    pytest.mark.usefixtures("one_thread"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


def both(name, modules=(torch_sgemm, torch), **options):
    return [functools.partial(getattr(module, name), **options) for module in modules]


# Each of these yields our function, torch's, and their inputs.
def products(device, dtype=torch.float32):
    matmul = torch.ops.sgemm.matmul, torch.matmul
    scalars = {"alpha": 1 + 2j, "beta": -3j} if dtype.is_complex else {}
    for *functions, shapes in [
        (*matmul, [(4, 5), (5, 3)]),
        (*matmul, [(5,), (5,)]),
        (*matmul, [(5,), (2, 5, 3)]),
        (*matmul, [(2, 4, 5), (5,)]),
        (*matmul, [(2, 1, 4, 5), (3, 5, 2)]),
        (*matmul, [(1, 2, 3, 4, 5), (2, 1, 5, 2)]),
        (*matmul, [(0, 4, 5), (5, 3)]),
        (*matmul, [(4, 0), (0, 3)]),
        (torch_sgemm.linear, F.linear, [(2, 4, 5), (3, 5), (3,)]),
        (*both("addmm", alpha=0.5, beta=-2), [(4, 1), (4, 5), (5, 3)]),
        (*both("addmm", beta=0), [(3,), (4, 5), (5, 3)]),
        (*both("addmm", **scalars), [(3,), (4, 5), (5, 3)]),
        (*both("baddbmm", alpha=3), [(2, 4, 3), (2, 4, 5), (2, 5, 3)]),
        (torch_sgemm.transpose, lambda x: x.mT, [(2, 4, 5)]),
        (torch.ops.sgemm.add, torch.add, [(4, 5), (4, 5)]),
    ]:
        yield *functions, randn(device, *shapes, dtype=dtype)


def complex_products(device):
    return products(device, torch.complex64)


def groups(device):
    ends = [3, 3, 8]
    for form in grouped.FORMS:
        offs = None if form == "batch" else grouped.offsets(ends, device)
        yield (
            functools.partial(grouped.ours, offs=offs),
            functools.partial(grouped.reference, ends=ends),
            randn(device, *grouped.shapes_of(form, len(ends), 9, 10, 11)),
        )


def attentions(device):
    for options in attention.OPTIONS:
        ours, exact = attention.ours_and_exact(device, **options)
        *inputs, bias = attention.grouped(device, grad=False)
        yield ours, exact, [*inputs, bias]
    allowed = bias > -1
    yield lambda *x: ours(*x, allowed), lambda *x: exact(*x, allowed.cpu()), inputs


def without_output_padding(layer):
    """The same function. torch has no third derivative of a convolution with output_padding."""
    if "output_padding" not in layer.options:
        return layer.torchs
    options = dict(layer.options)
    padding, extra = options.pop("padding", 0), options.pop("output_padding")

    def function(x, weight, bias):
        whole = getattr(F, layer.name)(x, weight, **options)
        axes = x.dim() - 2
        return F.pad(whole, [-padding, extra - padding] * axes) + bias.view(-1, *[1] * axes)

    return function


def convolutions(device):
    for layer in LAYERS.values():
        yield layer.ours, without_output_padding(layer), randn(device, *layer.shapes)


def solvers(device):
    modules = torch_sgemm.linalg, torch.linalg
    a, b = positive_definite("covariance", 5, (2,)).to(device), *randn(device, (3, 5, 5))
    yield *(lambda a, module=module: module.cholesky_ex(a).L for module in modules), [a]
    for upper in (False, True):
        yield *both("cholesky", modules, upper=upper), [a]
        triangle = torch.linalg.cholesky(a, upper=upper)[:, None]
        for left, unit in itertools.product((False, True), repeat=2):
            options = {"upper": upper, "left": left, "unitriangular": unit}
            yield *both("solve_triangular", modules, **options), [triangle, b]


# With the kind of launch that each must come to.
REAL = {
    products: "product",
    groups: "groups",
    attentions: "attention",
    convolutions: "convolution",
    solvers: "substitute",
}
ALL = REAL | {complex_products: "product"}


def for_each_call(ops):
    """The test is given one function and its inputs at a time, and what it returns is compared."""
    cases = []
    for op in ops:
        # Without a rule of its own, vmap warns and loops.
        marks = [pytest.mark.filterwarnings("error:There is a performance drop")] * (op != groups)
        for route in ["lowered", "cuda", *["cpu"] * (ops[op] == "product")]:
            on_gpu = [pytest.mark.gpu] * (route == "cuda")
            cases.append(pytest.param(op, route, marks=marks + on_gpu, id=f"{op.__name__}-{route}"))

    def decorate(observe):
        @pytest.mark.parametrize(("op", "route"), cases)
        def test(op, route):
            if route == "cuda" and op in (attentions, convolutions, solvers):
                skip_unless_it_runs("attention" if op is attentions else op.__name__)
            torch.manual_seed(0)
            gpu = StandIn(leaf_order=2)
            with gpu if route == "lowered" else adjusted(take=True, leaf_order=2):
                for ours, torchs, inputs in op("cuda" if route == "cuda" else "cpu"):
                    expected = observe(torchs, [*map(precise, inputs)])
                    assert_near([*observe(ours, inputs)], [*expected])
            assert route != "lowered" or gpu.of_kind(ops[op])

        return test

    return decorate


def subsets(inputs):
    """Of their places: all but the empty one, or a choice of attention's."""
    if len(inputs) == 4:
        return [(0,), (1,), (2,), (3,), (0, 2), (2, 3), (0, 1, 2, 3)]
    places = range(len(inputs))
    return [some for count in places for some in itertools.combinations(places, count + 1)]


def leaves(inputs, places=None):
    return [x.detach().requires_grad_(not places or i in places) for i, x in enumerate(inputs)]


def direction(x):
    return x.detach().nan_to_num(neginf=1).cos()


def loss_of(function):
    return lambda *inputs: squares([function(*inputs)])


@for_each_call(ALL)
def test_three_orders_of_gradients(function, inputs):
    for places in subsets(inputs):
        yield derivatives(function, leaves(inputs, places), order=3)
    inputs = leaves(inputs)
    yield torch.autograd.grad(function(*inputs).sum().real, inputs)  # whose seed has no strides


@for_each_call(ALL)
def test_forward_mode_alone_and_over_backward(function, inputs):
    for places in subsets(inputs):
        with forward_ad.dual_level():
            duals = leaves(inputs)
            for i in places:
                duals[i] = forward_ad.make_dual(duals[i], direction(duals[i]))
            tangents = [forward_ad.unpack_dual(x).tangent for x in derivatives(function, duals, 1)]
        yield tangents


@for_each_call(REAL)
def test_jacobians_and_hessians(function, inputs):
    if all(x.numel() for x in inputs):
        every, loss = tuple(range(len(inputs))), loss_of(function)
        yield jvp(function, tuple(inputs), tuple(map(direction, inputs)))
        yield jacrev(function, every)(*inputs)
        yield jacfwd(function, every, randomness="same")(*inputs)
        yield jacfwd(grad(loss, every), every, randomness="same")(*inputs)
        yield jacrev(grad(loss, every[-1]), every)(*inputs)


@for_each_call({op: REAL[op] for op in (products, attentions)})
def test_vectorized_jacobians(function, inputs):
    if all(x.numel() for x in inputs):
        yield torch.autograd.functional.jacobian(function, tuple(inputs), vectorize=True)


@for_each_call(REAL)
def test_vmap_inside_and_outside_backward(function, inputs):
    gradients = grad(loss_of(function), tuple(range(len(inputs))))
    for places in subsets(inputs) if all(x.numel() for x in inputs) else ():
        stacks, dims = list(inputs), [None] * len(inputs)
        for i in places:
            dims[i] = (i + len(places) - 2) % (inputs[i].dim() + 1)
            stacks[i] = torch.stack([inputs[i], inputs[i] / 2, 1.5 * inputs[i]], dims[i])
        for mapped in (function, lambda *x: gradients(*x)[0]):
            yield derivatives(vmap(mapped, tuple(dims), randomness="same"), leaves(stacks), 1)
        yield vmap(gradients, tuple(dims), randomness="same")(*stacks)


@for_each_call(ALL)
def test_checkpoints_and_inference_mode(function, inputs):
    for reentrant in (False, True):
        tensors = leaves(inputs)
        squares([checkpoint(function, *tensors, use_reentrant=reentrant)]).backward()
        yield [x.grad for x in tensors]
    with torch.inference_mode():
        result = function(*(x.clone() for x in inputs))
    yield result
