"""The contract on hard values and random geometries, exact results, and the bias."""

import pytest
import torch

import torch_sgemm
from tests.convolution.checks import GEOMETRIES, check, check_inputs, ours
from tests.kernels.machines import KERNELS
from torch_sgemm._tools.convolution import FAMILIES, HARD_INPUTS, Case, Contract, random_case
from torch_sgemm._tools.products.bias import PROMISED, slope

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Using padding='same'")]
each_geometry = pytest.mark.parametrize("case", GEOMETRIES.values(), ids=GEOMETRIES)
SHARDS = 15
MOST_BIAS = PROMISED["normal"].limit


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(device, family):
    check((case.but(family=family) for case in GEOMETRIES.values()), device)


@pytest.mark.parametrize("name", HARD_INPUTS)
def test_hard_inputs(device, name):
    check_inputs(enumerate(HARD_INPUTS[name](device)))


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_geometries(device, shard, pytestconfig):
    count = max(pytestconfig.getoption("convolution_cases"), SHARDS)
    check(map(random_case, range(shard, count, SHARDS)), device)


@pytest.mark.parametrize("family", ["normal", "positive", "many_dwarfed"])
def test_long_sums(device, family):
    many_pixels, many_channels = Case(32, 40, 40, (56, 56)), Case(2, 2048, 1024, (7, 7))
    check((case.but(family=family) for case in (many_pixels, many_channels)), device)


@each_geometry
def test_small_integers_are_exact(device, case):
    inputs = case.but(family="small_integers").inputs(device)
    contract = Contract(inputs)
    for name, output in ours(inputs).items():
        assert torch.equal(output.double(), contract.exact(name)), name


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("taps", [1, 3])
def test_the_identity_filter_is_exact(device, taps, layout):
    case = Case(3, 72, 72, (19, 21), taps, padding=taps // 2, bias=False, layout=layout)
    inputs = case.inputs(device)
    torch.nn.init.dirac_(inputs.weight)
    outputs = ours(inputs)
    assert torch.equal(outputs["result"], inputs.input)
    assert torch.equal(outputs["dInput"], inputs.gradient)


# Each output has over 40,000 entries, so that chance moves its slope far less than the limit.
each_wide_layer = pytest.mark.parametrize(
    "case",
    [
        Case(8, 128, 128, (28, 28), bias=False),
        Case(8, 128, 256, (28, 28), stride=2, bias=False),
        Case(8, 256, 256, (28, 28), filter=1, padding=0, bias=False),
        Case(8, 192, 192, (28, 28), groups=8, bias=False),  # short chunks lose less
    ],
    ids=["3 x 3", "strided", "1 x 1", "24 channels"],
)


def slopes_of(inputs):
    contract = Contract(inputs)
    return {name: slope(x, contract.exact(name)) for name, x in ours(inputs).items()}


@each_wide_layer
def test_results_do_not_shrink(device, case):
    normal, relu = case.inputs(device), case.but(family="relu").inputs(device)
    calls = {
        "normal": normal,
        "ReLU before": normal.but(input=relu.input),
        "ReLU after": normal.but(gradient=relu.gradient),
    }
    slopes = {(label, name): x for label in calls for name, x in slopes_of(calls[label]).items()}
    assert {key: x for key, x in slopes.items() if abs(x) > MOST_BIAS} == {}


@each_wide_layer
def test_a_relu_on_both_sides_adds_no_bias(device, case, request):
    normal, relu = case.inputs(device), case.but(family="relu").inputs(device)
    operands = relu.gradient.flatten(2), relu.input.flatten(2).mT
    if case.filter == 1 and KERNELS[torch_sgemm.explain(*operands).kernel].uses_tensor_cores:
        reason = "this is a product, whose correction is too large where both operands are sparse"
        request.applymarker(pytest.mark.xfail(raises=AssertionError, strict=True, reason=reason))
    slopes = slopes_of(normal.but(input=relu.input, gradient=relu.gradient))
    assert {name: x for name, x in slopes.items() if abs(x) > MOST_BIAS} == {}
