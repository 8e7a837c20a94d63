"""compare(). test_profiler.py has its profile."""

import dataclasses
import itertools
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import torch_sgemm
from tests.support.backend import adjusted
from torch_sgemm import compare, enable, is_enabled
from torch_sgemm._tools.observe import compare as comparing

pytestmark = pytest.mark.usefixtures("switch")


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr(comparing, "_MOST_ROUNDS", 4)


def test_both_ways_take_turns_from_the_same_random_state(monkeypatch):
    order = []

    def timed(step):
        order.append(is_enabled())
        return 0.001 if is_enabled() else 0.003, step()

    monkeypatch.setattr(comparing, "timed", timed)
    torch.manual_seed(0)
    found = compare(lambda: (torch.rand(3), random.random(), np.random.rand(2)))
    assert (found.gain, found.difference) == (3, 0) and "repeat" not in str(found)
    assert str(found).startswith("gain        3.00x: 3.00 ms in torch, 1.00 ms under enable()\n")
    assert "took none of its calls" in str(found) and repr(found) == str(found)
    assert order[-9:-1] == [False, True, True, False] * 2
    after = torch.rand(3)
    torch.manual_seed(0)
    assert torch.equal(after, [torch.rand(3), torch.rand(3)][1])


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object


def with_a_cycle(x):
    whole = SimpleNamespace(x=x, module=math, text="words")
    whole.itself = whole
    return whole


@pytest.mark.parametrize(
    ("wrap", "place"),
    [
        (lambda x: [1, {"a": (None, x)}], "[1]['a'][1]"),
        (lambda x: Slotted(x.numpy()), ".x"),
        (with_a_cycle, ".x"),
        (lambda x: (float(x[1]) for _ in "a"), "[0]"),
        (lambda x: SimpleNamespace(x=x, batches=itertools.count()), ".x"),
        (lambda x: [x.to_sparse()], "[0]"),
        (lambda x: [(x * 1j).conj()], "[0]"),
        (lambda x: [(x * 10).long()], "[0]"),
        (lambda x: [torch.cat([x, torch.tensor([math.nan, math.inf])])], "[0]"),
    ],
)
def test_results_are_compared_in_any_nesting(wrap, place):
    x = torch.zeros(2)  # which each call overwrites
    found = compare(lambda: wrap(x.copy_(torch.tensor([0, 5 if is_enabled() else 4]))))
    assert found.difference == 0.25 and f"2.5e-01, norm-wise, in step(){place}" in str(found)


def test_a_lazy_result_is_computed_under_the_switch():
    assert compare(lambda: (4 + is_enabled() for _ in "a")).difference == 0.25


@pytest.mark.parametrize("ours", [math.nan, [1, 1], torch.ones(2), None])
def test_a_result_of_another_kind_differs_without_limit(ours):
    assert compare(lambda: ours if is_enabled() else 1).difference == math.inf


def test_it_says_if_a_step_gives_nothing_or_does_not_repeat_itself():
    nothing = compare(lambda: None)
    assert math.isnan(nothing.difference) and "returns no numbers" in str(nothing)
    assert "does not repeat itself even in torch" in str(compare(torch.ones(1).sin_))
    with pytest.raises(TypeError, match=r"got a Tensor.*lambda"):
        compare(torch.ones(1))


@pytest.mark.parametrize("kernel", [None, "ieee"])
def test_it_restores_the_switch_even_after_an_exception(kernel):
    enable(kernel) if kernel else torch_sgemm.disable()
    seen = set()
    compare(lambda: seen.add(torch_sgemm._switch.current_kernel()))
    with pytest.raises(ZeroDivisionError):
        compare(lambda: 1 / (not is_enabled()))
    assert seen == {None, "auto"} and torch_sgemm._switch.current_kernel() == kernel


@pytest.mark.gpu
def test_a_large_product_differs_in_its_last_bits():
    with adjusted(take_product=True):
        found = compare(lambda: torch.randn(4096, 4096, device="cuda").matrix_power(3))
    assert 0 < found.difference < 1e-5 and "repeat" not in str(found)
    assert "\n  mm " in str(found)
