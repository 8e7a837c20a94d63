"""The contract's own check: it passes what is right, and fails what is slightly wrong."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tests.attention.checks import check_inputs
from torch_sgemm._tools.attention import (
    FAMILIES,
    HARD_INPUTS,
    LAYOUTS,
    MASKS,
    Case,
    Contract,
    references,
)

OUTPUTS = ["result", "dQ", "dK", "dV", "dMask"]
# The yardstick differs, so on a GPU too it must be shown to excuse nothing.
each_device = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def in_float64(query, key, value, attn_mask, **options):
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.double()
    with sdpa_kernel(SDPBackend.MATH):
        wide = (x.double() for x in (query, key, value))
        return scaled_dot_product_attention(*wide, attn_mask, **options).float()


def cut_to_tf32(inputs):
    names = ("query", "key", "value", "gradient")
    bits = {name: getattr(inputs, name).view(torch.int32) & ~0x1FFF for name in names}
    return inputs.but(**{name: x.view(torch.float32) for name, x in bits.items()})


def right_outputs(case):
    inputs = case.inputs()
    return Contract(inputs), inputs.run(in_float64)


@each_device
@pytest.mark.parametrize("family", FAMILIES)
def test_float64_passes_and_tf32_fails(place, family):
    inputs = Case(family=family).inputs(place)
    contract = Contract(inputs)
    assert contract.failures(inputs.run(in_float64)) == {}
    assert contract.worst(cut_to_tf32(inputs).run(in_float64)) > 2


@each_device
@pytest.mark.parametrize("name", HARD_INPUTS)
def test_on_hard_inputs_float64_passes_and_a_small_error_fails(place, name):
    for inputs in HARD_INPUTS[name](place):
        contract, outputs = Contract(inputs), inputs.run(in_float64)
        assert contract.failures(outputs) == {}
        for output, x in outputs.items():
            if x.any():
                assert contract.failures({output: x * 1.02}), output


def test_every_mask_and_layout_passes_in_float64():
    cases = [Case(20, 30, batch=2, mask=mask) for mask in MASKS]
    cases += [Case(20, 30, mask="bias", layouts=(x,) * 4, mask_layout=x) for x in LAYOUTS]
    check_inputs(((case, case.inputs()) for case in cases), in_float64)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("name", OUTPUTS)
def test_one_entry_that_is_no_number_fails(name, bad):
    contract, outputs = right_outputs(Case(mask="bias"))
    outputs[name][0, 1, 2, 3] = bad
    assert contract.failures(outputs)[f"{name} head"] == contract.worst(outputs) == math.inf


def test_a_faint_channel_or_token_is_not_hidden_by_its_head():
    contract, outputs = right_outputs(Case(family="one_faint_channel"))
    outputs["result"][0, 1, :, -1] *= 1.0001
    assert list(contract.failures(outputs)) == ["result channel", "result head's channel"]
    contract, outputs = right_outputs(Case(70, 70, family="growing_tokens", mask="causal"))
    outputs["result"][0, 1, 0] *= 1.0001
    outputs["dV"][0, 1, -1] *= 1.0001
    assert list(contract.failures(outputs)) == ["result token", "dV token"]


def test_where_tokens_repeat_one_sum_torch_passes_in_another_order():
    """Relative to that sum, which may cancel, it would fail for one seed in 17."""
    for seed in range(40):
        inputs = Case(mask="bias", seed=seed).inputs().but(fused_is_right=False)
        inputs.mask.fill_(torch.finfo().min)
        names = ("query", "key", "value", "gradient")
        backwards = inputs.but(**{name: getattr(inputs, name).flip(2) for name in names})
        outputs, contract = references.math_backend(backwards, torch.float32), Contract(inputs)
        assert contract.failures({name: outputs[name] for name in ("result", "dV")}) == {}
        outputs["dV"][0, 1, :, 0] += 2e-6  # some 50 u of its terms
        assert "dV head's channel" in contract.failures({"dV": outputs["dV"]})


def test_a_masked_row_must_be_exactly_zero():
    inputs = next(HARD_INPUTS["masked_rows"]("cpu"))
    outputs = inputs.run(in_float64)
    outputs["dQ"][0, 0, 3, 0] = 1e-20
    assert list(Contract(inputs).failures(outputs)) == ["dQ zeros"]


def test_a_lost_nan_fails():
    inputs = next(HARD_INPUTS["inf_or_nan"]("cpu"))
    result = inputs.run(in_float64)["result"].nan_to_num()
    assert list(Contract(inputs).failures({"result": result})) == ["result not finite"]


def test_another_shape_or_dtype_is_refused():
    contract, outputs = right_outputs(Case())
    for wrong in (outputs["dK"][:, :1], outputs["dK"].double()):
        with pytest.raises(ValueError, match="expected float32 of shape"):
            contract.shares({"dK": wrong})


def test_the_given_dropout_mask_is_the_one_that_counts():
    kept = torch.rand(1, 2, 70, 90, generator=torch.Generator().manual_seed(0)) > 0.25
    inputs = Case().inputs().but(dropout_p=0.25, kept=kept)

    def dropping(kept):
        return lambda q, k, v, **_: ((q @ k.mT / 32**0.5).softmax(3) * kept / 0.75) @ v

    assert Contract(inputs).failures(inputs.run(dropping(kept))) == {}
    assert Contract(inputs).failures(inputs.run(dropping(kept.roll(1, 3))))


@pytest.mark.parametrize("scores", [100, 1000, 8000])
@pytest.mark.parametrize("mask", ["causal", "padding", "bias", "key_bias", "slopes"])
def test_chunks_do_not_change_the_references(monkeypatch, mask, scores):
    inputs = Case(20, 30, 8, batch=3, heads=6, key_heads=3, value_heads=2, mask=mask).inputs()
    sizes = references.term_sizes(inputs)
    monkeypatch.setattr(references, "_CHUNK_SCORES", scores)
    assert len(list(references._chunks(inputs))) > 1
    torch.testing.assert_close(references.term_sizes(inputs), sizes)
    exact = references.math_backend(inputs, torch.float64)
    torch.testing.assert_close(exact, inputs.run(in_float64), rtol=1e-6, atol=0, check_dtype=False)
    assert all((exact[name].abs() <= sizes[name] * (1 + 1e-12)).all() for name in sizes)
