"""Each part of the decompositions' contracts can fail, and NaN fails it."""

import math

import pytest
import torch

import torch_sgemm
from benchmarks import svd_drivers
from tests.support.backend import StandIn
from tests.tooling.small_ops import saved
from torch_sgemm._tools.linalg import residuals
from torch_sgemm._tools.linalg.decompositions import DECOMPOSITIONS, RAISED, Case, Contract
from torch_sgemm._tools.ops import OPS

CASES = [
    Case(name, rows, columns, batch=2, **flags)
    for name, solver in DECOMPOSITIONS.items()
    for rows, columns in ((12, 9), (9, 12))
    for flags in solver.variants
]


def failures(case, change):
    inputs = case.inputs()
    outputs = inputs.run()
    change(outputs)
    return set(Contract(inputs).failures(outputs))


@pytest.mark.parametrize("fault", [1.001, math.nan])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_one_wrong_entry_of_any_output_fails(case, fault):
    inputs = case.inputs()
    contract, right = Contract(inputs), inputs.run()
    assert 0 < contract.worst(right) < 0.5
    assert 1e-9 < max(contract.normwise_errors(right).values()) < 3e-6
    for name, x in right.items():
        if x.numel() and x.dtype != torch.int32:
            wrong = torch.where(x.abs() == x.abs().max(), x * fault, x)
            assert contract.failures(right | {name: wrong}), name


def test_lu_must_pivot():
    inputs = Case("lu_factor", 2, 2).inputs().but(matrix=torch.tensor([[[1.0, 1], [2, 4]]]))
    unpivoted = {"LU": torch.tensor([[[1.0, 1], [2, 2]]]), "pivots": torch.tensor([[1, 2]]).int()}
    assert set(Contract(inputs).failures(inputs.run() | unpivoted)) == {"LU at most 1 in L"}


def flip_a_sign(x):
    x["Q"][:, :, 3].neg_(), x["R"][:, 3].neg_()


def swap_two_values(x):
    for y in (x["U"].mT, x["S"], x["Vh"]):
        y[:, [0, 1]] = y[:, [1, 0]]


def stretch(first, second):
    """The product of the factors stays the same."""
    return lambda x: (x[first].mul_(1 + 2**-10), x[second].div_(1 + 2**-10))


def add_a_null_vector(x):
    matrix = Case("lstsq", 9, 12).inputs().matrix
    x["result"] += torch.linalg.svd(matrix.double()).Vh[:, -1, :, None] / 100


def make_finite(x):
    for y in x.values():
        y.nan_to_num_(1, 1, -1)


FAULTS = [
    ("pivots in range", "lu_factor", "zero", lambda x: x["pivots"].sub_(1)),
    ("LU columns", "lu_factor", "normal", lambda x: x["pivots"][:, 0].remainder_(12).add_(1)),
    ("info at the first zero", "lu_factor", "zero_columns", lambda x: x["info"].add_(3)),
    ("info at the first zero", "lu_factor", "normal", lambda x: x["info"].add_(1)),
    ("info for a zero column", "solve", "zero_columns", lambda x: x["info"].zero_()),
    ("info only if not finite", "inv", "normal", lambda x: x["info"].add_(1)),
    ("info only if not finite", "inv", "zero", make_finite),
    ("result residual", "inv", "condition_1e9", lambda x: x["result"].mul_(math.inf)),
    ("result residual", "solve", "condition_1e9", lambda x: x["result"].mul_(math.inf)),
    ("result residual", "lstsq", "condition_1e9", lambda x: x["result"].mul_(math.nan)),
    ("R triangular", "qr", "normal", lambda x: x["R"][:, 1, 0].fill_(1e-30)),
    ("R signs", "qr", "normal", flip_a_sign),
    ("R signs", "qr", "identity", flip_a_sign),
    ("Q orthogonal", "qr", "normal", stretch("Q", "R")),
    ("Q R columns", "qr", "mixed_units", lambda x: x["R"][:, 0].add_(1e-7)),
    ("Q R columns", "qr", "zero_columns", lambda x: x["R"][:, 0, 1].fill_(1e-30)),
    ("S sorted", "svd", "normal", swap_two_values),
    ("S sorted", "svdvals", "rank_1", lambda x: x["S"][:, -1].fill_(-1e-30)),
    ("U orthogonal", "complex_svd", "normal", stretch("U", "Vh")),
    ("Vh orthogonal", "svd", "zero", lambda x: x["Vh"].zero_()),
    ("U S Vh residual", "complex_svd", "normal", lambda x: x["U"].mul_(1j)),
    ("NaN kept", "qr", "one_nan", make_finite),
    ("Q R columns", "qr", "one_nan", lambda x: x["R"][0].mul_(math.nan)),
    ("shapes", "qr", "normal", lambda x: x.update(R=x["R"][:, :-1])),
    (RAISED, "svd", "normal", lambda x: x.update({RAISED: x.pop("U") * math.nan})),
]


@pytest.mark.parametrize(("measure", "solver", "family", "change"), FAULTS)
def test_each_rule_can_fail(measure, solver, family, change):
    case = Case(solver, 12, 9, 2, family)
    assert failures(case, lambda x: None) == set()
    assert measure in failures(case, change)


def test_a_wide_least_squares_solution_must_be_the_shortest():
    assert failures(Case("lstsq", 9, 12), add_a_null_vector) == {"result of least norm"}


def test_small_singular_values_must_be_right_where_only_scales_differ():
    inputs = Case("svdvals", 12, 9, family="mixed_units").inputs()
    inputs = inputs.but(matrix=inputs.matrix[..., inputs.matrix[0].norm(dim=0).argsort().flip(0)])
    wrong = {"S": inputs.run()["S"] * torch.tensor([1] * 8 + [0.99])}
    assert set(Contract(inputs).failures(wrong)) == {"S small values"}
    assert not Contract(inputs.but(only_scales_differ=False)).failures(wrong)


@pytest.mark.parametrize("sizes", [(12, 9), (9, 12)])
def test_the_quick_reference_of_large_svds_holds_at_a_low_rank(monkeypatch, sizes):
    monkeypatch.setattr(residuals, "_MOST_ENTRIES_FOR_LAPACK", 0)
    a = Case("complex_svd", *sizes, family="rank_7").inputs().matrix
    exact = torch.linalg.svdvals(residuals.wide(a))
    assert residuals.of_singular_values(a, exact, False)["S values"] < 2**-24


def test_torchs_error_may_not_be_lost():
    inputs = Case("svdvals", 12, 9, family="one_nan").inputs()
    assert list(inputs.run()) == [RAISED]
    assert Contract(inputs).failures({"S": torch.ones(1, 9)})


def test_bench_times_each_of_them(command, invented_gpu):
    shapes = [f"{name}:2x12x{12 if name == 'inv' else 9}" for name in DECOMPOSITIONS]
    assert command(f"bench --solvers {','.join(shapes)} --json out.json").status == 0
    assert [(x["status"], x["error"] < 3e-6) for x in saved()["rows"]] == [("ok", True)] * 20
    assert command("bench --from out.json").lines[-1].startswith("ours all 10 3.00x")


def test_the_table_of_svd_drivers(invented_gpu, monkeypatch, capsys):
    """The CPU has no drivers, so their rows show torch's refusal."""
    monkeypatch.setattr(svd_drivers, "MATRICES", [("svd:12", "rank_7")])
    assert svd_drivers.main([]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[-1] == "raises" for row in rows[4:8]] == [False, True, True, False]


# Values whose SVD is torch's.
LEFT = {"empty", "zero", "identity", "one_zero_matrix", "mixed_units", "one_nan", "one_inf"}


@pytest.mark.parametrize("name", [x for x in OPS["solvers"].hard_inputs if x[0].isupper()])
def test_each_hard_input_is_taken_and_within_the_contract_on_the_stand_in(name):
    kind, _, family = name.partition(": ")
    for inputs in OPS["solvers"].hard_inputs[name]("cpu"):
        with StandIn(), torch_sgemm.enable() as counts:
            outputs = inputs.run()
        assert Contract(inputs).failures(outputs) == {}, (inputs.solver, inputs.matrix.shape)
        may_be_left = inputs.matrix.shape[1] < 2 or family in (LEFT if kind == "SVD" else {"empty"})
        assert may_be_left or not any(why for _, why in counts._counts()), counts.report()
