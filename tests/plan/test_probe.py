"""The probe of the tensor cores: in the emulator, on a GPU, and what follows from its answer."""

from contextlib import closing

import pytest
import torch

import torch_sgemm
from tests.emulator import Emulator
from tests.support.backend import adjusted
from tests.support.routes import run_python
from torch_sgemm._extension import _C
from torch_sgemm._tools import plans


@pytest.mark.parametrize(
    ("gpu", "fraction_bits", "step"),
    [("hopper", 25, 16), ("ampere", 24, 8), ("ada", 24, 8), ("turing", 24, 8)],
)
def test_it_tells_the_models_of_the_sums_apart(gpu, fraction_bits, step):
    with closing(Emulator(gpu=gpu)) as emulator:
        assert emulator.ask("probe") == (fraction_bits, step, True, True)


@pytest.mark.gpu
def test_a_busy_gpu_gives_the_same_answer():
    facts = plans.device_facts()
    assert facts.tensor_sums in ("Ampere", "Hopper")
    *sums, clocks = _C.probe_tensor_cores(facts)
    x = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    for _ in range(10):
        for _ in range(4):
            x @ x
        *again, busy_clocks = _C.probe_tensor_cores(facts)
        assert (again, busy_clocks) == (sums, pytest.approx(clocks, rel=0.05))


@pytest.mark.gpu
def test_it_disturbs_no_capture_stream_or_allocator():
    run_python("""
        from concurrent.futures import ThreadPoolExecutor
        import torch
        from torch_sgemm._extension import _C

        x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
        x.add_(1)
        with torch.cuda.graph(graph), ThreadPoolExecutor(1) as thread:
            x.add_(1)
            before = torch.cuda.memory_stats()
            facts = thread.submit(_C.device_facts, 0).result()
            assert torch.cuda.memory_stats() == before
        graph.replay()
        assert facts.tensor_sums in ("Ampere", "Hopper") and x.tolist() == [2] * 4

        torch.cuda._sleep(2_000_000_000)
        _C.probe_tensor_cores(facts)
        assert not torch.cuda.current_stream().query()
    """)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["auto", "invariant", "fp16x3"])
def test_the_first_call_may_be_captured(kernel):
    run_python(f"""
        import torch, torch_sgemm

        x, graph = torch.randn(2, 2048, 2048, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = torch_sgemm.mm(*x, kernel="{kernel}")
        x.normal_()
        graph.replay()
        assert torch.equal(captured, torch_sgemm.mm(*x, kernel="{kernel}"))
        assert (captured - x[0].double() @ x[1].double()).abs().max() < 2e-3
    """)


@pytest.mark.gpu
def test_a_launch_fails_on_a_gpu_that_is_held_to_less_than_it_asks():
    x = torch.ones(512, 512, device="cuda")
    problem = plans.problem(x, x, torch.empty_like(x))
    plan = max(plans.candidates(problem, "large"), key=lambda plan: plan.variant.shared_bytes)
    with adjusted(shared_bytes=plan.variant.shared_bytes // 2):
        assert torch_sgemm.mm(x, x, kernel="ieee").eq(512).all()
        with pytest.raises(RuntimeError, match="bytes of shared memory"):
            plans.run(problem, plan)
