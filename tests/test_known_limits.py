"""The manual's examples of where accuracy falls short, in the emulator.

If one of these fails because the error has changed, change the manual too.
"""

import pytest
import torch
from emulator.attention import EmulatedAttention
from emulator.convolution import EmulatedConvolution

from torch_sgemm import _attention_contract as attention
from torch_sgemm import _convolution_contract as convolution
from torch_sgemm._accuracy import UNIT_ROUNDOFF, contract_error
from torch_sgemm._attention_contract.references import fused_backend, math_backend, term_sizes
from torch_sgemm._bias import slope


def test_a_chain_of_fmas_misses_the_bound_on_a_toeplitz_matrix(emulator):
    places = torch.arange(2048)
    matrix = (0.95 ** (places[:, None] - places).abs().double()).float()
    rows, square = matrix[:2], torch.empty(2, 2048)
    emulator.plans("naive", rows, matrix, square)[0].run()
    share = contract_error(square, rows, matrix)
    assert share == pytest.approx(3.7, rel=0.1)


def test_many_equal_logits_far_below_the_peak(emulator):
    normal = attention.Case(70, 512, heads=1, backward=False).inputs()
    bias = torch.full((70, 512), -12.0)
    bias[:, 0] = 0
    inputs = normal.but(query=0 * normal.query, value=normal.value.abs(), mask=bias)
    errors = attention.Contract(inputs).normwise_errors(inputs.run(EmulatedAttention(emulator)))
    assert errors["result"] / UNIT_ROUNDOFF == pytest.approx(31, rel=0.1)


def test_one_query_that_dwarfs_the_others(emulator):
    """Single roundings decide each draw's error, so only their order of magnitude is stable."""
    errors, shares = [], []
    for seed in range(20):
        inputs = attention.Case(96, 96, heads=1, mask="causal", seed=seed).inputs()
        inputs.query[0, 0, 0, 0] = 1000
        ours = inputs.run(EmulatedAttention(emulator))
        sides = [ours, fused_backend(inputs), math_backend(inputs, torch.float32)]
        exact = math_backend(inputs, torch.float64)["dK"]
        errors.append([((x["dK"] - exact).norm(dim=2) / exact.norm(dim=2)).max() for x in sides])
        shares.append(attention.Contract(inputs).worst(ours))
    own, fused, unfused = (torch.tensor(errors).amax(0) / UNIT_ROUNDOFF).tolist()
    assert 500 < own < 5000 and own < 4 * fused and unfused < 20
    assert max(shares) > 1


def test_a_huge_query_that_sees_one_key(emulator):
    """Its true share of K's gradient is zero, so one rounding of its terms dwarfs the others'."""
    errors = []
    for seed in range(6):
        inputs = attention.Case(1, 129, 64, batch=2, heads=1, seed=seed).inputs()
        inputs.query[1] *= 1e6
        sides = [inputs.run(EmulatedAttention(emulator)), fused_backend(inputs)]
        exact, terms = math_backend(inputs, torch.float64)["dK"], term_sizes(inputs)["dK"]
        errors.append(
            [[(x["dK"] - exact).norm() / y.norm() for y in (exact, terms)] for x in sides]
        )
    (own, own_of_terms), (fused, _) = torch.tensor(errors).amax(0).tolist()
    assert own > 0.01 and fused > 0.01 and own_of_terms < 2 * UNIT_ROUNDOFF


def test_the_correction_is_too_large_for_a_tiny_image(emulator):
    inputs = convolution.Case(1, 64, 64, (2, 2), bias=False, family="positive").inputs()
    result = EmulatedConvolution(emulator).run(inputs)["dWeight"]
    bias = slope(result, convolution.Contract(inputs).exact("dWeight"))
    assert bias == pytest.approx(2.6, rel=0.1)
