"""Products and convolutions on GPUs without wgmma, in the emulator.

These are a sample of the other tests. `pytest --emulate ada` runs them all on such a GPU.
"""

import contextlib
import functools

import pytest
import torch

from tests.convolution import test_emulated as convolutions
from tests.emulator import Emulator
from tests.emulator.convolution import EmulatedConvolution
from tests.kernels import test_bias as biases
from tests.kernels import test_cuts as cuts
from tests.kernels import test_exactness as exactness
from tests.kernels import test_groups as groups
from tests.kernels import test_repair as repair
from tests.kernels import test_symmetry as symmetry
from tests.kernels.cases import IN_PLACE, Case, check, each_kind, fewest_and_most_slices, in_turn
from tests.kernels.test_activation import check_activated
from torch_sgemm._tools import convolution
from torch_sgemm._tools.products.bias import PROMISED, Family, bias, normal, sparse
from torch_sgemm._tools.products.families import FAMILIES

each = pytest.mark.parametrize
each_kernel = each("name", ["tf32x3", "fp16x3"])


@pytest.fixture(scope="module")
def emulated():
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda gpu: stack.enter_context(contextlib.closing(Emulator(gpu=gpu)))
        )


@pytest.fixture
def ada(emulated):
    return emulated("ada")


def test_it_adds_in_two_halves_and_keeps_a_bit_fewer(emulated):
    """Both sums round to 1 + 2^-23. The first needs the 25th bit, and the second one step."""
    a = torch.zeros(2, 8)
    a[:, 0] = 1
    a[0, 1:4], a[1, 3:5] = torch.tensor([0.5, 0.5, 1]) * 2.0**-24, 2.0**-24
    hopper, ada = (
        next(biases.products(emulated(gpu), "tf32x3", a, torch.ones(8, 1)))[:, 0].tolist()
        for gpu in ("hopper", "ada")
    )
    assert hopper == [1 + 2.0**-23] * 2 and ada == [1, 1]


def test_which_tiles_fit(emulated):
    tiles = {gpu: emulated(gpu).kernels()["fp16x3"] for gpu in ("ada", "turing")}
    assert tiles == {"ada": [(128, 128, 64, 1), (64, 128, 64, 1)], "turing": [(64, 128, 64, 1)]}


@each_kernel
@each("k", [1, 5, 33, 700])
def test_value_families(ada, name, k):
    cases = [Case(33, 35, k, family=family) for family in FAMILIES]
    assert check(ada, name, cases, in_turn(fewest_and_most_slices))


@each("gpu", ["ada", "turing", "blackwell"])
@each(
    "case",
    [
        Case(131, 260, 130, a="odd_offset", c="dense", d="odd_stride.T", alpha=3, beta=2),
        Case(131, 131, 70, c=IN_PLACE, beta=1, family="many_dwarfed", is_gram=True),
    ],
)
def test_every_kind_of_plan(emulated, gpu, case):
    assert check(emulated(gpu), "fp16x3", [case], each_kind)


def test_slices_that_share_a_split_b(ada):
    cuts.test_slices_of_the_last_wave_use_the_b_of_the_first(ada, "fp16x3", cuts.SHARING_B[0])


def test_an_activation(ada):
    case = Case(70, 131, 65, c="same_rows", beta=1, activation="gelu", family="few_dwarfed")
    check_activated(ada, "fp16x3", [case], each_kind)


@each("axis", ["rows", "depth"])
def test_groups(ada, axis):
    plans = groups.check(ada, axis, [3, 3, 140, 150], 160, family="few_dwarfed")
    assert "fp16x3" in {plan.kernel for plan in plans}


@each("rows", [64, 128])
@each("count", [1, 9])
def test_the_repair(ada, rows, count):
    tile = (rows, 128, 64, 1)
    repair.test_few_failures_and_many_give_one_chain_of_fmas(ada, "fp16x3", tile, count)


@each_kernel
@each("family", symmetry.FAMILIES)
def test_symmetry(ada, name, family):
    symmetry.test_a_gram_matrix_is_symmetric(ada, name, family)


def test_swapping_the_operands_changes_no_bit(ada):
    symmetry.test_every_tile_gives_the_same_bits_either_way_round(ada, "fp16x3", "normal")


@each_kernel
def test_exact_cases(ada, name):
    torch.manual_seed(0)
    exactness.test_ids_of_24_bits_are_selected(ada, name)
    exactness.test_selections_among_ordinary_rows_in_every_plan(ada, name, "aligned")
    for ranges in exactness.INTEGER_RANGES:
        exactness.test_integers_are_exact(ada, name, *ranges)
    for bits in range(1, 25):
        exactness.test_integers_of_every_width_at_any_place_along_k(ada, name, bits)


@each(
    ("gpu", "name"),
    [
        ("ada", "tf32x3"),
        ("ada", "fp16x3"),
        ("blackwell", "fp16x3"),
        ("blackwell from 7.5", "fp16x3"),
    ],
)
def test_bias(emulated, gpu, name):
    for family in PROMISED:
        biases.test_bias(emulated(gpu), name, family)
    for k in biases.SHORT_SUMS:
        biases.test_bias_of_short_sums(emulated(gpu), name, k)


@each("family", convolution.FAMILIES)
def test_each_family_of_convolutions(ada, family):
    convolutions.check(EmulatedConvolution(ada), convolutions.STRIDED.but(family=family, groups=1))


@each(
    ("gpu", "family"), [("ampere", "many_dwarfed"), ("ada", "normal"), ("turing", "many_dwarfed")]
)
def test_several_tiles_of_a_convolution(emulated, gpu, family):
    case = convolution.Case(3, 66, 131, (50,), filter=2, family=family)
    convolutions.check(EmulatedConvolution(emulated(gpu), sm_count=1), case)


@each("case", convolutions.LONG_SUMS, ids=str)
@each("gpu", ["ada", "blackwell from 7.5"])
def test_convolutions_do_not_shrink(emulated, gpu, case):
    if gpu != "ada" and case.in_channels == 8:  # chance moves the slope of 1024 weights by 0.1 u
        case = case.but(out_channels=512)
    for family in ("normal", "relu"):
        convolutions.test_results_do_not_shrink(EmulatedConvolution(emulated(gpu)), case, family)


@each("case", convolutions.SMALL_IMAGES, ids=str)
@each("family", ["normal", "relu"])
def test_convolutions_of_small_images_do_not_grow(ada, case, family):
    convolutions.test_results_do_not_shrink(EmulatedConvolution(ada), case, family)


@each("gpu", ["ada", "blackwell from 7.5"])
@each("density", [0.1, 0.25])
def test_bias_between_sparse_and_dense(emulated, gpu, density):
    a, b = Family(sparse(density), normal).operands(256, 256, 256, "cpu")
    result = next(biases.products(emulated(gpu), "fp16x3", a, b))
    assert abs(bias(result, a, b)) <= PROMISED["normal"].limit
