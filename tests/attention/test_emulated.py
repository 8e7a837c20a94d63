"""The attention kernels' own source in the emulator, which also shows the guard's verdicts."""

import itertools
import math

import numpy as np
import pytest
import torch

from tests.attention.checks import PADDED_SIZES, PLAIN, REPAIRED, ROUTES, check_inputs
from tests.emulator.attention import EmulatedAttention
from tests.emulator.mutants import mutant
from tests.support.output_checks import differing
from torch_sgemm._tools.attention import FAMILIES, HARD_INPUTS, LAYOUTS, MASKS, Case, Contract
from torch_sgemm._tools.attention.references import math_backend
from torch_sgemm._tools.products.accuracy import UNIT_ROUNDOFF
from torch_sgemm._tools.products.bias import slope

each = pytest.mark.parametrize
both_routes = each("family", ["normal", PLAIN])
all_routes = each("family", ROUTES)
SMALL = Case(heads=1)


@pytest.fixture
def attention(emulator):
    return EmulatedAttention(emulator)


def check(attention, *cases):
    check_inputs(((case, case.inputs()) for case in cases), attention)


@each("family", FAMILIES)
def test_values(attention, family):
    case = Case(40, 70, family=family)
    check(attention, case, case.but(keys=50), case.but(queries=3, backward=False))


@each("name", [name for name in HARD_INPUTS if "384" not in name])
def test_hard_inputs(attention, name):
    check_inputs(enumerate(HARD_INPUTS[name]("cpu")), attention)


@all_routes
@each("size", PADDED_SIZES)
def test_head_sizes(attention, size, family):
    case = Case(70, 130, size - 3, size // 2, heads=1, family=family)
    check(attention, case, case.but(queries=2, size=size, backward=False))


@each("size", [128, 256])
def test_long_positive_sums_that_then_cancel(attention, size):
    check(attention, Case(64, 128, size, heads=1, family="positive"))


@both_routes
@each("mask", MASKS)
def test_masks(attention, mask, family):
    few = Case(2, 70, batch=2, heads=4, key_heads=2, mask=mask, family=family, backward=False)
    short = Case(19, 42, batch=2, mask=mask, family=family)
    check(attention, SMALL.but(mask=mask, family=family), few, short)


@both_routes
@each("mask", ["padding", "window", "shared_bias", "key_bias", "query_bias"])
def test_masks_that_are_shared_enough_to_be_copied(attention, mask, family):
    check(attention, Case(70, 66, 8, batch=2, heads=2, mask=mask, family=family))


@each("size", [32, 128])
@each("mask", ["causal", "window", "bias"])
def test_many_tiles_and_grouped_queries(attention, size, mask):
    """Neighbouring warpgroups then need different tiles, and the rings go round."""
    check(attention, Case(200, 135, size, heads=2, key_heads=1, mask=mask, family=PLAIN))


@each("size", [32, 128])
def test_repairs_over_many_tiles_and_grouped_queries(attention, size):
    check(attention, Case(135, 135, size, heads=2, key_heads=1, mask="causal", family=REPAIRED))


@each("keys", range(1, 65, 7))
def test_short_heads(attention, keys):
    sizes = itertools.cycle([(32, 32), (3, 50), (40, 7)])
    check(attention, *(Case(n, keys, *next(sizes), mask="bias") for n in (1, 16, 17, 49, 64)))


@each(
    "case",
    [
        Case(16, 16, 224, family="logits_under_minus_100"),
        Case(8, 33, 224, heads=4, family="logits_under_minus_100"),
        Case(16, 16, 224, heads=4, key_heads=2, family="offset_in_k_and_units_in_backward"),
    ],
    ids=["short", "short with more keys", "plain"],
)
def test_large_logits_of_wide_heads_in_plain_float32(attention, case):
    """One chain of FMAs through all the channels would err by over 400 u."""
    inputs = case.inputs()
    errors = Contract(inputs).normwise_errors(inputs.run(attention))
    assert max(errors.values()) < 320 * UNIT_ROUNDOFF


@each("keys", [5, 40])
def test_short_heads_of_every_size(attention, keys):
    """Their channels go by eights and by fours."""
    check(attention, *(Case(9, keys, size, 21 - size, heads=1) for size in range(1, 21)))


@each("name", ["dQ", "dK", "dV", "dMask"])
def test_short_heads_with_one_gradient(attention, name):
    inputs = Case(20, 30, mask="bias").inputs()
    arguments = {
        key: x.clone().requires_grad_(key == name) for key, x in inputs.differentiated().items()
    }
    attention(*arguments.values()).backward(inputs.gradient)
    assert Contract(inputs).failures({name: arguments[name].grad}) == {}


def test_more_steps_than_a_warp_looks_at(attention):
    case = Case(30, 33 * 64 + 1, 8, heads=1, mask="window", family=PLAIN)
    check(attention, case, case.but(queries=case.keys, keys=30))


def test_sections_of_heads_under_a_long_mask(attention):
    case = Case(16 * 64, 20, 8, heads=3, mask="boolean", family=PLAIN)
    check(attention, case, case.but(queries=20, keys=16 * 64))


def test_sections_of_causal_heads(attention):
    check(attention, Case(66, 20, 8, batch=3, heads=7, mask="causal", family=PLAIN))


@each("layout", LAYOUTS)
def test_layouts(attention, layout):
    case = Case(64, 68, 8, mask="slopes", layouts=(layout,) * 4, mask_layout=layout)
    check(attention, case, case.but(keys=12), case.but(queries=3, backward=False))


@each("mask", ["none", "causal"])
def test_every_few_queries_and_groups(attention, mask):
    case = Case(keys=70, size=8, key_heads=1, mask=mask, backward=False)
    check(
        attention, *(case.but(queries=n, heads=heads) for n in range(1, 11) for heads in (1, 2, 3))
    )
    assert not attention.plain_forward.isnan().any()  # the last had too many


@all_routes
def test_dropout_uses_one_mask_in_every_pass(attention, family):
    inputs = Case(family=family).inputs().but(dropout_p=0.3)
    inputs.run(attention)
    kept = attention.kept
    assert abs(kept.float().mean() - 0.7) < 0.02 and not torch.equal(kept[0, 0], kept[0, 1])
    check_inputs([("dropout", inputs.but(kept=kept))], attention)


def torchs_mask(seed, offset, shape, p):
    """cuRAND's Philox4x32-10, a number for each weight in row-major order."""
    index = np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(offset)
    x, low = [index >> 2 & 0xFFFFFFFF, index >> 34, 0 * index, 0 * index], 0xFFFFFFFF
    for turn in range(10):
        keys = (seed + turn * 0x9E3779B9) & low, ((seed >> 32) + turn * 0xBB67AE85) & low
        first, second = x[0] * 0xD2511F53, x[2] * 0xCD9E8D57
        x = [second >> 32 ^ x[1] ^ keys[0], second & low, first >> 32 ^ x[3] ^ keys[1], first & low]
    numbers = np.choose((index % 4).astype(int), x).astype(np.float32)
    return torch.tensor(numbers * np.float32(2**-32) + np.float32(2**-33) > np.float32(p)).view(
        shape
    )


@each("keys", [1, 64, 65, 66, 67, 100])
def test_dropout_draws_torchs_mask_for_rows_of_any_length(emulator, keys):
    seed, offset = 0x123456789ABC, 2**34 - 400
    inputs = Case(67, keys, 8, batch=2).inputs().but(dropout_p=0.3)
    kept = torchs_mask(seed, offset, inputs.scores_shape, 0.3)
    attention = EmulatedAttention(emulator, seed, offset)
    check_inputs([(keys, inputs.but(kept=kept))], attention)
    assert torch.equal(attention.kept, kept)


@each("case", [SMALL, Case(33, 20), Case(64, 64), SMALL.but(family=PLAIN)], ids=str)
def test_forward_keeps_torchs_padded_log_sum_exp(attention, case):
    inputs = case.inputs()
    mask = torch.zeros(inputs.scores_shape[2:])
    mask[1], mask[2] = -torch.inf, torch.finfo(torch.float32).min
    inputs.but(mask=mask).run(attention)
    expected = (inputs.query.double() @ inputs.key.double().mT * inputs.logit_scale).logsumexp(3)
    expected[:, :, 1:3] = 0
    padded = torch.nn.functional.pad(expected, (0, -case.queries % 32), value=math.inf)
    torch.testing.assert_close(attention.log_sums[..., 0].double(), padded, rtol=0, atol=1e-6)


@all_routes
@each("error", [1e-5, 0.5, math.inf])
def test_backward_mends_a_coarse_log_sum_exp(attention, family, error):
    """Another forward pass may have found other logits. torch leaves 0 for some rows."""
    inputs = Case(family=family, mask="bias").inputs()

    def with_other_log_sums(*arguments, **options):
        result = attention(*arguments, **options)
        attention.log_sums[:, :, ::3].add_(error).nan_to_num_(posinf=0)
        return result

    check_inputs([(error, inputs)], with_other_log_sums)


@each("case", [Case(256, 256, 64, mask="causal"), Case(128, 192, 128), Case(300, 20, 32)], ids=str)
def test_normal_data_has_no_bias(attention, case):
    inputs = case.inputs()
    exact = math_backend(inputs, torch.float64)
    assert max(abs(slope(x, exact[name])) for name, x in inputs.run(attention).items()) < 1


def test_a_lone_key_gives_its_value_back(attention):
    inputs = Case(70, 70, heads=1).inputs()
    inputs = inputs.but(value=(100 * inputs.value).round(), mask=torch.eye(70, dtype=torch.bool))
    assert torch.equal(inputs.run(attention)["result"], inputs.value)


def test_hidden_tiles_are_never_multiplied(attention):
    """A weight of zero would spread the NaN."""
    inputs = Case(70, 192, heads=1, family=PLAIN).inputs()
    inputs = inputs.but(mask=(torch.arange(192) // 64 != 1).expand(1, 1, 70, 192))
    expected = inputs.run(attention)
    inputs.value[:, :, 100] = math.nan
    assert differing(inputs.run(attention), expected) == []


@each(
    "family, forward, backward",
    [
        ("normal", [0, 0], [0, 0]),
        ("zeros", [0, 0], [0, 0]),
        ("tiny_gradient", [0, 0], [0, 0]),
        ("token_sizes_in_v", [0, 0], [0, 0]),
        ("dense_sink_token", [0, 0], [0, 0]),
        ("faint_channels", [0, 0], [0, 0]),
        ("units_in_gradient", [0, 0], [0, 0]),
        ("units_in_v_and_gradient", [0, 0], [1, 1]),
        ("units_in_one_head", [0, 1], [0, 1]),
    ],
)
def test_the_guard_refuses_only_what_it_must(attention, family, forward, backward):
    Case(30, 70, family=family).inputs().run(attention)
    assert attention.plain_forward[0].tolist() == forward
    assert attention.plain_backward[0].tolist() == backward


@each("size", [32, 128])
@each("keys", [2, 5])
def test_a_head_that_only_backward_refuses(attention, keys, size):
    """With G . out from the halves' result, dQ is 10 to 40 times over its limit."""
    check(attention, Case(170, keys, size, family="offset_in_k_and_units_in_backward"))
    assert attention.plain_backward.all() and not attention.plain_forward.any()


def chance_faint_entries_in_last_lone_tokens():
    inputs = Case(65, 65, heads=1).inputs()
    inputs.value[:, :, 64, 3] = inputs.gradient[:, :, 64, 7] = 1e-7
    return inputs


def whole_tokens_and_channels_of_zeros():
    inputs = Case(40, 70, 20, heads=1).inputs()
    for x in (inputs.query, inputs.key, inputs.value, inputs.gradient):
        x[:, :, ::2] = x[..., 1::2] = 0
    return inputs


def values_from_a_relu():
    inputs = Case(heads=1).inputs()
    inputs.value.relu_()
    return inputs


def keys_that_nothing_sees():
    return Case(70, 200, heads=1, mask="causal").inputs()


def a_gradient_from_max_pooling():
    return Case(heads=1, family="pooled_gradient").inputs()


def a_large_channel_among_many_keys():
    inputs = Case(16, 1024, heads=1).inputs()
    inputs.value[..., 0] *= 1e4
    return inputs


def large_offsets_in_q_and_k():
    """With this seed, one query's small entry decides a channel of dK in some 16 keys."""
    return Case(16, 256, 128, heads=1, family="large_offsets", seed=1).inputs()


def a_total_that_cancels_in_a_lone_row():
    inputs = Case(65, 65, heads=1).inputs()
    weights = (inputs.query[0, 0, 64] @ inputs.key[0, 0].T * inputs.logit_scale).softmax(0)
    inputs.value[..., 3] -= weights @ inputs.value[0, 0, :, 3]
    return inputs


HARMLESS = [
    a_large_channel_among_many_keys,
    large_offsets_in_q_and_k,
    a_total_that_cancels_in_a_lone_row,
    a_gradient_from_max_pooling,
    chance_faint_entries_in_last_lone_tokens,
    whole_tokens_and_channels_of_zeros,
    values_from_a_relu,
    keys_that_nothing_sees,
]


@each(
    "family",
    ["relu_in_v_and_gradient", "large_offsets", "large_entries"],
)
def test_everyday_values_stay_on_the_halves(attention, family):
    check(attention, Case(70, 130, 128, heads=1, mask="causal", family=family))
    assert not attention.plain_backward.any()


def test_so_does_a_large_channel_under_a_pooled_gradient(attention):
    (inputs,) = HARD_INPUTS["a_pooled_gradient_beside_a_large_channel"]("cpu")
    inputs.run(attention)
    assert not attention.plain_backward.any()


@each("make", HARMLESS)
def test_the_guard_lets_pass(attention, make):
    check_inputs([(make.__name__, make())], attention)
    assert not attention.plain_backward.any()


def a_tiny_weight_read_out_by_the_identity(inputs):
    inputs.value.copy_(torch.eye(70, 32))
    return inputs.but(mask=torch.where(torch.arange(70)[None] == 5, -30.0, 0))


def one_hot_gradients_in_mixed_units(inputs):
    inputs.gradient.copy_(torch.eye(30, 32) * torch.logspace(-6, 6, 32))


def a_zero_in_a_huge_token(inputs):
    inputs.value[:, :, 5] *= 1e10
    inputs.value[:, :, 5, 0] = 0


def one_faint_entry_in_a_huge_token(inputs):
    inputs.value[:, :, 5] *= 1e10
    inputs.value[:, :, 5, 0] = 0.7


def a_faint_channel_beside_a_hidden_token(inputs):
    inputs.value[:, :, 1:, 0] *= 1e-10
    return inputs.but(mask=torch.arange(70)[None] > 0)


def a_faint_token_beside_a_hidden_one(inputs):
    inputs.value[:, :, 5, 0] = 1e10
    inputs.value[:, :, 0] *= 1e10
    return inputs.but(mask=torch.arange(70)[None] > 0)


def a_faint_entry_that_decides_a_logit(inputs):
    inputs.query[:, :, 5] *= 1e10
    inputs.query[..., 0] = 3.3
    inputs.key[..., 1:] = 0
    return inputs.but(gradient=None)


def results_near_overflow(inputs):
    inputs.value.mul_(1e33)


def units_that_cancel_between_v_and_the_gradient(inputs):
    inputs.value.mul_(torch.logspace(-6, 6, 32))
    inputs.gradient.div_(torch.logspace(-6, 6, 32))


def altered(*alters):
    for alter in alters:
        inputs = Case(30, 70, heads=1).inputs()
        yield alter.__name__, alter(inputs) or inputs


def guarded():
    """Between them they need each of the guard's tests."""
    yield from enumerate(HARD_INPUTS["a_loss_on_the_faint_channel_of_a_sink"]("cpu"))
    yield from altered(
        units_that_cancel_between_v_and_the_gradient,
        a_faint_entry_that_decides_a_logit,
        results_near_overflow,
    )


def audited():
    yield from enumerate(HARD_INPUTS["faint_entries_that_take_the_weight"]("cpu"))
    yield "sink", Case(30, 70, heads=1, family="faint_entry_in_a_sink").inputs()
    yield from altered(
        a_tiny_weight_read_out_by_the_identity,
        one_hot_gradients_in_mixed_units,
        a_zero_in_a_huge_token,
        one_faint_entry_in_a_huge_token,
        a_faint_channel_beside_a_hidden_token,
        a_faint_token_beside_a_hidden_one,
    )


@each("labelled_inputs", [guarded, audited])
def test_what_the_halves_cannot_hold_is_caught(attention, labelled_inputs):
    check_inputs(labelled_inputs(), attention)


@each("power", range(12, 22))
def test_small_entries_to_either_side_of_the_audits_limits(attention, power):
    small = 2.0**-power * torch.linspace(1, 2, 8)
    sink, constant, every_other, exact = (Case(20, 70, heads=1).inputs() for _ in range(4))
    sink.value[:, :, 0, :8] = small
    constant.value[..., :8] = every_other.value[:, :, ::2, :8] = small
    constant.query.mul_(1e-3), every_other.query.mul_(1e-3), exact.query.zero_()
    exact.key[..., :8] *= small
    keys = torch.arange(70)[None]
    labelled_inputs = {
        "in a sink": sink.but(mask=17.0 * (keys == 0)),
        "all alike": constant,
        "in the only keys that are seen": every_other.but(mask=keys % 2 == 0),
        "under large logits that are exact": exact.but(mask=torch.full((1, 70), -1e4)),
    }
    check_inputs(labelled_inputs.items(), attention)


def check_that_each_fails(labelled_inputs, attention):
    passing = [label for label, x in labelled_inputs if not Contract(x).failures(x.run(attention))]
    assert passing == []


def test_the_contract_fails_without_the_guard(tmp_path):
    fault = (
        "attention/tiled/split.cu",
        "attention/tiled/guard.cuh",
        r"return logits <.*;",
        "return true;",
    )
    with mutant(tmp_path, *fault) as emulator:
        check_that_each_fails(guarded(), EmulatedAttention(emulator))


def test_the_audit_is_needed_and_repairs_nothing_harmless(attention, tmp_path):
    """It is off if no channel seems to need it."""
    fault = (
        "attention/tiled/split.cu",
        "attention/tiled/split.cu",
        r"= scrutiny_of.*;",
        "= {};",
    )
    with mutant(tmp_path, *fault) as emulator:
        unaudited = EmulatedAttention(emulator)
        check_that_each_fails(audited(), unaudited)
        for make in HARMLESS:
            assert differing(make().run(attention), make().run(unaudited)) == [], make.__name__
