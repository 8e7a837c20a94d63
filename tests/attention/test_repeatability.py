"""The same bits on every run: on any stream or thread, and in a graph."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from attention_checks import differing, ours

from torch_sgemm._attention_contract import Case, Contract

pytestmark = pytest.mark.gpu
CASES = {
    "causal groups": Case(700, 700, 128, batch=2, heads=8, key_heads=2, mask="causal"),
    "bias": Case(200, 200, 32, batch=40, heads=4, mask="bias"),
    "key bias": Case(300, 77, 256, batch=2, heads=4, mask="key_bias"),
    "both routes": Case(
        300, 300, 64, heads=4, key_heads=2, mask="shared_bias", family="units_in_one_head"
    ),
    "few queries": Case(1, 5000, 128, batch=2, heads=8, key_heads=2, backward=False),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def flat_bits(outputs):
    return torch.cat([x.flatten() for x in outputs.values()]).view(torch.int32)


@each_case
def test_repeats_on_streams_and_threads_give_the_same_bits(device, case):
    inputs = case.inputs(device)
    expected = flat_bits(inputs.run(ours))
    torch.cuda.synchronize()

    def count_differences(thread):
        with torch.cuda.stream(torch.cuda.Stream()):
            return int(sum((flat_bits(inputs.run(ours)) != expected).sum() for _ in range(15)))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count_differences, range(3))) == [0] * 3


@each_case
def test_what_free_memory_held_does_not_matter(device, case):
    inputs = case.inputs(device)
    expected = inputs.run(ours)
    torch.cuda.empty_cache()
    litter = [torch.full((size,), math.nan, device=device) for size in [1 << 26, *[1 << 16] * 64]]
    del litter
    assert differing(inputs.run(ours), expected) == []


@each_case
def test_work_is_queued_on_the_current_stream_without_waiting(device, case):
    inputs = case.inputs(device)
    expected = inputs.run(ours)
    late = torch.zeros_like(inputs.value)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        late.copy_(inputs.value)
        torch.cuda.set_sync_debug_mode("error")
        try:
            outputs = inputs.but(value=late).run(ours)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert differing(outputs, expected) == []


@each_case
def test_a_graph_replays_on_data_that_changes_the_route(device, case):
    inputs = case.inputs(device)
    inputs.run(ours)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = inputs.run(ours)
    for seed, family in enumerate(["units_in_v", "normal", "units_in_one_head", "tiny_gradient"]):
        new = case.but(family=family, seed=seed + 1).inputs(device)
        for name in ("query", "key", "value", "gradient", "mask"):
            if getattr(new, name) is not None:
                getattr(inputs, name).copy_(getattr(new, name))
        graph.replay()
        assert differing(replayed, new.run(ours)) == [], family
        assert Contract(new).failures(replayed) == {}, family
