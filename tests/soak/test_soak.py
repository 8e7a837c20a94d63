"""That the soak finds the one wrong call of a round, and counts rightly."""

import itertools
import math
from collections import Counter

import pytest
import torch

from tests.soak import solver_rounds
from tests.soak.attention_rounds import Attention
from tests.soak.rounds import SMALL_MISS, inputs_of_call, launched_by, plain_round
from tests.soak.tally import MOST_CALLS_PER_CASE, ROUNDS, shares_of, soak
from tests.support.gpu_room import skip_unless_it_runs
from torch_sgemm._tools.attention import Contract
from torch_sgemm._tools.linalg.decompositions import DECOMPOSITIONS
from torch_sgemm._tools.ops import PRODUCTS

pytestmark = [
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
    pytest.mark.usefixtures("plain_cpu_convolutions"),
]
# Of a small case with normal values, and with gradients if the op has them.
SEEDS = dict.fromkeys(ROUNDS, 4) | {
    "product_by_plan": 156,
    "product_by_name": 67,
    "grouped_mm": 10,
    "attention": 139,
    "convolution": 138,
    **dict.fromkeys(DECOMPOSITIONS, 2964),
}
CALLS = 3


def as_if_ours(work):
    """On the CPU torch computes every call."""
    work()
    return ["a stand-in"]


@pytest.fixture(autouse=True)
def _few_calls(monkeypatch):
    monkeypatch.setattr(solver_rounds, "_POOL_ORDER", 256)
    for kind, _ in ROUNDS.values():
        monkeypatch.setattr(kind, "most_calls", CALLS)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request):
    """The device, and how to see launches."""
    if request.param == "cpu":
        return {"device": "cpu", "launched_by": as_if_ours}
    return {"device": "cuda", "launched_by": launched_by}


@pytest.mark.parametrize("op", ROUNDS)
def test_one_wrong_entry_fails_its_call_alone(op, machine, monkeypatch):
    if (op, machine["device"]) == ("product_by_plan", "cpu"):
        pytest.skip("a plan needs a CUDA GPU")
    if machine["device"] == "cuda":
        skip_unless_it_runs(ROUNDS[op][0].op)
    check_that_one_wrong_entry_fails(op, SEEDS[op], machine, monkeypatch)


@pytest.mark.parametrize(("wrong_calls", "by_chance"), [([], 0), ([1], 1), (range(99), 0)])
def test_a_decompositions_small_miss_is_chance_only_if_it_is_rare(
    monkeypatch, wrong_calls, by_chance
):
    kind = solver_rounds.decomposition_round("svdvals")
    kind.most_calls = CALLS
    monkeypatch.setitem(ROUNDS, "svdvals", (kind, 1))

    def off(self, index, right=kind.call):
        return {"S": right(self, index)["S"] * (1 + (index in wrong_calls) * 60 * 2**-24)}

    monkeypatch.setattr(kind, "call", off)
    tally = soak("svdvals", SEEDS["svdvals"], CALLS, "cpu", launched_by=as_if_ours)
    assert tally.worst_share < SMALL_MISS
    assert (tally.counts["by_chance"], len(tally.failures)) == (by_chance, len(wrong_calls) > 1)


def test_an_op_without_a_round_of_its_own_gets_a_plain_one(machine, monkeypatch):
    shapes = [PRODUCTS.parse("40x50x60:backward")]
    monkeypatch.setattr(PRODUCTS, "random_shapes", lambda seed: shapes)
    monkeypatch.setattr(PRODUCTS, "hostile_families", ["normal"])
    monkeypatch.setitem(ROUNDS, "new", (plain_round(PRODUCTS), 1))
    ROUNDS["new"][0].most_calls = CALLS
    check_that_one_wrong_entry_fails("new", 0, machine, monkeypatch)


def check_that_one_wrong_entry_fails(op, seed, machine, monkeypatch):
    kind = ROUNDS[op][0]
    right = kind.call
    outputs = right(kind(seed, machine["device"]), 0)
    tally = soak(op, seed, CALLS, **machine)
    assert tally.failures == []
    assert tally.summary().items() >= {"cases": CALLS, "passed": CALLS, "geometries": 1}.items()
    assert tally.counts["with_gradients"] == CALLS * (len(outputs) > 1 and op not in DECOMPOSITIONS)

    for name in (name for name, x in outputs.items() if x.numel() and x.dtype != torch.int32):

        def wrong(self, index, name=name):
            outputs = right(self, index)
            if index == 1:  # by about as much as TF32 is
                outputs[name][outputs[name].abs() == outputs[name].abs().max()] *= 1 + 2**-11
            return outputs

        monkeypatch.setattr(kind, "call", wrong)
        tally = soak(op, seed, CALLS, **machine)
        assert (tally.counts["cases"], tally.counts["passed"]) == (CALLS, CALLS - 1), name
        (failure,) = tally.failures
        assert failure["replay"] == f"{op}:{seed}:1"
        blamed = {figure.split()[0] for figure in failure["shares"]}
        assert blamed == {name} or op in DECOMPOSITIONS  # whose factors are judged together


@pytest.mark.parametrize("always", [False, True])
def test_a_small_miss_is_chance_only_if_fresh_draws_do_not_show_it(monkeypatch, always):
    right, seed = Attention.call, SEEDS["attention"]
    first_case = Attention(seed, "cpu").case

    def off(self, index):
        outputs = right(self, index)
        is_off = always or (index == 1 and self.case == first_case)
        return outputs | {"dV": outputs["dV"] * (1 + is_off * 48 * 2**-24)}

    monkeypatch.setattr(Attention, "call", off)
    tally = soak("attention", seed, CALLS, "cpu", launched_by=as_if_ours)
    assert 1 < tally.worst_share < SMALL_MISS
    assert (tally.counts["by_chance"], len(tally.failures)) == ((0, 1) if always else (1, 0))


@pytest.mark.parametrize("launches", [[1, 0, 1], [0, 0, 0]])
def test_a_call_that_launches_nothing_of_ours_is_no_case_and_is_made_up_for(launches):
    turns = itertools.cycle(launches)
    tally = soak(
        "cholesky",
        SEEDS["cholesky"],
        CALLS,
        "cpu",
        launched_by=lambda x: as_if_ours(x) * next(turns),
    )
    never = Counter(left_to_torch=MOST_CALLS_PER_CASE * CALLS)
    assert tally.counts == (Counter(cases=4, passed=4, left_to_torch=2) if any(launches) else never)


def test_nan_and_an_exception_fail(monkeypatch):
    kind, seed = ROUNDS["cholesky"][0], SEEDS["cholesky"]
    monkeypatch.setattr(
        kind, "call", lambda self, index: {"result": self.inputs.matrix[index] * math.nan}
    )
    assert soak("cholesky", seed, CALLS, "cpu", launched_by=as_if_ours).counts == {"cases": CALLS}
    monkeypatch.setattr(kind, "call", lambda self, index: 1 / 0)
    tally = soak("cholesky", seed, CALLS, "cpu", launched_by=as_if_ours)
    assert tally.counts == {"errors": 1}
    assert "ZeroDivisionError" in tally.failures[0]["error"]


# Among them: groups, few scores, a mask's gradient that is summed over the batch, and zeros.
@pytest.mark.parametrize("seed", [7, 22, 31, 83, 139, 152, 295])
def test_a_round_of_attention_has_the_limits_of_each_calls_own_contract(seed):
    round = Attention(seed, "cpu")
    outputs = round.run(as_if_ours)[0]
    names, rows = shares_of(round, outputs)
    plain = round.case.inputs("cpu")
    for index, row in enumerate(rows.tolist()):
        inputs = inputs_of_call(round.inputs, index)
        assert inputs.key.stride() == plain.key.stride()
        assert not torch.equal(inputs.key, round.inputs.key[index - 1])
        expected = Contract(inputs).shares({name: x[index] for name, x in outputs.items()})
        assert dict(zip(names, row, strict=True)) == pytest.approx(expected, rel=1e-4, abs=1e-6)
