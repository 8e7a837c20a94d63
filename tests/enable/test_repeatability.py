"""Attention, convolutions, LU and QR give the same bits on any stream or thread, and in a graph."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_sgemm
from tests.convolution.checks import GEOMETRIES, by_name, ours
from tests.support.backend import adjusted
from tests.support.gpu_room import skip_unless_it_runs
from tests.support.output_checks import differing
from torch_sgemm._tools import attention, convolution
from torch_sgemm._tools.linalg import decompositions

pytestmark = pytest.mark.gpu

ATTENTION = {
    "causal groups": attention.Case(700, 700, 128, batch=2, heads=8, key_heads=2, mask="causal"),
    "bias": attention.Case(200, 200, 32, batch=40, heads=4, mask="bias"),
    "key bias": attention.Case(300, 77, 256, batch=2, heads=4, mask="key_bias"),
    "both routes": attention.Case(
        300, 300, 64, heads=4, key_heads=2, mask="shared_bias", family="units_in_one_head"
    ),
    "short heads": attention.Case(49, 49, 32, batch=40, heads=4, mask="bias"),
    "repairs": attention.Case(300, 300, 128, family="faint_channels"),
    "few queries": attention.Case(1, 5000, 128, batch=2, heads=8, key_heads=2, backward=False),
}


CONVOLUTIONS = {
    "many pixels": convolution.Case(
        16, 64, 64, (56, 56)
    ),  # the weight's gradient is summed by many blocks
    "few repairs": GEOMETRIES["3 x 3, channels last"].but(family="few_dwarfed"),
    "many repairs": GEOMETRIES["strided groups"].but(family="many_dwarfed"),
    **{name: GEOMETRIES[name] for name in ("1 x 1", "1 x 1, strided", "transposed", "volume")},
}


DECOMPOSITIONS = {
    "tall LU": decompositions.Case("lu_factor", 3000, 200),
    "inverses": decompositions.Case("inv", 600, 600, batch=3),
    "tall QR": decompositions.Case("qr", 9000, 300),
    "QR in chunks": decompositions.Case("qr", 300_000, 40),
    "batch of QR": decompositions.Case("qr", 40, 70, batch=300),
    "reflectors": decompositions.Case("geqrf", 1500, 100, batch=2),
    "least squares": decompositions.Case("lstsq", 2500, 100),
}


CASES = ATTENTION | CONVOLUTIONS | DECOMPOSITIONS


@pytest.fixture(params=CASES)
def name(request):
    if request.param in DECOMPOSITIONS:
        skip_unless_it_runs("solvers")
    else:
        skip_unless_it_runs("attention" if request.param in ATTENTION else "convolutions")
    return request.param


@pytest.fixture
def inputs(name):
    return CASES[name].inputs("cuda")


def run(inputs):
    if hasattr(inputs, "query"):
        return inputs.run(torch_sgemm.scaled_dot_product_attention)
    if not hasattr(inputs, "solver"):
        return by_name(inputs)
    with adjusted(take=True), torch_sgemm.enable() as counts:
        outputs = inputs.run()
    assert "because" not in counts.report()
    return outputs


@pytest.mark.parametrize("name", CONVOLUTIONS, indirect=True)
def test_a_convolution_by_name_gives_the_bits_of_enable(inputs):
    """So the tests below, which call by name, do run our kernels."""
    assert differing(run(inputs), ours(inputs)) == []


def _flat_bits(outputs):
    return torch.cat([x.flatten() for x in outputs.values()]).view(torch.int32)


def test_repeats_on_streams_and_threads(inputs):
    expected = _flat_bits(run(inputs))
    torch.cuda.synchronize()

    def count_differences(thread):
        with torch.cuda.stream(torch.cuda.Stream()):
            return int(sum((_flat_bits(run(inputs)) != expected).sum() for _ in range(15)))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count_differences, range(3))) == [0] * 3


def test_what_free_memory_held_does_not_matter(inputs):
    expected = run(inputs)
    torch.cuda.empty_cache()
    litter = [torch.full((size,), math.nan, device="cuda") for size in [1 << 26, *[1 << 16] * 64]]
    del litter
    assert differing(run(inputs), expected) == []


def test_work_is_queued_on_the_current_stream_without_waiting(inputs):
    operand = next(x for x in ("value", "weight", "matrix") if hasattr(inputs, x))
    expected = run(inputs)
    late = torch.zeros_like(getattr(inputs, operand))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        late.copy_(getattr(inputs, operand))
        torch.cuda.set_sync_debug_mode("error")
        try:
            outputs = run(inputs.but(**{operand: late}))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert differing(outputs, expected) == []


def test_a_graph_replays_on_data_that_needs_other_repairs(name, inputs):
    if name in ATTENTION:
        op, families = attention, "units_in_v normal units_in_one_head tiny_gradient"
    elif name in CONVOLUTIONS:
        op, families = convolution, "many_dwarfed normal one_nan_pixel few_dwarfed tiny_gradient"
    else:
        op, families = decompositions, "mixed_units one_nan normal"
    run(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run(inputs)
    for seed, family in enumerate(families.split(), 1):
        new = CASES[name].but(family=family, seed=seed).inputs("cuda")
        for operand, x in vars(new).items():
            if isinstance(x, torch.Tensor):
                getattr(inputs, operand).copy_(x)
        graph.replay()
        assert differing(replayed, run(new)) == [], family
        assert op.Contract(new).failures(replayed) == {}, family
