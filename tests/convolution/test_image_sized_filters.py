"""torch's double backward filters the input by the output, which we run as a weight's sum."""

import itertools
from functools import partial

import pytest
import torch

from tests.convolution.routes import (
    ARRANGEMENTS,
    Layer,
    assert_matches_float64,
    cudnn_tf32,
    lowered,
    on_convolution_routes,
    outcomes,
    strides_that_count,
)
from tests.support.backend import adjusted
from tests.support.tensors import assert_near, channels_last, precise
from torch_sgemm import enable

pytestmark = pytest.mark.usefixtures("switch", "one_thread")


@pytest.fixture(autouse=True)
def taking_everything():
    torch.manual_seed(0)
    with adjusted(take=True), cudnn_tf32(False):
        yield


def sums_of_forward(layer, tensors):
    """Checks the result too."""
    with enable():
        run = lowered(lambda: layer.torchs(*tensors))
    assert_near([run.result], [layer.torchs(*map(precise, tensors))])
    assert strides_that_count(run.result) == strides_that_count(layer.torchs(*tensors)), layer
    return run.sums


def test_every_small_axis():
    found = set()
    for size, taps, stride, padding, dilation in itertools.product(
        range(1, 13), range(2, 11), [1, 2, 3], [0, 1, 2], [1, 2, 3]
    ):
        outputs = (size + 2 * padding - (taps - 1) * dilation - 1) // stride + 1
        if outputs > 0:
            layer = Layer(
                [size], [taps], batch=4, stride=stride, padding=padding, dilation=dilation
            )
            (found_sum,) = sums_of_forward(layer, layer.tensors()[:2])
            is_image_sized = min(taps, size / stride) > 2 * outputs
            assert found_sum == ("weight" if is_image_sized else "output"), layer
            found.add(found_sum)
    assert len(found) == 2


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_any_strides_and_axes(arrange):
    for layer in (
        Layer([9, 7], [4, 6], stride=(1, 2), padding=(0, 1), dilation=(2, 1), batch=4),
        Layer([3, 5, 4], [3, 3, 4], padding=(0, 0, 1), batch=1, channels=(4, 1)),
    ):
        assert sums_of_forward(layer, layer.tensors(arrange=arrange)[:2]) == ["weight"]


def test_a_bias_or_groups_keep_it_a_forward_sum():
    plain, grouped = Layer([8], [7]), Layer([8], [7], groups=2)
    assert sums_of_forward(plain, plain.tensors()) == ["output"]
    assert sums_of_forward(grouped, grouped.tensors()[:2]) == ["output"]


@on_convolution_routes
def test_its_gradients_by_name(device):
    layer = Layer([9, 8], [7, 8], padding=(0, 1))
    assert_matches_float64(layer, layer.tensors(device)[:2])


PENALIZED = [
    Layer([9, 8], [3, 3], padding=1),
    Layer([20, 22], [3, 2], stride=(2, 3), padding=(1, 0)),  # torch narrows away a tap
    Layer([17, 9], [3, 2], dilation=(2, 1), padding=(2, 0), groups=2),
    Layer([9, 9], [4, 4], stride=2, padding=1, transposed=True),
    Layer([30], [5], stride=2, dilation=2),
    Layer([5, 6, 5], [2, 3, 1]),
    Layer([4, 5], [1, 1]),
]


def gradients_of_penalty(layer, tensors):
    (slope,) = torch.autograd.grad(
        layer.torchs(*tensors).tanh().sum(), tensors[0], create_graph=True
    )
    return torch.autograd.grad(slope.square().sum(), tensors)


@on_convolution_routes
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("layer", PENALIZED, ids=str)
def test_a_gradient_penalty(device, layer, arrange):
    tensors = layer.tensors(device, arrange)
    with enable() as counts:
        results = gradients_of_penalty(layer, tensors)
    assert [list(each) for each in outcomes(counts)] == [[""]] * 3
    assert_near(results, gradients_of_penalty(layer, list(map(precise, tensors))))
    torchs = gradients_of_penalty(layer, tensors)
    assert [*map(strides_that_count, results)] == [*map(strides_that_count, torchs)]


@pytest.mark.parametrize("layer", PENALIZED[:-1], ids=str)
def test_a_penalty_takes_the_shortcut_for_each_group(layer):
    with enable():
        run = lowered(lambda: gradients_of_penalty(layer, layer.tensors()))
    assert run.sums.count("weight") == 1 + layer.options.get("groups", 1)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_penalty_through_every_small_axis(transposed):
    shortcuts = 0
    for size, taps, stride, padding, dilation in itertools.product(
        [16, 17, 18], [1, 2, 3], [1, 2, 3], [0, 1, 2], [1, 2]
    ):
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        layer = Layer([size], [taps], transposed=transposed, **options)
        tensors = layer.tensors()
        with enable():
            run = lowered(partial(gradients_of_penalty, layer, tensors))
        assert_near(run.result, gradients_of_penalty(layer, list(map(precise, tensors))))
        shortcuts += run.sums.count("weight") == 2
    assert shortcuts > 81  # of 162
