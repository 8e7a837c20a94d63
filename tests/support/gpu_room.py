"""A GPU for a test, with much of its memory or with little."""

import contextlib
import fcntl
import gc

import pytest
import torch

from torch_sgemm._tools import plans

MIB = 1 << 20


def skip_unless_it_runs(*ops):
    """They are named as in torch_sgemm/_tools/ops.py."""
    for op in ops:
        if why := plans.obstacles()[op]:
            pytest.skip(f"{op}: {why}")


def need_gibibytes(count):
    if torch.cuda.mem_get_info()[0] < count << 30:
        pytest.skip(f"needs {count} GiB of free GPU memory")


@pytest.fixture
def gpu_memory(tmp_path_factory):
    """For one worker at a time."""
    with open(tmp_path_factory.getbasetemp().parent / "gpu_memory.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        need_gibibytes(12)
        yield
        torch.cuda.empty_cache()


@pytest.fixture
def nine_gigabytes(gpu_memory):
    memory = torch.empty(2**31 + 2**23, device="cuda")
    yield memory
    memory.untyped_storage().resize_(0)


def spread_out(memory, x, dim, place):
    """A copy of a small tensor whose last offset along `dim` is over 2^31."""
    strides = list(x.stride())
    strides[dim] = 4 * (2**29 // (x.shape[dim] - 1) + 1)
    return memory.as_strided(x.shape, strides, place * 2**17).copy_(x)


def with_peak_bytes(work):
    """What `work` returns, and the most memory that it held at once."""
    gc.collect()  # or an earlier test's tensors might be freed meanwhile
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return work(), torch.cuda.max_memory_allocated() - before


@contextlib.contextmanager
def only_free(free_bytes):
    """A new stream has no cached blocks, and the fraction limits the new ones."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.ones(2, 2, device="cuda").cfloat().matrix_power(2)  # cuBLAS takes its workspace
        allowed = torch.cuda.memory_reserved() + free_bytes
        torch.cuda.set_per_process_memory_fraction(allowed / total)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
            torch.cuda.synchronize()
