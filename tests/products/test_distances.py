"""cdist under enable()."""

import pytest
import torch

from tests.support.backend import StandIn
from tests.support.routes import (
    assert_torchs_own_errors,
    launches_nothing,
    on_our_routes,
    reasons_for,
)
from tests.support.tensors import assert_near, precise, randn
from torch_sgemm import enable
from torch_sgemm._tools.products.accuracy import UNIT_ROUNDOFF

in_aten = torch.ops.aten._euclidean_dist


def ours(x, y, function=torch.cdist):
    with enable() as counts:
        result = function(x, y)
    assert reasons_for("cdist", counts) == {"": 1} and counts.taken == 1
    return result


def reversed_in_memory(x):
    order = range(x.dim())[::-1]
    return x.permute(*order).contiguous().permute(*order)


def sizes_on(device):
    """On a GPU, the larger ones reach each kind of kernel."""
    return [(60, 3), (60, 128)] + [(3000, k) for k in (2, 30, 128, 700)] * (device == "cuda")


@on_our_routes
@pytest.mark.parametrize("function", [torch.cdist, in_aten])
@pytest.mark.parametrize(
    "shapes", [[(40, 5), (3, 5)], [(1, 1), (1, 30, 1)], [(2, 1, 27, 34), (3, 9, 34)]], ids=str
)
def test_results_strides_and_gradients_are_torchs(device, function, shapes):
    for layout in (torch.clone, reversed_in_memory):
        x, y = (layout(z).requires_grad_() for z in randn(device, *shapes))
        result, torchs = ours(x, y, function), function(x, y)
        assert result.stride() == torchs.stride()
        assert_near(result, function(precise(x), precise(y)))
        if function is torch.cdist:
            assert_near(*(torch.autograd.grad(d.sum(), [x, y]) for d in (result, torchs)))


@on_our_routes
def test_distances_between_integers_are_rounded_once(device):
    for count, coordinates in sizes_on(device):
        x = torch.randint(-9, 10, (count, coordinates), device=device).float()
        assert torch.equal(ours(x, x), torch.cdist(x.double(), x.double()).float())


@on_our_routes
@pytest.mark.parametrize("offset", [0, 100, 1e5])
def test_cancellation_is_no_worse_than_torchs(device, offset):
    misses = []
    for count, coordinates in sizes_on(device):
        x = torch.randn(count, coordinates, device=device) + offset
        centred, norms = x.double() - offset, x.double().square().sum(1)
        exact = torch.cdist(centred, centred).square()
        error, torchs = (
            (d.double().square() - exact).abs() / (norms + norms[:, None]) / UNIT_ROUNDOFF
            for d in (ours(x, x), torch.cdist(x, x))
        )
        for x, y in [
            (error.max(), torchs.max()),
            (error.diagonal().max(), torchs.diagonal().max()),
        ]:
            assert x <= 2 * y + 2, (count, coordinates)
            misses += [(count, coordinates)] * bool(x > y + 2)
    if misses and device == "cuda":
        pytest.xfail(f"a known limit, in docs/accuracy.md: up to twice torch's error at {misses}")
    assert not misses


@on_our_routes
def test_nan_and_inf_lie_where_torchs_do(device):
    for count, coordinates in sizes_on(device):
        x, y = randn(device, (count, coordinates), (count - 1, coordinates))
        x[3, 0], x[5, 1], x[6, 0], y[7, 1], y[8, 0] = torch.nan, torch.inf, 1e25, 0, -torch.inf
        torch.testing.assert_close(
            ours(x, y).square(), torch.cdist(x, y).square(), rtol=1e-4, atol=1e-4, equal_nan=True
        )


@on_our_routes
@launches_nothing
def test_bad_input_gets_torchs_error(device):
    x, y = randn(device, (30, 4), (30, 5))
    assert_torchs_own_errors(lambda: in_aten(x, y), lambda: torch.cdist(x, x.double()))


@pytest.mark.parametrize(("kernel", "coordinates"), [("ieee", 4), ("auto", 9000)])
def test_a_call_that_is_left_to_torch_still_gets_our_product(kernel, coordinates):
    x = torch.randn(30, coordinates)
    with StandIn(), enable(kernel) as counts:
        torch.cdist(x, x)
    assert "" not in reasons_for("cdist", counts) and reasons_for("mm", counts) == {"": 1}
