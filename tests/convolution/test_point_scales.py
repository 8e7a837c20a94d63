"""Images whose points get their own scales, in the emulator and on the GPU."""

import itertools

import pytest
import torch

import torch_sgemm
from tests.emulator.convolution import EmulatedConvolution
from tests.emulator.mutants import mutant
from tests.support.gpu_room import skip_unless_it_runs
from tests.support.output_checks import check_all
from torch_sgemm._tools.convolution import FAMILIES, Case, Contract

each = pytest.mark.parametrize
CASE = Case(2, 64, 32, (5, 9))


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    if request.param == "emulator":
        return EmulatedConvolution(request.getfixturevalue("emulator"), sm_count=2).run
    skip_unless_it_runs("convolutions")

    def on_gpu(inputs):
        function = getattr(torch_sgemm, inputs.geometry.function_name)
        return inputs.run(lambda *xs, **how: function(*(x.cuda() for x in xs), **how).cpu())

    return on_gpu


def decaying(case, top=0, bottom=-100):
    """The first image falls from 2^top to 2^bottom, with jumps between neighbours."""
    inputs = case.inputs()
    draw = torch.Generator().manual_seed(0)
    for x in (inputs.input[0], inputs.gradient[0]):
        exponents = torch.linspace(top, bottom, x[0].numel()).view(x[0].shape)
        x.copy_(
            x.double() * 2.0 ** (exponents - 9 * torch.rand(x[0].shape, generator=draw)).double()
        )
    return inputs


@each("family", FAMILIES)
def test_each_family(run, family):
    check_all([(family, decaying(CASE.but(family=family)))], run, Contract)


@each(("channels", "taps"), list(itertools.product([31, 32, 33, 64, 65, 96], [1, 2, 3, 4])))
def test_each_count_of_blocks_and_shifts(run, channels, taps):
    case = Case(2, channels, channels, (37,), filter=taps, padding=1)
    check_all([(case, decaying(case))], run, Contract)


@each(
    "case",
    [
        CASE.but(stride=2),
        CASE.but(stride=2, transposed=True),
        CASE.but(groups=2, out_channels=64, layout="channels_last"),
        Case(3, 32, 130, (150,), dilation=3),
        Case(1, 32, 32, (3, 4, 5)),
    ],
    ids=str,
)
def test_geometries(run, case):
    check_all([(case, decaying(case))], run, Contract)


@each("weights", [2.0**-120, 1, 2.0**100])
@each(("top", "bottom"), [(0, -160), (120, -150), (120, 60), (-100, -150)])
def test_the_whole_range_of_float32(run, top, bottom, weights):
    inputs = decaying(CASE.but(bias=False), top, bottom)
    inputs.weight.mul_(weights if top < 100 else min(weights, 2.0**-4))
    inputs.gradient.clamp_(-1, 1)
    check_all([(top, inputs)], run, Contract)


@each("jump", [30, 60, 100, 140, 170, 240])
def test_a_huge_neighbour_that_meets_only_zero_weights(run, jump):
    inputs = Case(1, 32, 8, (40,), bias=False).inputs()
    inputs.input.mul_(2.0**-120)[..., ::8] *= 2.0 ** (jump / 2)
    inputs.input[..., ::8] *= 2.0 ** (jump / 2)
    inputs.weight[..., 0] = 0
    inputs.gradient.mul_(2.0**-9)
    check_all([(jump, inputs)], run, Contract)


def test_a_dirac_filter_gives_every_bit_back(run):
    inputs = decaying(Case(2, 32, 32, (5, 9), bias=False))
    torch.nn.init.dirac_(inputs.weight)
    assert torch.equal(run(inputs)["result"], inputs.input)


def test_a_decay_needs_hardly_any_repair(tmp_path):
    without_repair = r"if \(tiles.failures.*\) continue;", "continue;"
    with mutant(tmp_path, "conv/repair.cu", "conv/repair.cu", *without_repair) as faulty:
        outputs = EmulatedConvolution(faulty).run(decaying(CASE, bottom=-130))
    for name, output in outputs.items():
        assert output.isnan().float().mean() < 0.002, name
