"""The grouped kernels, entry by entry against float64. A few cases run on the stand-in too."""

import itertools
import math
import random

import pytest
import torch

from tests.grouped.routes import (
    GROUPED_FORMS,
    kernels_for,
    offsets,
    on_every_route,
    on_grouped_routes,
    ours,
    shapes_of,
    with_gradients,
)
from tests.support.gpu_room import MIB, only_free
from tests.support.layouts import random_layout
from tests.support.routes import CUDA
from tests.support.tensors import randn
from torch_sgemm._tools.grouped.inputs import each_group
from torch_sgemm._tools.products.accuracy import Reference
from torch_sgemm._tools.products.families import FAMILIES, operands

# The size of each group, and the two sizes that are not cut.
REGIMES = {
    "tf32x3": ([63, 0, 1, 64, 65, 17, 127, 128, 0, 129, 3], 136, 200),
    "fp16x3": ([1023, 897, 0, 1152, 1025], 1024, 1024),
}
on_gpu = on_grouped_routes(CUDA)
each_regime = pytest.mark.parametrize("regime", REGIMES)
each_form = pytest.mark.parametrize("form", GROUPED_FORMS)
by_name_and_enabled = pytest.mark.parametrize("enabled", [False, True], ids=["named", "enabled"])


def sizes_of(form, length, one, other):
    """M, N and K."""
    return {"m": (length, one, other), "n": (one, length, other), "k": (one, other, length)}[form]


def normal_inputs(form, groups, one, other, device, rest=0):
    """A, B and the ends. `rest` is how far the axis runs on past the groups."""
    ends = list(itertools.accumulate(groups))
    shapes = shapes_of(form, len(ends), *sizes_of(form, ends[-1] + rest, one, other))
    return *randn(device, *shapes), ends


def assert_within_contract(outputs, a, b, ends):
    d, of_a, of_b, seed = outputs
    products = {"result": (d, a, b), "dA": (of_a, seed, b.mT), "dB": (of_b, a.mT, seed)}
    for name, product in products.items():
        worst = [Reference(x, y).worst(part) for part, x, y in each_group(*product, ends)]
        assert torch.stack(worst).max() <= 1, f"{name}, by group: {torch.stack(worst).tolist()}"


def check(a, b, ends, seed=None, enabled=False):
    offs = offsets(ends, a.device)
    for x in with_gradients(a, b, offs, seed, enabled)[:3]:
        x.fill_(math.nan)  # the next call gets this memory, so an entry that it skips shows
    del x
    outputs = with_gradients(a, b, offs, seed, enabled)
    assert_within_contract(outputs, a, b, ends)
    return outputs


@on_gpu
@each_regime
@each_form
def test_each_regime_reaches_its_kernel(device, regime, form):
    a, b, ends = normal_inputs(form, *REGIMES[regime], device)
    assert kernels_for(a, b, offsets(ends)) == {regime}


@on_gpu
@each_regime
@pytest.mark.parametrize("form", ["m", "k"])
@pytest.mark.parametrize("family", FAMILIES)
def test_value_families(device, regime, form, family):
    """Each group has the family's values. The gradients meet them with a normal seed."""
    groups, one, other = REGIMES[regime]
    pairs = [
        operands(family, *sizes_of(form, max(size, 1), one, other), device, seed)
        for seed, size in enumerate(groups)
    ]
    filled = [pair for pair, size in zip(pairs, groups, strict=True) if size]
    a = torch.cat([a for a, _ in filled], dim=int(form == "k"))
    b = torch.cat([b for _, b in filled]) if form == "k" else torch.stack([b for _, b in pairs])
    check(a, b, list(itertools.accumulate(groups)))


@on_gpu
@each_regime
@each_form
def test_groups_whose_sizes_of_values_differ_widely(device, regime, form):
    groups = REGIMES[regime][0]
    a, b, ends = normal_inputs(form, *REGIMES[regime], device)
    scales = torch.tensor([2.0 ** (45 * (group % 3 - 1)) for group in range(len(groups))])
    scales = scales.repeat_interleave(torch.tensor(groups)).to(device)
    {"m": a.mT, "n": b, "k": a}[form].mul_(scales)
    check(a, b, ends)


@on_gpu
@each_regime
@each_form
@pytest.mark.parametrize("seed", range(6))
def test_any_strides_and_ragged_sizes(device, regime, form, seed):
    def scattered(x):
        strides, start = random_layout(chance, x.dim()).strides(x.shape), chance.randrange(4)
        places = start + 1 + sum((n - 1) * step for n, step in zip(x.shape, strides, strict=True))
        view = x.new_full((places,), math.nan).as_strided(x.shape, strides, start)
        view[tuple(slice(None if step else 1) for step in strides)].normal_()
        return view

    chance = random.Random(f"{regime} {form} {seed}")
    groups, one, other = REGIMES[regime]
    groups, one, other = chance.sample(groups, len(groups)), one + seed % 3, other - seed // 2
    a, b, ends = normal_inputs(form, groups, one, other, device, rest=seed)
    gradient = scattered(ours(a, b, offsets(ends, device)))
    check(scattered(a), scattered(b), ends, gradient, enabled=seed % 2 == 1)


@on_gpu
@each_form
@pytest.mark.parametrize(
    ("groups", "one", "other"),
    [([1], 1, 1), ([0], 5, 3), ([2, 0, 1], 1, 300), ([255, 256, 257], 129, 1), ([20000, 5], 8, 8)],
)
def test_extreme_sizes(device, form, groups, one, other):
    check(*normal_inputs(form, groups, one, other, device, rest=sum(groups) == 0))


@on_gpu
def test_more_groups_than_a_grid_has_rows(device):
    a, b, seed = (x.mul(4).round() for x in randn(device, (70000, 2, 8), (70000, 8, 4), (2, 4)))
    ends = torch.arange(2, 140001, 2, dtype=torch.int32, device=device)
    d, of_a, of_b, _ = with_gradients(a.flatten(0, 1), b, ends, seed.repeat(70000, 1))
    a, b, seed = a.double(), b.double(), seed.double()
    for got, exact in [(d, a @ b), (of_a, seed @ b.mT), (of_b, a.mT @ seed)]:
        assert torch.equal(got.double().reshape(exact.shape), exact)


@on_every_route
@by_name_and_enabled
def test_empty_groups_have_weight_gradients_of_zero(device, enabled):
    a, b, ends = normal_inputs("m", [16, 0, 16, 0], 24, 40, device)
    of_b = check(a, b, ends, enabled=enabled)[2]
    assert not of_b[1::2].any() and of_b[::2].all()


def check_nan_past_the_groups(form, regime, device, enabled):
    a, b, ends = normal_inputs(form, *REGIMES[regime], device, rest=150)
    seed = torch.randn_like(ours(a, b, offsets(ends, device)))
    for x in {"m": (a, seed), "n": (b.mT, seed.mT), "k": (a.mT, b)}[form]:
        x[ends[-1] :] = math.nan
    assert all(x.isfinite().all() for x in check(a, b, ends, seed, enabled)[:3])


@on_grouped_routes("lowered")
@each_form
@by_name_and_enabled
def test_the_lowering_keeps_nan_past_the_last_offset_out(device, form, enabled):
    check_nan_past_the_groups(form, "tf32x3", device, enabled)


@on_gpu
@each_regime
@each_form
@by_name_and_enabled
def test_nan_past_the_last_offset_is_not_read(device, regime, form, enabled):
    check_nan_past_the_groups(form, regime, device, enabled)


@on_gpu
@each_regime
@each_form
def test_offsets_that_fall_or_pass_the_end(device, regime, form):
    """The operands lie between bands of NaN, which a read outside them would bring in."""

    def banded(x):
        band = x.new_full((1 << 18,), math.nan)
        return torch.cat([band, x.flatten(), band])[len(band) : -len(band)].view(x.shape)

    a, b, ends = normal_inputs(form, *REGIMES[regime], device)
    half = ends[-1] // 2
    for start in ([half, 7, -5, half + 1], [-(2**31), half, ends[-1] + 1, 3], [5, 2**31 - 1, 0, 9]):
        check(banded(a), banded(b), [*start, *ends[4:]])


@on_gpu
@each_regime
@each_form
def test_the_same_bits_twice_by_name_and_enabled(device, regime, form):
    a, b, ends = normal_inputs(form, *REGIMES[regime], device)
    offs = offsets(ends, device)
    first = with_gradients(a, b, offs)
    for enabled in (False, True):
        assert all(map(torch.equal, first, with_gradients(a, b, offs, first[3], enabled)))


@on_gpu
@each_regime
@each_form
@by_name_and_enabled
def test_nothing_waits_and_a_graph_replays_on_new_offsets(device, regime, form, enabled):
    groups = REGIMES[regime][0]
    a, b, ends = normal_inputs(form, *REGIMES[regime], device)
    offs, graph = offsets(ends, device), torch.cuda.CUDAGraph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        seed = with_gradients(a, b, offs, None, enabled)[3]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        outputs = with_gradients(a, b, offs, seed, enabled)
    all_in_one, halved = [0] * (len(groups) - 1) + [ends[-1]], [size // 2 for size in groups]
    for sizes in (groups[::-1], all_in_one, halved):
        ends = list(itertools.accumulate(sizes))
        offs.copy_(offsets(ends))
        a.normal_()
        graph.replay()
        assert_within_contract(outputs, a, b, ends)


@on_gpu
def test_a_full_gpu_does_without_workspace(device):
    a, b, ends = normal_inputs("m", [1000] * 4, 1024, 4096, device)
    offs = offsets(ends, device)
    room = 40 * MIB  # for the result, but not for split operands
    torch.cuda.reset_peak_memory_stats()
    ours(a, b, offs).fill_(math.nan)
    if torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= room:
        pytest.skip("this GPU's best kernel needs no workspace")
    with only_free(room):
        d = ours(a, b, offs)
    assert all(Reference(x, y).worst(part) <= 1 for part, x, y in each_group(d, a, b, ends))


@on_grouped_routes(CUDA)
@pytest.mark.parametrize("ends", [[1 << 18, 2 << 18, 3 << 18, 4 << 18], [7, 7, 1_000_001, 1 << 20]])
def test_long_groups_of_positive_data_sum_as_well_as_torchs_and_replay(device, ends):
    a, b = torch.rand(2, 1 << 20, 64, device=device)
    offs, graph = offsets([0] * 4, device), torch.cuda.CUDAGraph()
    ours(a.T, b, offs)
    with torch.cuda.graph(graph):
        result = ours(a.T, b, offs)
    offs.copy_(offsets(ends))
    graph.replay()
    for group, (begin, end) in enumerate(itertools.pairwise([0, *ends])):
        exact = a[begin:end].double().T @ b[begin:end].double()
        assert (result[group] - exact).norm() <= 6 * 2**-24 * exact.norm()
