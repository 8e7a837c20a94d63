"""What holds for every function of ours, whatever enable() says."""

import functools

import pytest
import torch

import torch_sgemm
from tests.plan.gpus import TURING
from tests.support.backend import StandIn, invented_hopper
from tests.support.routes import on_our_routes
from tests.support.tensors import assert_near, randn, with_gradients


def in_groups(a, b):
    return torch_sgemm.grouped_mm(a, b, offs=torch.tensor([1, 4], dtype=torch.int32))


def factor(x):
    return torch_sgemm.linalg.cholesky(torch_sgemm.mm(x, x.T) + torch.eye(5, device=x.device))


attend = functools.partial(
    torch_sgemm.scaled_dot_product_attention, is_causal=True, enable_gqa=True
)
convolve = functools.partial(torch_sgemm.conv2d, stride=(2, 1), dilation=(1, 2), groups=2)

# By the kind of launch that each must come to.
CALLS = {
    "product": (torch_sgemm.baddbmm, [(3,), (2, 4, 5), (2, 5, 3)]),
    "groups": (in_groups, [(4, 5), (2, 5, 3)]),
    "attention": (attend, [(2, 4, 9, 8), (2, 2, 9, 8), (2, 2, 9, 8)]),
    "convolution": (convolve, [(2, 4, 7, 6), (6, 2, 3, 2), (6,)]),
    "factor": (factor, [(5, 5)]),
}
each_call = pytest.mark.parametrize("kind", CALLS)


@each_call
def test_it_is_ours_and_is_not_counted(kind):
    function, shapes = CALLS[kind]
    with StandIn() as gpu, torch_sgemm.enable() as counts:
        with_gradients(function, *randn("cpu", *shapes, grad=True))
    assert gpu.of_kind(kind) and not counts._counts()


def test_nor_are_the_products_of_groups_that_run_one_by_one():
    slow = invented_hopper(tensor_ratio=1, has_wgmma=False)
    with StandIn(slow) as gpu, torch_sgemm.enable() as counts:
        in_groups(*randn("cpu", (4, 5), (2, 5, 3)))
    assert len(gpu.problems) == 2 and not counts._counts()


def test_nor_is_a_convolution_that_torch_computes_for_it():
    with StandIn() as gpu, torch_sgemm.enable() as counts:
        with_gradients(convolve, *randn("cpu", (2, 2, 7, 6), (2, 1, 3, 2), grad=True))
    assert not gpu.launches and not counts._counts()


@on_our_routes
@each_call
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_autograd(device, kind):
    function, shapes = CALLS[kind]
    inputs = randn(device, *shapes, grad=True)
    loss = function(*inputs).square().sum()
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_near([x.grad for x in inputs], expected)


@on_our_routes
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w, chosen: torch_sgemm.conv1d(x[chosen], w), [(6, 2, 5), (3, 2, 2)]),
        (
            lambda q, k, chosen: torch_sgemm.scaled_dot_product_attention(
                q, *[k[:, :, chosen]] * 2
            ),
            [(2, 2, 5, 4), (2, 2, 6, 4)],
        ),
    ],
    ids=["images", "keys"],
)
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_size_that_depends_on_data_may_be_zero(device, function, shapes):
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for count in [3, 0]:
        inputs = *randn(device, *shapes, grad=True), torch.arange(6, device=device) < count
        assert_near(with_gradients(compiled, *inputs), with_gradients(function, *inputs))


@pytest.mark.usefixtures("fresh_compiler")
def test_so_may_attentions_lengths_on_a_gpu_without_its_tiled_kernels():
    def function(x, chosen):
        return attend(x[:, :, chosen], *[x[:, :2, chosen]] * 2)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for count in [3, 1, 0]:
        inputs = *randn("cpu", (2, 4, 6, 8), grad=True), torch.arange(6) < count
        expected = with_gradients(function, *inputs)
        with StandIn(TURING) as gpu:
            assert_near(with_gradients(compiled, *inputs), expected)
        assert gpu.problems or not count
