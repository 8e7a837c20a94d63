"""The kernel for a depthwise weight's gradient, in the emulator and on a GPU."""

import itertools
import math
import random

import pytest
import torch

from tests.convolution.checks import ours
from tests.emulator.convolution import EmulatedConvolution
from tests.support.output_checks import check_all, differing
from torch_sgemm._tools.convolution import FAMILIES, Case, Contract
from torch_sgemm._tools.layouts import OF_IMAGES

each = pytest.mark.parametrize
each_layout = each("layout", ["contiguous", "channels_last"])


def depthwise(batch, groups, size, taps, *, ins=1, outs=1, **options):
    return Case(batch, groups * ins, groups * outs, size, taps, groups=groups, **options)


# Each patch of taps, whole and ragged. Channels last, 16 filters or more lie across a warp's lanes.
CASES = [
    depthwise(3, 17, (9, 10), 3),
    depthwise(2, 35, (11, 5), 5, padding=2),
    depthwise(1, 16, (17, 9), 7, padding=3),
    depthwise(1, 2, (12, 13), (9, 11), padding=5),
    depthwise(2, 9, (20, 7), 7, stride=2, padding=3, outs=2),
    depthwise(2, 8, (19, 4), 3, dilation=2, padding=2, ins=3),
    depthwise(2, 18, (5, 6), 4, stride=2, transposed=True),
    depthwise(2, 3, (300,), 4, padding=3),
    depthwise(1, 20, (70,), 31, padding=15),
    depthwise(2, 16, (3, 9, 4), 3),
]


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def check(request):
    """Holds each case to the contract."""
    if request.param == "cuda":
        device, run = request.getfixturevalue("device"), ours
    else:
        device, kernels = "cpu", EmulatedConvolution(request.getfixturevalue("emulator"))

        def run(x):
            ends = (x.input, x.gradient) if x.geometry.transposed else (x.gradient, x.input)
            weight = torch.empty_like(x.weight)
            return {"dWeight": kernels.launch("weight", x.geometry.axes, *ends, weight)}

    def check(cases, change=lambda inputs: None):
        inputs = [(case, case.inputs(device)) for case in cases]
        for _, x in inputs:
            change(x)
        check_all(inputs, run, Contract)

    return check


@each_layout
def test_each_patch(check, layout):
    check(case.but(layout=layout) for case in CASES)


@each_layout
def test_each_family(check, layout):
    check(CASES[0].but(family=family, layout=layout) for family in FAMILIES)


def test_every_small_axis(check):
    sizes = itertools.product([1, 2, 9, 20], [1, 2, 5], [1, 2, 3], [0, 3], [1, 2, 3])
    cases = (
        depthwise(1, 2, (size, 2), (taps, 2), stride=(s, 1), padding=(p, 1), dilation=(d, 1))
        for size, taps, s, p, d in sizes
    )
    check(case for case in cases if min(case.result_shape) > 0)


def test_any_strides(check):
    rng, layouts = random.Random(0), [name for name in OF_IMAGES if name != "same_batch"]
    check(case.but(layout=tuple(rng.choices(layouts, k=3))) for case in CASES)


@each_layout
def test_an_input_that_a_tap_never_meets_does_not_spoil_it(check, layout):
    """The last strip has absent outputs, which would meet the last row under the first taps."""

    def change(inputs):
        inputs.input[:, :, -1] = math.inf

    check([depthwise(2, 16, (11, 4), 3, padding=0, layout=layout)], change)


@pytest.mark.gpu
@each_layout
@each("family", ["normal", "positive"])
def test_long_sums_are_right_and_repeatable(device, layout, family):
    for case in (depthwise(16, 40, (56, 56), 7, padding=3), depthwise(8, 24, (5000,), 31)):
        inputs = case.but(layout=layout, family=family).inputs(device)
        outputs = ours(inputs)
        assert not Contract(inputs).failures(outputs) and not differing(ours(inputs), outputs)
