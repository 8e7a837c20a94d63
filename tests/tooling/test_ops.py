"""What each op fills in: shapes, values, a contract and calls."""

import hashlib
import itertools
import math
import re

import pytest
import torch

from tests.support.backend import StandIn, invented_hopper, skip
from tests.tooling.small_ops import small_shapes, spoiled
from torch_sgemm._tools.ops import GROUPED, OPS, PRODUCTS
from torch_sgemm._tools.products.op import SYMMETRIC_SUITE

ATTENTION, CONVOLUTIONS, SOLVERS = (OPS[x] for x in ("attention", "convolutions", "solvers"))


def drawn(op, seed, count):
    return list(itertools.islice(op.random_shapes(seed), count))


def test_each_shape_reads_back_from_its_text(op):
    shapes = [*op.suite(), *drawn(op, 3, 200), *map(op.parse, [op.example, *op.hostile_shapes])]
    for shape in shapes:
        assert op.parse(str(shape)).but(name=shape.name, group=shape.group) == shape
        assert shape.flops > 0 and shape.bytes > 0


@pytest.mark.parametrize(
    ("name", "seed", "digest"),
    [("products", 1, "26fa588e"), ("attention", 7, "53d91e46"), ("convolutions", 7, "406a56a0")],
)
def test_the_random_shapes_are_those_of_the_stored_results(name, seed, digest):
    op = OPS[name]
    sizes = [[getattr(shape, column) for column in op.columns] for shape in drawn(op, seed, 500)]
    assert hashlib.sha256(repr(sizes).encode()).hexdigest()[:8] == digest


def test_the_suites():
    counts = {PRODUCTS: 32, GROUPED: 3, ATTENTION: 12, CONVOLUTIONS: 11, SOLVERS: 33}
    assert {op: len(op.choose("all")) for op in counts} == counts
    assert [len(CONVOLUTIONS.choose(word)) for word in ("dense", "stem")] == [7, 1]
    (shape,) = PRODUCTS.choose("attention-scores")
    assert (shape.group, shape.text) == ("batched", "96x512x512x64:NT")
    (shape,) = ATTENTION.choose("llama-gqa-8k")
    assert (shape.group, shape.heads, shape.kv_heads, shape.mask) == ("long", 32, 8, "causal")
    for shape in CONVOLUTIONS.suite():
        assert shape.case.result_shape[2:] == tuple(x // shape.stride for x in shape.case.size)
    for shape in GROUPED.suite():
        sizes = torch.tensor([0, *shape.ends()]).diff()
        assert len(sizes) == shape.experts and sizes.sum() == shape.m
        assert sizes.max() > 2 * sizes.min() > 0
    for shape in PRODUCTS.named(SYMMETRIC_SUITE):
        a, b = shape.operands("meta")
        assert a.untyped_storage()._cdata == b.untyped_storage()._cdata
        assert a.stride() == b.mT.stride() and a.shape[-2:] == (shape.m, shape.k)


@pytest.mark.parametrize(
    ("name", "text", "flops"),
    [
        ("products", "2x3x4x5:backward", 3 * 2 * 120),
        ("grouped", "5:100x20x24", 2 * 48_000),
        ("attention", "2x4/2x50x125x20:backward", 14e6),
        ("attention", "1x1x5x5x8:causal", 4 * 15 * 8),
        ("attention", "1x1x3x9x8:causal", 4 * 6 * 8),
        ("attention", "1x1x9x3x8:causal", 4 * 24 * 8),
        ("convolutions", "2x4x6:10:3:dilation=2", 2 * 20 * 6 * 4 * 3),
        ("convolutions", "1x4x6:8x8:3:stride=2:groups=2:backward", 6 * 16 * 6 * 2 * 9),
        ("convolutions", "1x2x3:4x4x4:1", 2 * 64 * 3 * 2),
        ("solvers", "cholesky:30", 9000),
        ("solvers", "solve_triangular:2x30x5", 9000),
        ("solvers", "cholesky_solve:30x5", 9000),
        ("solvers", "cholesky_inverse:30", 18_000),
        ("solvers", "lu_factor:30", 18_000),
        ("solvers", "geqrf:2x60x30", 180_000),
    ],
)
def test_work(name, text, flops):
    assert OPS[name].parse(text).flops == pytest.approx(flops)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("products", "4x5x6:NT:symmetric", "a symmetric product has M = N"),
        ("grouped", "8x4x4x4", "is not GROUPS:MxNxK"),
        ("attention", "longer", "nor one of all, long, short, bias, decode, llama-4k"),
        ("attention", "1x2x3x4", "is not BATCHxHEADSxQUERIESxKEYSxSIZE"),
        ("attention", "1x2x3x0x8", "not a positive whole number"),
        ("attention", "1x6/4x3x4x8", "4 heads of K and V do not divide 6 of Q"),
        ("attention", "1x2x3x4x8:upper", "'upper' is not one of the masks none, causal"),
        ("convolutions", "resnet", "is not BATCHxINxOUT:SIZE:FILTER, nor one of all, dense"),
        ("convolutions", "1x2:8:3", "is not BATCHxINxOUT:SIZE:FILTER"),
        ("convolutions", "1x2x2:8:0", "not a positive whole number"),
        ("convolutions", "1x2x2:2x2x2x2:1", "may have 1 to 3"),
        ("convolutions", "1x2x2:8:3:padding=1", "'padding' is not one of stride, dilation, groups"),
        ("convolutions", "1x4x6:8:3:groups=4", "4 groups do not divide 4 and 6 channels"),
        ("convolutions", "1x3x8:8:16:stride=16", "smaller than one stride"),
        ("solvers", "lu:8", "nor one of all, cholesky, solve_triangular"),
        ("solvers", "", "is not OP:ORDER"),
        ("solvers", "cholesky:8x4", "the result of cholesky is square"),
        ("solvers", "cholesky:0", "not a positive whole number"),
    ],
)
def test_a_bad_shape_is_named(name, text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        OPS[name].choose(text)


def test_each_family_and_seed_has_its_own_values(op):
    def values(*arguments):
        tensors = op.inputs(small_shapes(op)[0], "cpu", *arguments).tensors().values()
        return b"".join(x.numpy().tobytes() for x in tensors)

    assert op.hostile_families[0] == "normal"
    assert set(op.costliest_families) <= set(op.hostile_families)
    assert len({values(family) for family in op.hostile_families}) == len(op.hostile_families)
    assert values("normal", 0) == values() != values("normal", 1)


@pytest.mark.parametrize("fault", [1.001, math.nan])
def test_the_contract_finds_one_wrong_entry_in_any_output(op, fault):
    for shape in small_shapes(op):
        inputs = op.inputs(shape, "cpu")
        contract, outputs = op.contract(inputs), op.by_name(inputs)
        assert 0 < contract.worst(outputs) < 1
        assert all(1e-9 < error < 1e-6 for error in contract.normwise_errors(outputs).values())
        assert (len(outputs) > 1) == shape.backward
        for name in outputs:
            failures = contract.failures(spoiled(op.by_name, name, fault)(inputs))
            assert {measure.split()[0] for measure in failures} == {name}


def test_an_addend_counts_in_both_errors_of_a_product():
    (inputs,) = PRODUCTS.hard_inputs["a bias sliced from element 1"]("cpu")
    contract = PRODUCTS.contract(inputs)
    right, wrong = (PRODUCTS.by_name(x) for x in (inputs, inputs.but(beta=1)))
    assert contract.worst(right) < 1 < contract.worst(wrong)
    assert (
        contract.normwise_errors(right)["result"] < 1e-6 < contract.normwise_errors(wrong)["result"]
    )


def test_the_parts_are_the_whole_call(op):
    inputs = op.inputs(small_shapes(op)[0], "cpu")
    contract = op.contract(inputs)
    for side in ("through_torch", "by_name"):
        parts = [getattr(part, side)() for part in op.parts(inputs)]
        assert [name for outputs in parts for name in outputs] == list(op.by_name(inputs))
        assert not any(map(contract.failures, parts))


def test_attentions_baseline_repeats_k_and_v_of_transposed_views(monkeypatch):
    seen = []

    def spy(query, key, value, enable_gqa, **_):
        seen.append((query.stride(), key.shape[1], value.shape[1], enable_gqa))
        return query

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    ATTENTION.baseline(ATTENTION.inputs(ATTENTION.parse("2x4/2x5x7x8"), "cpu"))
    assert seen == [((160, 8, 32, 1), 4, 4, False)]


def test_each_hard_input_reaches_our_kernels(op):
    """By the estimates of an invented Hopper, but for the ops that `check` forces."""
    is_forced = op in (CONVOLUTIONS, SOLVERS)
    forced = {"take": True, "take_depthwise": True} if is_forced else {"take": None}
    kernels = dict.fromkeys(StandIn().kernels, skip)
    without_work = {"K = 0, into a dirty out", "empty results"}
    # test_decompositions.py has these, since the SVD cannot skip its kernels.
    names = {name for name in op.hard_inputs if not name.startswith(("LU", "QR", "SVD"))}
    for name in names - without_work - {"over 2^31 outputs"}:
        for inputs in op.hard_inputs[name]("cpu"):
            with StandIn(kernels=kernels, span_images=None, unfuse=None, **forced) as gpu:
                op.by_name(inputs)
            assert gpu.launches, name


@pytest.mark.parametrize(("kilobytes", "runs"), [(163, True), (99, True), (48, False)])
def test_the_solvers_are_checked_wherever_they_run_by_name(kilobytes, runs):
    facts = invented_hopper(
        capability=80, code_capability=80, has_wgmma=False, shared_per_block=kilobytes << 10
    )
    assert SOLVERS.runs_on(facts) == runs
    for inputs in SOLVERS.hard_inputs["solve_triangular: covariance"]("cpu"):
        with StandIn(facts, dict.fromkeys(StandIn().kernels, skip), take=None) as gpu:
            SOLVERS.by_name(inputs)
        assert bool(gpu.launches) == runs
