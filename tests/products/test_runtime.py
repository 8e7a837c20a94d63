"""The ops among streams, graphs, threads, contexts and processes."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import torch_sgemm
from tests.support.routes import run_python
from tests.support.tensors import DTYPES, assert_near, precise, randn
from torch_sgemm._tools import plans as _plans


def test_import_changes_no_aten_kernel_and_a_forked_child_can_work():
    run_python("""
        import os, torch
        before = torch._C._dispatch_dump("aten::mm")
        import torch_sgemm
        assert torch._C._dispatch_dump("aten::mm") == before
        torch_sgemm.enable()
        assert not torch.cuda.is_initialized()
        if os.fork():
            raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
        assert not torch.cuda._is_in_bad_fork()
        x = torch.ones(4, 4, device="cuda" if torch.cuda.is_available() else "cpu")
        assert torch_sgemm.mm(x, x).tolist() == (x @ x).tolist() == [[4] * 4] * 4
    """)


@pytest.mark.gpu
def test_a_product_may_be_the_first_cuda_work_of_a_thread():
    a, b = randn("cuda", (2048, 1024), (1024, 2048), grad=True)

    def gradient():
        product = torch_sgemm.mm(a, b)
        return product.grad_fn(product)[0]

    expected = gradient()  # this fills the allocator's cache, so the thread calls no cudaMalloc
    gradient()
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(gradient).result(), expected)


@pytest.mark.gpu
def test_work_goes_to_the_current_stream():
    a, b = torch.zeros(512, 512, device="cuda"), torch.ones(512, 512, device="cuda")

    def work():
        return torch.ops.sgemm.add(torch_sgemm.mm(a, b), torch_sgemm.transpose(a))

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        work()  # loading a kernel would wait for the GPU
        torch.cuda._sleep(50_000_000)
        a.fill_(1)
        assert work().eq(513).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_forward_and_backward_replay_in_a_cuda_graph(dtype):
    inputs = randn("cuda", (2, 512, 768), (1024, 768), (1024,), dtype=dtype, grad=True)

    def step():
        y = torch_sgemm.linear(*inputs)
        return y.detach(), *torch.autograd.grad(y, inputs, y)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture fails if anything waits for the GPU
        captured = step()
    with torch.no_grad():
        units = torch.logspace(-6, 6, 768, device="cuda")
        inputs[0].mul_(units)
        inputs[1].div_(units)
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@pytest.mark.gpu
def test_tensors_on_a_gpu_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ["cuda:0", "cuda:1"]:
        a, b = randn(device, (1024, 1024), (1024, 1024))
        assert_near(torch_sgemm.mm(a, b), precise(a) @ precise(b))
        assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_a_threads_first_product_stays_in_its_green_context():
    if tuple(map(int, torch.version.cuda.split("."))) < (12, 8):
        pytest.skip("torch's green contexts need CUDA 12.8")
    run_python("""
        import ctypes, torch, torch_sgemm
        from torch_sgemm._tools.products.accuracy import contract_error

        def current_context():
            context = ctypes.c_void_p()
            assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
            return context.value

        # So long a K makes the split pass use clusters.
        a, b = torch.randn(256, 16384, device="cuda"), torch.randn(16384, 256, device="cuda")
        kernel = [kernel.name for kernel in torch_sgemm.kernels() if kernel.usable][-1]
        green = torch.cuda.GreenContext.create(num_sms=8, device_id=0)
        green.set_context()
        before = current_context()
        result = torch_sgemm.mm(a, b, kernel=kernel)
        assert current_context() == before
        green.pop_context()
        assert contract_error(result, a, b) <= 1
    """)


@pytest.mark.gpu
def test_a_whole_hopper_gpu_launches_clusters_of_sixteen():
    facts = _plans.device_facts()
    if facts.code_capability != 90 or facts.sm_count < 100:
        pytest.skip("needs a whole Hopper GPU")
    assert facts.cluster_blocks == 16


def test_the_version_is_the_projects():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert f'\nversion = "{torch_sgemm.__version__}"\n' in project
