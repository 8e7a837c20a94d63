"""The convolution kernels' own source in the emulator."""

import itertools
import math
import random

import pytest
import torch

from tests.emulator.convolution import EmulatedConvolution, Problem
from tests.emulator.mutants import mutant
from tests.support.output_checks import check_all, differing
from torch_sgemm._tools.convolution import FAMILIES, HARD_INPUTS, Case, Contract, random_case
from torch_sgemm._tools.products.bias import PROMISED, slope

each = pytest.mark.parametrize
SMALL = Case(2, 12, 10, (5, 6))
STRIDED = SMALL.but(stride=2, groups=2)
LONG_SUMS = [
    Case(1, 64, 64, (16, 16)),
    Case(1, 64, 64, (26, 26), stride=2),
    Case(1, 8, 64, (900,), 2),
]
# Many of their terms read padding.
SMALL_IMAGES = [
    Case(8, 64, 64, (4, 4)),
    Case(6, 32, 64, (8, 8), filter=4, stride=2),
    Case(2, 64, 64, (14, 14), stride=2),
]


@pytest.fixture
def kernels(emulator):
    return EmulatedConvolution(emulator)


def check(kernels, *cases):
    check_all(((case, case.inputs()) for case in cases), kernels.run, Contract)


@each("family", FAMILIES)
def test_each_family(kernels, family):
    """Strides fold in zero weights, which Inf and NaN must not meet."""
    check(kernels, STRIDED.but(family=family, groups=1), SMALL.but(family=family, transposed=True))


@each("name", HARD_INPUTS)
def test_hard_inputs(kernels, name):
    check_all(enumerate(HARD_INPUTS[name]("cpu")), kernels.run, Contract)


@each("family", ["normal", "few_dwarfed", "many_dwarfed"])
@each("layout", ["contiguous", "channels_last"])
def test_several_whole_and_ragged_tiles_for_each_block(emulator, layout, family):
    case = Case(3, 130, 131, (50,), filter=2, family=family, layout=layout)
    check(EmulatedConvolution(emulator, sm_count=1), case)


@each("family", ["normal", "in_channels_in_mixed_units"])
def test_weights_too_long_for_shared_memory(kernels, family):
    check(kernels, Case(1, 33, 2, (130,), filter=129, padding=0, family=family))


@each("family", ["normal", "few_dwarfed", "many_dwarfed"])
def test_the_weights_sums_in_slices(emulator, family):
    case = Case(5, 6, 4, (200,), filter=2, groups=2, family=family)
    check(EmulatedConvolution(emulator, sm_count=8), case)


def is_quick(case):
    points = case.batch * math.prod(max(axis.inputs, axis.outputs) for axis in case.axes)
    return (points + 128) * math.prod(case.weight_shape[2:]) * case.groups < 3000


def test_random_calls(emulator, pytestconfig):
    count = max(pytestconfig.getoption("convolution_cases") // 30, 1)
    quick = filter(is_quick, (random_case(seed, most_flops=1e6) for seed in range(10**9)))
    for _, case in zip(range(count), quick, strict=False):
        sm_count = random.Random(case.seed).choice([1, 2, 5, 132])
        check(EmulatedConvolution(emulator, sm_count=sm_count), case)


@each(
    "case",
    [
        Case(5, 4, 6, (70,)),
        Case(1, 6, 9, (30,), groups=3),
        Case(1, 3, 4, (900,), stride=2, dilation=3, padding=7),
        Case(1, 4, 3, (17, 20), filter=2, stride=(1, 3), transposed=True),
        Case(2, 70, 4, (70,), dilation=9, padding=9),
    ],
    ids=["images", "groups", "line", "transposed", "channels"],
)
def test_panels(emulator, case):
    whole = EmulatedConvolution(emulator)

    class InPanels(EmulatedConvolution):
        def launch(self, result, axes, output, input, weight, bias=None):
            problem = Problem.of(result, axes, input, weight)
            kernels = EmulatedConvolution(emulator, cap=whole.needs(problem)[0] - 1)
            return kernels.launch(result, axes, output, input, weight, bias)

    check(InPanels(emulator), case, case.but(family="one_inf"))


@each("case", [SMALL, STRIDED, STRIDED.but(transposed=True)], ids=str)
def test_small_integers_are_exact(kernels, case):
    inputs = case.but(family="small_integers").inputs()
    contract = Contract(inputs)
    for name, output in kernels.run(inputs).items():
        assert torch.equal(output.double(), contract.exact(name)), name


GEOMETRIES = [SMALL, STRIDED, STRIDED.but(transposed=True), SMALL.but(layout="channels_last")]


def assert_exact(kernels, inputs, *names):
    contract, outputs = Contract(inputs), kernels.run(inputs)
    for name in names:
        assert torch.equal(outputs[name].double(), contract.exact(name)), name


def keep_one_of_each(x, dim):
    """Leaves a single 1 for each index of `dim`."""
    rows = x.movedim(dim, 0).flatten(1)
    lone = (rows == rows.amax(1, keepdim=True)).float()
    x.movedim(dim, 0).copy_(lone.view(x.movedim(dim, 0).shape))


@each("case", GEOMETRIES[:2] + GEOMETRIES[3:], ids=str)
def test_a_dirac_filter_gives_every_bit_back(kernels, case):
    inputs = case.but(bias=False).inputs()
    keep_one_of_each(inputs.weight, 0)
    assert_exact(kernels, inputs, "result")


@each("case", GEOMETRIES, ids=str)
def test_an_impulse_reads_out_the_other_operand(kernels, case):
    inputs = case.but(bias=False).inputs()
    keep_one_of_each(inputs.input, 0)
    assert_exact(kernels, inputs, "result")
    inputs = case.but(bias=False).inputs()
    keep_one_of_each(inputs.gradient, 1)
    assert_exact(kernels, inputs, "dWeight")


@each("case", GEOMETRIES, ids=str)
@each(("large", "other"), [(2049, 2049), (2**23 + 1, 1), (70_001, 201)])
def test_integers_are_exact_up_to_2_to_the_24(kernels, case, large, other):
    inputs = case.but(bias=False).inputs().map(lambda x: x.sign() * (x.abs() > 1))
    inputs.input[0, 0, 2, 3], inputs.gradient[0, 0, 1, 1] = large, other
    inputs.weight[0, 0] = other
    assert_exact(kernels, inputs, "result", "dInput", "dWeight")


@each("stride", [1, 2, 3])
@each("change", [torch.Tensor.zero_, torch.Tensor.abs_, lambda x: x.mul_(100).round_()])
def test_values_outside_a_sum_change_none_of_its_bits(kernels, stride, change):
    case = Case(2, 40, 24, (61,), filter=5, padding=0, stride=stride)
    inputs = case.inputs()
    expected, kept = kernels.run(inputs), 8
    change(inputs.input[1]), change(inputs.input[..., (kept - 1) * stride + 5 :])
    change(inputs.gradient[1]), change(inputs.gradient[..., kept:]), change(inputs.weight[12:, 20:])
    outputs = kernels.run(inputs)
    for name, part in [
        ("result", (0, slice(12), slice(kept))),
        ("dInput", (0, slice(20), slice(kept * stride))),
    ]:
        assert torch.equal(outputs[name][part], expected[name][part]), name

    inputs = case.inputs()
    change(inputs.input[:, 20:]), change(inputs.gradient[:, 12:])
    assert torch.equal(kernels.run(inputs)["dWeight"][:12, :20], expected["dWeight"][:12, :20])


def test_a_nan_leaves_the_other_images_exact(kernels):
    inputs = SMALL.but(bias=False).inputs().map(lambda x: (100 * x).round())
    exact = Contract(inputs).exact("result")
    inputs.input.view(torch.int32)[0, 0, 0, 0] = 0x7FFFFFFF  # the NaN that a GPU makes
    assert torch.equal(kernels.run(inputs)["result"][1].double(), exact[1])


@each("spared", list(itertools.product(range(2), range(7))), ids=str)
def test_the_repair_goes_on_while_one_result_is_a_number(kernels, spared):
    """It ends early on a tile of NaN. Here the first terms make NaN of all results but one."""
    inputs = Case(2, 70, 9, (8,), filter=2, padding=0).inputs()
    image, pixel = spared
    inputs.input[:, 0] = inputs.weight[1:, 0] = math.nan
    inputs.input[image, 0, pixel : pixel + 2] = 1
    check_all([(spared, inputs)], kernels.run, Contract)


@each("count", range(1, 19))
def test_the_repair_of_each_count_of_results(kernels, count):
    """Up to 16 in a tile are repaired one by one."""
    inputs = Case(1, 35, 20, (3,), padding=0).inputs()
    inputs.input[0, 0, 0] = 2.0**40
    inputs.weight[:count, 0, 0] = 0
    check_all([(count, inputs)], kernels.run, Contract)


def test_the_layout_changes_no_bit(kernels):
    expected = kernels.run(STRIDED.inputs())
    for layout in ("channels_last", "every_other"):
        assert differing(kernels.run(STRIDED.but(layout=layout).inputs()), expected) == []


@each("case", LONG_SUMS + SMALL_IMAGES, ids=str)
@each("family", ["normal", "relu"])
def test_results_do_not_shrink(kernels, case, family):
    """Only the input is sparse: as in a product, the limit is not for two sparse operands."""
    inputs = case.but(bias=False).inputs().but(input=case.but(family=family).inputs().input)
    contract = Contract(inputs)
    slopes = {name: slope(x, contract.exact(name)) for name, x in kernels.run(inputs).items()}
    assert max(map(abs, slopes.values())) <= PROMISED["normal"].limit, slopes


@each(
    ("source", "changed", "without_guard", "spoilt"),
    [
        ("multiply.cu", "store.cuh", (r"= is_certified\(.*", "= true;"), {"result", "dInput"}),
        ("sum_slices.cu", "sum_slices.cu", (r"floor <= 0", "true"), {"dWeight"}),
    ],
)
def test_the_contract_fails_without_the_guard(tmp_path, source, changed, without_guard, spoilt):
    with mutant(tmp_path, f"conv/{source}", f"conv/{changed}", *without_guard) as faulty:
        for family in ("few_dwarfed", "many_dwarfed"):
            inputs = SMALL.but(family=family).inputs()
            outputs = EmulatedConvolution(faulty).run(inputs)
            assert Contract(inputs).failures(outputs).keys() == spoilt


def test_a_tiny_image_is_not_corrected_as_a_long_sum(kernels):
    inputs = Case(1, 64, 64, (2, 2), bias=False, family="positive").inputs()
    assert abs(slope(kernels.run(inputs)["dWeight"], Contract(inputs).exact("dWeight"))) < 1
