"""An activation is applied exactly once, to the very bits that the plain product would store.

GELU shows a second application, and both show one to a partial sum.
"""

import itertools

import pytest
import torch

from tests.kernels.cases import (
    IN_PLACE,
    Case,
    Product,
    each_kind,
    first_plan,
    in_turn,
    sliced_and_untransposed,
)
from tests.kernels.machines import each_kernel, each_variant
from tests.kernels.variants import MAJORS, typical_case, with_tile
from tests.support.stand_in.products import ACTIVATIONS
from torch_sgemm._tools.products.accuracy import UNIT_ROUNDOFF, Reference

GELU_UNITS = 8  # of u |x|, as the manual has it


def assert_activated(result, plain, activation, where):
    exact = ACTIVATIONS[activation](plain.double())
    bound = GELU_UNITS * UNIT_ROUNDOFF * plain.double().abs() + 2.0**-149
    is_near = ((result - exact).abs() <= bound) & exact.isfinite() & (activation == "gelu")
    if activation == "root":  # Newton's step may miss a near tie, and its residual may underflow
        units = torch.where(exact < 2.0**-50, 6, 1.001)
        is_near = ((result - exact).abs() <= units * UNIT_ROUNDOFF * exact) & exact.isfinite()
    assert (is_near | (result == exact) | (result.isnan() & exact.isnan())).all(), where


def check_activated(machine, kernel, cases, choose):
    """Returns the plans that ran."""
    ran = []
    for case in cases:
        plain, activated = Product(machine, case.but(activation="none")), Product(machine, case)
        reference = Reference(plain.a, plain.b, plain.addend, case.alpha, case.beta)
        twins = {plan[:-1]: plan for plan in plain.plans(kernel)}
        for plan in choose(activated.plans(kernel)):
            (before, _), (result, strayed) = plain.run(twins[plan[:-1]]), activated.run(plan)
            assert reference.worst(before) <= 1 and not strayed, (plan, case)
            assert_activated(result, before, case.activation, (plan, case))
            ran.append(plan)
    assert ran
    return ran


@each_variant
def test_every_kind_of_plan_and_layout(machine, kernel, tile):
    typical = typical_case(machine, kernel, tile).but(c="same_rows", alpha=0.125, beta=1)
    check_activated(machine, kernel, [typical.but(activation="gelu")], with_tile(tile))

    short = typical.but(k=min(typical.k, tile[2] + 4))
    outputs = [("aligned", "aligned"), (IN_PLACE, "aligned.T"), (None, "dense"), (None, "aligned")]
    cases = [short.but(activation=x) for x in ("relu", "root")] + [
        short.but(a="aligned" + a, b="aligned" + b, c=c, d=d, beta=bool(c), activation="gelu")
        for (a, b), (c, d) in zip(MAJORS, outputs, strict=True)
    ]
    if tile[0] > 8:  # whole tiles have stores of their own
        cases.append(cases[1].but(m=tile[0], n=tile[1], batch=tile[3]))
    check_activated(machine, kernel, cases, in_turn(with_tile(tile)))


@pytest.mark.parametrize("kernel", ["fp16x3", "tf32x3"])
@pytest.mark.parametrize("family", ["few_dwarfed", "many_dwarfed", "infinities", "nans"])
@pytest.mark.parametrize("addend", [None, IN_PLACE])
def test_repaired_results(machine, kernel, family, addend):
    alpha = 2.0**36 if "dwarfed" in family else 0.125
    case = Case(133, 130, 260, c=addend, alpha=alpha, beta=bool(addend), family=family)
    choose = each_kind if machine.device == "cuda" else in_turn(each_kind, len(family))
    check_activated(machine, kernel, [case.but(activation=x) for x in ("gelu", "relu")], choose)


def test_slices_that_are_added_four_at_a_time(machine):
    case = Case(16 * machine.sm_count, 68, 260, c="same_rows", alpha=0.125, beta=1)
    choose = in_turn(sliced_and_untransposed)
    cases = [case.but(activation=x) for x in ("gelu", "relu")]
    check_activated(machine, "ieee", cases, choose)


@pytest.mark.parametrize("kernel", ["fp16x3"])
def test_only_the_last_panel_of_k_is_activated(machine, kernel):
    """One step of K takes 32 KB of workspace, so K is cut in four."""
    case = Case(20, 30, 1000, c="same_rows", alpha=0.1, beta=1, workspace_cap=300_000)
    cases = [case.but(activation=x) for x in ("gelu", "relu")]
    assert all(plan.k_slices == 1 for plan in check_activated(machine, kernel, cases, each_kind))


@each_kernel
def test_an_empty_sum_leaves_the_activated_addend(machine, kernel):
    case = Case(5, 7, 0, c="dense", beta=2)
    cases = itertools.product([case, case.but(k=3, alpha=0)], ["gelu", "relu"])
    check_activated(machine, kernel, [x.but(activation=last) for x, last in cases], first_plan)


@pytest.mark.parametrize("activation", ["gelu", "relu", "root"])
def test_values_of_every_size(machine, activation):
    sizes = torch.cat([torch.linspace(0, 12, 20000), 2 ** torch.linspace(-149, 127.9, 2000)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    product = Product(machine, Case(1, len(x), 0, c="dense", beta=1, activation=activation))
    product.addend[0, 0] = x
    result, _ = product.run(product.plans("auto")[0])
    assert_activated(result, product.addend, activation, activation)
