"""Replaces the binding's back end: with the GPU under other rules, or with a stand-in for it."""

import contextlib
import functools
import math
import threading
from dataclasses import dataclass

from tests.support.stand_in import attention, convolution, linalg, memory, products
from torch_sgemm._extension import _C
from torch_sgemm._inspect import device_facts


@dataclass(eq=False)
class _Block:
    backend: object
    adjustments: dict
    stand_in: object


# Those that are open. The last one's back end is in force on every thread.
_blocks = [_Block(None, {}, None)]
_lock = threading.Lock()
_adjusted_gpu = functools.cache(_C.Backend)  # another thread may still use it after its block


def invented_hopper(**changes):
    facts = {
        "name": "Invented Hopper",
        "capability": 90,
        "code_capability": 90,
        "has_wgmma": True,
        "sm_count": 100,
        "shared_per_block": 227 << 10,
        "shared_per_sm": 228 << 10,
        "l2_bytes": 50 << 20,
        "fma_flops": 50e12,
        "tensor_ratio": 7.4,
        "bytes_per_second": 3e12,
    }
    return _C.Device(**facts | changes)


BEFORE_HOPPER = invented_hopper(capability=80, code_capability=80, has_wgmma=False)
VOLTA = invented_hopper(capability=70, code_capability=70, has_wgmma=False, tensor_ratio=0)


@contextlib.contextmanager
def _replaced(adjustments, stand_in):
    backend = _adjusted_gpu(**adjustments)
    if stand_in:
        backend = _C.StandIn(backend, stand_in.device, stand_in)
    block = _Block(backend, adjustments, stand_in)
    with _lock:
        _blocks.append(block)
        _C.replace_backend(backend)
    try:
        yield
    finally:
        with _lock:
            _blocks.remove(block)
            _C.replace_backend(_blocks[-1].backend)


def adjusted(**changes):
    """The back end in force, on every thread, but with another `scratch_cap`, `leaf_order` or
    `shared_bytes` for a block, or with answers in place of its estimates.

    `take`, `take_product`, `take_depthwise`, `span_images`, `unfuse` and `copy` are the Decisions
    of csrc/torch/common/backend.h. Each is True, False, a function that says which, or None for
    the estimate.
    """
    return _replaced(_blocks[-1].adjustments | changes, _blocks[-1].stand_in)


def gpu_under_test(shared_kib=None):
    """The GPU, on which enable() takes every product as on Hopper. With `shared_kib`, it has only
    that much shared memory for a block, and a launch that asks for more fails."""
    facts = device_facts()
    if shared_kib and facts.has_wgmma:
        raise SystemExit("--shared-kib needs a build for an older GPU, such as 8.0+PTX")
    changes = {"shared_bytes": shared_kib << 10} if shared_kib else {}
    if not _C.takes_every_product(facts):
        changes["take_product"] = True
    return adjusted(**changes) if changes else contextlib.nullcontext()


class StandIn:
    """In its block, CPU tensors take CUDA's route down to the launches, on an invented `device`.

    It computes each launch in float64 on its raw addresses, and fails if one breaks the rules of
    its kernel's header or reaches outside its operands. `kernels` has functions to call in place of
    that, by the launch's kind. Unless `adjustments` say otherwise, our kernels always win.
    """

    def __init__(
        self,
        device=None,
        kernels=(),
        free_bytes=math.inf,
        head_bytes=256,  # of attention's workspace
        least_bytes=64,  # of a convolution's
        **adjustments,
    ):
        self.device, self.free_bytes = device or invented_hopper(), free_bytes
        self.head_bytes, self.least_bytes = head_bytes, least_bytes
        self.kernels = {
            **products.KERNELS,
            **linalg.KERNELS,
            "attention": attention.Kernels(),
            "convolution": convolution.convolve,
        } | dict(kernels)
        usual = {"take": True, "take_product": True, "span_images": True, "unfuse": False}
        self.adjustments = usual | adjustments
        self.launches, self.drawn = [], 0

    def __enter__(self):
        self._block = _replaced(self.adjustments, self)
        self._block.__enter__()
        return self

    def __exit__(self, *exception):
        self._block.__exit__(*exception)

    def run(self, work):
        with self:
            return work()

    def of_kind(self, kind):
        return [launch for launch in self.launches if launch.kind == kind]

    @property
    def problems(self):
        """Of the products."""
        return [launch.problem for launch in self.of_kind("product")]

    @property
    def sums(self):
        """What each launch of the convolution kernels computed."""
        return [launch.result for launch in self.of_kind("convolution")]

    def steps(self, name):
        """Of attention."""
        return [launch for launch in self.of_kind("attention") if launch.step == name]

    # The binding calls the rest; see csrc/torch/testing/module.cpp.

    def draw(self, count):
        self.drawn += count
        return 7, self.drawn - count

    def workspace_bytes(self, launch):
        if launch.kind in linalg.BLOCK_ROWS:
            blocks = math.ceil((launch.rows - launch.first) / linalg.BLOCK_ROWS[launch.kind])
            assert blocks <= self.device.sm_count
            return 256 * (blocks - 1)
        if launch.kind == "convolution":
            return self.least_bytes if self.least_bytes <= launch.cap else None
        return launch.batch * launch.heads * self.head_bytes * (1 + (launch.step != "forward"))

    def allocate(self, size):
        if size > self.free_bytes:
            raise MemoryError

    def launch(self, launch, storages, workspace):
        launch.storages, launch.workspace = storages, workspace
        if launch.kind in ("attention", "convolution") and workspace[0]:
            assert workspace[1] == self.workspace_bytes(launch)
        self.launches.append(launch)
        with memory.of(launch):
            self.kernels[launch.kind](launch)


def problems_of(work, **options):
    """The Problems that `work` comes to on a stand-in, which computes them too."""
    with StandIn(**options) as gpu:
        work()
    return gpu.problems


def skip(launch):
    """A kernel for launches that are only looked at."""
