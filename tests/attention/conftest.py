import fcntl

import pytest
import torch

from torch_sgemm import _plans


@pytest.fixture
def device():
    if not _plans.device_facts(0).has_wgmma:
        pytest.skip("the attention kernels need a Hopper GPU")
    yield "cuda"
    if torch.cuda.memory_reserved() > 1 << 30:  # other workers share this GPU
        torch.cuda.empty_cache()


@pytest.fixture
def gpu_memory(device, tmp_path_factory):
    """For one worker at a time; the large products take the same lock."""
    with open(tmp_path_factory.getbasetemp().parent / "gpu_memory.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if torch.cuda.mem_get_info()[0] < 12 << 30:
            pytest.skip("needs 12 GiB of free GPU memory")
        yield
        torch.cuda.empty_cache()


@pytest.fixture
def nine_gigabytes(device, gpu_memory):
    memory = torch.empty(2**31 + 2**23, device=device)
    yield memory
    memory.untyped_storage().resize_(0)
