"""What reaches the kernels, the products or torch, for every small geometry."""

import contextlib
import itertools

import pytest
import torch
from torch.autograd.profiler import profile

from tests.convolution.routes import (
    ARRANGEMENTS,
    LAYERS,
    Layer,
    assert_matches_float64,
    cudnn_tf32,
    lowered,
)
from tests.support.backend import VOLTA, StandIn
from tests.support.routes import deterministic
from tests.support.tensors import assert_near, channels_last, precise, with_gradients

pytestmark = [
    pytest.mark.usefixtures("one_thread"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]
ALL_SUMS = ["input", "output", "weight"]


@pytest.fixture(autouse=True)
def new_tensors_hold_nan():
    """So an entry that nothing writes is wrong."""
    torch.manual_seed(0)
    with deterministic():
        yield


def plain_layers():
    for size, taps, stride, padding, dilation in itertools.product(
        [1, 2, 3, 4, 7], [1, 2, 3], [1, 2, 3], [0, 1, 2], [1, 2, 3]
    ):
        if size + 2 * padding > dilation * (taps - 1):
            yield Layer([size], [taps], stride=stride, padding=padding, dilation=dilation)


def transposed_layers():
    for size, taps, stride, padding, dilation, extra in itertools.product(
        [1, 2, 3], [1, 2, 3], [1, 2, 3], [0, 1, 2], [1, 2, 3], [0, 1, 2]
    ):
        length = (size - 1) * stride + dilation * (taps - 1) + 1 - 2 * padding + extra
        if extra < max(stride, dilation) and length > 0:
            options = {"stride": stride, "padding": padding, "dilation": dilation}
            yield Layer([size], [taps], transposed=True, output_padding=extra, **options)


def same_layers():
    for size, taps, dilation in itertools.product([1, 2, 5], [1, 2, 3, 4], [1, 2, 3]):
        yield Layer([size], [taps], padding="same", dilation=dilation)
    for taps in itertools.product([1, 2, 3], repeat=3):
        yield Layer([2, 3, 4], taps, padding="same", groups=2)


GEOMETRIES = [plain_layers, transposed_layers, same_layers]


@pytest.mark.parametrize("layers", GEOMETRIES)
def test_every_small_geometry(layers):
    for layer in layers():
        run = lowered(lambda layer=layer: assert_matches_float64(layer))
        assert len(run.sums) + len(run.problems) == 3, layer


@pytest.mark.parametrize("allows_tf32", [False, True])
@pytest.mark.parametrize("layers", GEOMETRIES)
def test_every_small_geometry_without_tensor_cores(layers, allows_tf32):
    with cudnn_tf32(allows_tf32):
        for layer in layers():
            run = lowered(lambda layer=layer: assert_matches_float64(layer), device=VOLTA)
            assert not run.sums and not run.problems


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("transposed", [False, True])
def test_a_gap_along_any_axis_is_filled(axis, transposed):
    stride = [3 if each == axis else 1 for each in range(3)]
    layer = Layer([5, 5, 5], [2, 2, 2], stride=stride, transposed=transposed)
    assert sorted(lowered(lambda: assert_matches_float64(layer)).sums) == ALL_SUMS


def test_nothing_is_filled_copied_or_padded_in_vain():
    for layer in [Layer([6, 6], [3, 3], padding=1, stride=2), LAYERS["same"]]:
        x, weight, bias = layer.tensors(arrange=lambda x: x.repeat_interleave(2, -1)[..., ::2])
        seed = torch.ones_like(layer.torchs(x, weight))
        with profile() as ops, StandIn() as stand_in:
            layer.ours(x, weight, bias).backward(seed)
        of_input, of_weight = stand_in.launches[1:]
        assert of_input.weight[0] == weight.data_ptr()
        assert stand_in.launches[0].input[0] == of_weight.input[0] == x.data_ptr()
        assert "aten::zero_" not in {op.name for op in ops.function_events}


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_every_small_filter_of_one_tap(arrange):
    for batch, groups, size, transposed, channels in itertools.product(
        [1, 2],
        [1, 2],
        [[1], [3], [1, 3], [3, 1], [2, 3], [2, 1, 3]],
        [False, True],
        [(2, 3), (1, 1)],
    ):
        options = {"transposed": transposed, "batch": batch, "groups": groups, "channels": channels}
        layer = Layer(size, [1] * len(size), **options)
        tensors = layer.tensors(arrange=arrange)
        with StandIn(take_depthwise=True) as run:
            assert_matches_float64(layer, tensors)
        assert len(run.sums) + len(run.problems) == 3, layer


@pytest.mark.parametrize(
    ("options", "arrangement", "left_to_the_kernels"),
    [
        ({}, "contiguous", []),
        ({"channels": (24, 24)}, "contiguous", ["weight"]),
        ({"channels": (170, 170)}, "contiguous", ALL_SUMS),
        ({"batch": 1}, "contiguous", []),
        ({"batch": 1, "groups": 2}, "contiguous", []),
        ({"groups": 2}, "contiguous", ALL_SUMS),
        ({}, "channels last", []),
        ({"groups": 2}, "channels last", []),
        ({"transposed": True}, "channels last", []),
        ({}, "cropped", ["output", "weight"]),
        ({"stride": 2}, "channels last", ALL_SUMS),
        ({"padding": 1}, "channels last", ALL_SUMS),
    ],
    ids=str,
)
def test_which_sums_of_one_tap_are_products(options, arrangement, left_to_the_kernels):
    layer = Layer([4, 5], [1, 1], **options)
    tensors = layer.tensors(arrange=ARRANGEMENTS[arrangement])

    def step():
        result = layer.ours(*tensors)
        return torch.autograd.grad(result, tensors, torch.ones_like(result))

    run = lowered(step)
    assert sorted(run.sums) == left_to_the_kernels
    assert len(run.problems) == 3 - len(left_to_the_kernels)


@pytest.mark.parametrize("transposed", [False, True])
def test_small_images_stay_products_where_the_kernels_would_lose(transposed):
    layer = Layer([2], [1], channels=(20, 24), transposed=transposed)
    assert lowered(lambda: assert_matches_float64(layer), span_images=False).sums == ["weight"]


def test_a_gradient_for_each_image_counts_against_the_cap():
    layer = Layer([30], [1], channels=(8, 8), batch=3)
    for cap, sums in [(2 * 3 * 8 * 8 * 4, []), (2 * 3 * 8 * 8 * 4 - 2, ["weight"])]:
        assert lowered(lambda: assert_matches_float64(layer), scratch_cap=cap).sums == sums


@contextlib.contextmanager
def tf32_of_torchs_kernels():
    """Lists, for each call that reaches one, whether cuDNN would have been allowed TF32."""
    allowed = []

    def watched(op, allows_tf32):
        def kernel(*arguments):
            allowed.append(allows_tf32(arguments))
            return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *arguments)

        return op, kernel, "CPU"

    aten, cudnn = torch.ops.aten, torch.backends.cudnn
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(*watched(aten._convolution.default, lambda arguments: arguments[-1]))
        library.impl(*watched(aten.convolution_backward.default, lambda _: cudnn.allow_tf32))
        yield allowed


@pytest.mark.parametrize("allows_tf32", [False, True])
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_without_room_for_workspace_torch_computes_it_without_tf32(layer, allows_tf32):
    tensors = layer.tensors(arrange=channels_last)
    with cudnn_tf32(allows_tf32), tf32_of_torchs_kernels() as allowed:
        run = lowered(
            lambda: with_gradients(layer.ours, *tensors), least_bytes=2048, scratch_cap=1024
        )
    assert not run.sums and allowed == [False] * (3 - len(run.problems))
    assert_near(run.result, with_gradients(layer.torchs, *map(precise, tensors)))


@pytest.mark.parametrize("channels", [(1, 1), (1, 2), (2, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_depthwise_filters_are_torchs_unless_forced(channels, transposed):
    layer = Layer([5, 6], [3, 3], channels=channels, groups=3, transposed=transposed, stride=2)
    assert not lowered(lambda: assert_matches_float64(layer)).sums
    assert (
        sorted(lowered(lambda: assert_matches_float64(layer), take_depthwise=True).sums) == ALL_SUMS
    )


def test_a_call_by_name_runs_the_kernels_however_slow():
    assert (
        sorted(lowered(lambda: assert_matches_float64(LAYERS["2d"]), take=False).sums) == ALL_SUMS
    )


@pytest.mark.parametrize(("wanting", "sums"), [(0, ["input"]), (1, ["weight"]), (2, [])])
def test_only_wanted_gradients_are_computed(wanting, sums):
    layer = LAYERS["2d"]
    tensors = [x.requires_grad_(index == wanting) for index, x in enumerate(layer.tensors())]
    assert lowered(lambda: assert_matches_float64(layer, tensors)).sums == ["output", *sums]
