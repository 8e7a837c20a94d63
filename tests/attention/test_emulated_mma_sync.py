"""What differs without wgmma, in the emulator: the products, the copies, and how sums truncate."""

import contextlib

import pytest
import torch

from tests.attention.checks import PADDED_SIZES, PLAIN, REPAIRED, ROUTES, check_inputs
from tests.emulator import Emulator
from tests.emulator.attention import EmulatedAttention
from torch_sgemm._tools.attention import HARD_INPUTS, Case
from torch_sgemm._tools.attention.references import math_backend
from torch_sgemm._tools.products.bias import slope

each = pytest.mark.parametrize
# Ada has the least shared memory, and adds as Ampere does. Blackwell adds as Hopper does.
both_sums = each("attention", ["ada", "blackwell"], indirect=True)


@pytest.fixture
def attention(request):
    with contextlib.closing(Emulator(gpu=getattr(request, "param", "ada"))) as emulator:
        yield EmulatedAttention(emulator)


def check(attention, *cases):
    check_inputs(((case, case.inputs()) for case in cases), attention)


@each("family", ROUTES)
@each("size", PADDED_SIZES)
def test_head_sizes(attention, size, family):
    check(attention, Case(20, 70, size - 3, size // 2, heads=1, family=family))


@each("size, family", [(32, REPAIRED), (128, "normal"), (256, PLAIN)])
def test_warpgroups_that_skip_steps_still_copy(attention, size, family):
    check(attention, Case(130, 70, size, 8, heads=2, key_heads=1, mask="causal", family=family))


@both_sums
@each("family", ["positive", "large_logits", "offset_in_v", "dense_sink_token", "large_offsets"])
def test_values_that_truncation_hurts(attention, family):
    check(attention, Case(40, 128, 64, heads=1, family=family))


@both_sums
@each("case", [Case(128, 128, 64, heads=1), Case(150, 20, 16, heads=1)], ids=str)
def test_normal_data_has_no_bias(attention, case):
    inputs = case.inputs()
    exact = math_backend(inputs, torch.float64)
    assert max(abs(slope(x, exact[name])) for name, x in inputs.run(attention).items()) < 1


@each("name", ["inf_or_nan", "one_huge_key"])
def test_hard_inputs(attention, name):
    check_inputs(enumerate(HARD_INPUTS[name]("cpu")), attention)


def test_tf32_parts_hold_the_largest_float_and_an_infinite_logit(attention):
    inputs = Case(20, 70, heads=1, backward=False).inputs()
    inputs.value[:, :, 3, 0] = torch.finfo(torch.float32).max
    inputs.query[..., 0].abs_()
    inputs.key[:, :, 5, 0] = -torch.inf
    check_inputs([("extremes", inputs)], attention)


def test_a_nan_whose_payload_tf32_would_cut_off_is_not_taken_for_inf(attention):
    inputs = Case(20, 70, heads=1, backward=False).inputs()
    inputs.query[..., 0] = -1
    inputs.key.view(torch.int32)[:, :, 5, 0] = 0x7F800001
    assert inputs.run(attention)["result"].isnan().all()


def test_short_heads_that_do_not_fit_are_tiled(attention):
    check(attention, Case(64, 64, 84, heads=1))
    assert not attention.plain_backward.isnan().any()


@each("attention", ["turing"], indirect=True)
def test_turing_runs_short_heads_and_decoding(attention):
    check(attention, Case(49, 49, 32), Case(2, 200, 128, heads=4, key_heads=2, backward=False))
