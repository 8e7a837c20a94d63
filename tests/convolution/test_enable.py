"""torch's own convolutions under enable()."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.convolution.routes import (
    LAYERS,
    Layer,
    assert_matches_float64,
    cudnn_tf32,
    lowered,
    on_convolution_routes,
    outcomes,
    strides_that_count,
)
from tests.support.backend import VOLTA, StandIn, adjusted
from tests.support.routes import assert_torchs_own_errors, launches_nothing, run_python
from tests.support.tensors import assert_near, channels_last, precise, randn, with_gradients
from torch_sgemm import enable
from torch_sgemm._tools.products.accuracy import torch_precision

pytestmark = [
    pytest.mark.usefixtures("switch", "one_thread"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
ALL_TAKEN = [{"": 1}] * 3


@pytest.fixture(autouse=True)
def taking_everything():
    torch.manual_seed(0)
    with adjusted(take=True), cudnn_tf32(False):
        yield


def step(layer, tensors, kernel="auto"):
    """The result and the gradients, and what became of each."""
    with enable(kernel) as counts:
        results = with_gradients(layer.torchs, *tensors)
    assert counts.taken == counts.passed_on == 0
    return results, outcomes(counts)


def assert_left_to_torch(reason, layer, tensors=None, kernel="auto", **options):
    tensors = tensors or layer.tensors()
    run = lowered(lambda: step(layer, tensors, kernel), **options)
    results, reasons = run.result
    assert not run.sums and not run.problems
    assert all(map(torch.equal, results, with_gradients(layer.torchs, *tensors)))
    assert [[reason in why for why in each] for each in reasons] == [[True]] * 3, reasons


@on_convolution_routes
@each_layer
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
def test_the_result_and_both_gradients_are_taken_in_torchs_layout(device, layer, arrange):
    tensors = layer.tensors(device, arrange)
    results, reasons = step(layer, tensors)
    assert reasons == ALL_TAKEN
    assert_near(results, with_gradients(layer.torchs, *map(precise, tensors)))
    for ours, torchs in zip(results, with_gradients(layer.torchs, *tensors), strict=True):
        assert strides_that_count(ours) == strides_that_count(torchs)


def test_the_report_names_each_sum_and_reason():
    layer = LAYERS["2d"]
    with enable() as counts, StandIn(take=iter([False, True, False]).__next__):
        with_gradients(layer.torchs, *layer.tensors())
    assert counts.report().splitlines() == [
        "convolution: 0 taken, 1 left to torch",
        "  1 because torch is faster with so few channels, or at these sizes",
        "convolution, input's gradient: 1 taken, 0 left to torch",
        "convolution, weight's gradient: 0 taken, 1 left to torch",
        "  1 because torch is faster with so few channels, or at these sizes",
    ]


@pytest.mark.parametrize("winner", range(3))
@pytest.mark.parametrize(
    ("name", "sums"),
    [("2d", ["output", "input", "weight"]), ("2d transposed", ["input", "output", "weight"])],
)
def test_each_sum_is_judged_by_itself(name, sums, winner):
    layer, answers = LAYERS[name], (index == winner for index in range(3))
    with enable(), StandIn(take=answers.__next__) as gpu:
        assert_matches_float64(layer, function=layer.torchs)
    assert gpu.sums == [sums[winner]]


def test_remembering_what_was_left_to_torch_changes_no_choice(monkeypatch):
    """The calls differ only a little. A back end that overrules a decision remembers nothing."""
    usual = {"size": [28, 28], "taps": [3, 3], "batch": 12, "channels": (96, 96), "padding": 1}
    changes = [{}, {"batch": 1}, {"channels": (3, 96)}, {"taps": [5, 5]}, {"transposed": True}]
    changes += [
        {"stride": 9},
        {"padding": 9},
        {"dilation": 2},
        {"dilation": 14},
        {"size": [56, 56], "taps": [5, 5], "batch": 4},
    ]
    layers = [Layer(**usual | change) for change in changes]
    calls = [
        (x, x.tensors("cpu", arrange)) for x in layers for arrange in (torch.clone, channels_last)
    ]
    estimated = dict.fromkeys(["take", "take_product", "span_images", "unfuse"])

    def choices(**overruled):
        with StandIn(kernels={"convolution": Mock()}, **estimated, **overruled):
            for searches in (False, True, False):
                monkeypatch.setattr(torch.backends.cudnn, "benchmark", searches)
                yield from (step(*call)[1] for call in calls)

    expected = list(choices(copy=False))
    assert {"" in sums[0] for sums in expected} == {False, True}
    assert expected[: len(calls)] != expected[len(calls) : 2 * len(calls)]
    assert list(choices()) == expected


def test_a_plain_product_is_taken_whatever_the_kernels_would_take():
    layer = Layer([4, 5], [1, 1], batch=1)
    run = lowered(lambda: step(layer, layer.tensors()), take=False)
    assert run.result[1] == ALL_TAKEN and len(run.problems) == 3


def test_a_plain_product_of_small_images_is_judged_once():
    layer, loses = Layer([2], [1], channels=(20, 24)), Mock(return_value=False)
    with enable():
        run = lowered(lambda: layer.torchs(*layer.tensors()), take=loses, span_images=loses)
    assert len(run.problems) == loses.call_count == 1


@on_convolution_routes
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("transposed", [False, True])
def test_of_a_large_depthwise_layer_only_the_weights_gradient_is_taken(device, arrange, transposed):
    options = {"channels": (1, 1), "groups": 32, "padding": 3, "transposed": transposed}
    layer = Layer([40, 40], [7, 7], batch=16, **options)
    tensors = layer.tensors(device, arrange)
    results, reasons = step(layer, tensors)
    assert reasons == [{"torch is faster on this depthwise sum": 1}] * 2 + [{"": 1}]
    assert_near(results, with_gradients(layer.torchs, *map(precise, tensors)))
    torchs = with_gradients(layer.torchs, *tensors)
    assert strides_that_count(results[2]) == strides_that_count(torchs[2])


def test_why_a_convolution_is_left_to_torch():
    layer = LAYERS["2d"]
    assert_left_to_torch("depthwise", Layer([5, 5], [3, 3], channels=(1, 2), groups=4))
    assert_left_to_torch("so few channels", layer, take=None)
    with cudnn_tf32(True):
        assert_left_to_torch("torch.backends.cudnn.allow_tf32 = False", layer)
    assert_left_to_torch("not float32", layer, list(map(precise, layer.tensors())))
    assert_left_to_torch("only kernel='auto'", layer, kernel="ieee")
    assert_left_to_torch("newer GPU", layer, device=VOLTA)
    assert_left_to_torch("a size is 0", Layer([5], [3], batch=0))
    assert_left_to_torch("no memory", layer, least_bytes=2048, scratch_cap=1024)
    assert_left_to_torch("no memory", layer, free_bytes=0)


@on_convolution_routes
def test_only_the_flag_of_cudnns_convolutions_counts(device):
    layer = LAYERS["2d"]
    with cudnn_tf32(True), torch_precision("tf32"):
        assert all("TF32" in why for (why,) in step(layer, layer.tensors(device))[1])
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        assert step(layer, layer.tensors(device))[1] == ALL_TAKEN


@on_convolution_routes
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_without_cudnn_the_flag_of_the_products_counts(device, layout, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    layer = LAYERS["2d"]
    tensors = [
        layout(x.detach()).requires_grad_() if x.dim() == 4 else x for x in layer.tensors(device)
    ]
    with cudnn_tf32(True):
        results, reasons = step(layer, tensors)
        expected = with_gradients(layer.torchs, *tensors)
        with torch_precision("tf32"):
            assert step(layer, tensors)[1] == [{"TF32 is allowed": 1}] * 3
    assert reasons == ALL_TAKEN and results[0].stride() == expected[0].stride()
    assert_near(results, expected)


def test_with_tf32_overridden_no_flag_counts(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    run_python("""
        import torch, torch_sgemm
        from tests.support.backend import StandIn

        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        x = torch.ones(2, 2, 3)
        with torch_sgemm.enable() as counts, StandIn():
            torch.conv1d(x, x), x[0] @ x[0].T
        assert counts.report().count("1 taken, 0 left") == 2, counts.report()
    """)


@on_convolution_routes
@launches_nothing
def test_autocast_is_torchs(device):
    layer = LAYERS["2d"]
    with torch.autocast(device, torch.bfloat16):
        results, reasons = step(layer, layer.tensors(device))
    assert results[0].dtype == torch.bfloat16 and reasons == [{"the dtype is not float32": 1}] * 3


def test_nothing_is_taken_once_it_is_off_or_on_other_devices():
    layer = LAYERS["2d"]
    with enable() as counts:
        assert layer.torchs(*layer.tensors("meta")).is_meta
        layer.torchs(*layer.tensors())
    assert outcomes(counts) == [{}] * 3
    assert not lowered(lambda: with_gradients(layer.torchs, *layer.tensors())).sums


def small_network(device):
    nn = torch.nn
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.Tanh(),
        nn.Conv2d(4, 6, 3, stride=2, groups=2, bias=False),
        nn.Tanh(),
        nn.Conv2d(6, 3, 1),
        nn.ConvTranspose2d(3, 2, 2, stride=2),
    ).to(device)


@on_convolution_routes
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_gradient_penalty(device, is_checkpointed):
    def gradients(model, x):
        y = checkpoint(model, x, use_reentrant=False) if is_checkpointed else model(x)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    model, (x,) = small_network(device), randn(device, (2, 2, 8, 8), grad=True)
    with enable() as counts:
        results = gradients(model, x)
    assert [list(each) for each in outcomes(counts)] == [[""]] * 3
    assert_near(results, gradients(model.cpu().double(), precise(x)))


@on_convolution_routes
def test_torch_func(device):
    layer = LAYERS["2d"]

    def transformed(x, weight, bias):
        loss = lambda weight, x: layer.torchs(x, weight, bias).square().sum()  # noqa: E731
        for_each_sample = torch.vmap(torch.func.grad(loss), (None, 0))(weight, x)
        return for_each_sample, torch.func.jvp(layer.torchs, (x, weight), (x.cos(), weight))[1]

    tensors = layer.tensors(device)
    with enable() as counts:
        results = transformed(*tensors)
    assert [list(each) for each in outcomes(counts)] == [[""], [], [""]]
    assert_near(results, transformed(*map(precise, tensors)))


@on_convolution_routes
def test_torchs_functions_for_one_gradient(device):
    def gradients(x, weight, grad):
        return (
            torch.nn.grad.conv2d_input(x.shape, weight, grad, stride=2),
            torch.nn.grad.conv2d_weight(x, weight.shape, grad, stride=2),
        )

    tensors = randn(device, (2, 3, 8, 8), (4, 3, 3, 3), (2, 4, 3, 3))
    with enable() as counts:
        results = gradients(*tensors)
    assert outcomes(counts) == [{}, {"": 1}, {"": 1}]
    assert_near(results, gradients(*map(precise, tensors)))


@on_convolution_routes
@launches_nothing
def test_bad_input_gets_torchs_own_error(device):
    x, weight, grad = randn(device, (2, 3, 8, 8), (4, 3, 3, 3), (2, 5, 6, 6))
    assert_torchs_own_errors(
        lambda: F.conv2d(x[:, :2], weight),
        lambda: F.conv1d(x[..., 0, :2], weight[..., 0]),
        lambda: F.conv2d(x, weight, weight),
        lambda: F.conv2d(x, weight.double()),
        lambda: F.conv2d(x, weight, stride=0),
        lambda: F.conv_transpose2d(x, weight[:3], output_padding=1),
        lambda: F.conv_transpose2d(x, weight[:3], padding=6),
        lambda: torch.nn.grad.conv2d_input(x.shape, weight, grad),
        lambda: torch.ops.aten.convolution_backward(  # output_padding, but not transposed
            grad[:, :4], x, weight, [4], [1, 1], [0, 0], [1, 1], False, [1, 1], 1, [True] * 3
        ),
    )
