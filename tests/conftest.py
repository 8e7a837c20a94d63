import gc
import os
from contextlib import nullcontext

import pytest
import torch

from tests.emulator import Emulator
from tests.support.backend import gpu_under_test
from tests.support.gpu_room import gpu_memory, nine_gigabytes  # noqa: F401
from torch_sgemm import disable

pytest.register_assert_rewrite(
    "tests.support.output_checks", "tests.support.routes", "tests.convolution.checks"
)
# On the CPU, inductor compiles only the glue around our ops. To vectorise that, it would first try
# each instruction set in a process of its own, and then read long headers for each kernel.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


def pytest_addoption(parser):
    parser.addoption(
        "--fuzz-cases", type=int, default=480, help="random products on each machine (default 480)"
    )
    parser.addoption(
        "--attention-cases", type=int, default=450, help="random calls of attention (default 450)"
    )
    parser.addoption(
        "--convolution-cases", type=int, default=450, help="random convolutions (default 450)"
    )
    parser.addoption(
        "--shared-kib", type=int, help="hold the GPU's blocks to so much shared memory, as 99 or 64"
    )
    parser.addoption(
        "--emulate", default="hopper", help="or ampere, ada, turing or blackwell, for the emulator"
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    # With more threads than cores, OpenMP spends most of its time spinning for one that has none.
    share = max(len(os.sched_getaffinity(0)) // len(specs), 1)
    os.environ.setdefault("OMP_NUM_THREADS", str(share))


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all that was imported


@pytest.fixture(autouse=True)
def _gpu_under_test(request):
    is_on_gpu = request.node.get_closest_marker("gpu")
    with gpu_under_test(request.config.getoption("shared_kib")) if is_on_gpu else nullcontext():
        yield


@pytest.fixture(autouse=True)
def leave_memory_to_other_workers():
    yield
    if torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def emulator(pytestconfig):
    emulator = Emulator(gpu=pytestconfig.getoption("emulate"))
    yield emulator
    emulator.close()


@pytest.fixture
def switch():
    """For tests that may leave enable() on."""
    yield
    disable()


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


@pytest.fixture
def one_thread():
    """torch's threads spend a tiny convolution waiting for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def plain_cpu_convolutions(monkeypatch, one_thread):
    """oneDNN and NNPACK pick their method by the CPU at hand, and may take Winograd's."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with torch.backends.nnpack.flags(enabled=False):
        yield
