"""Which kernel is in force, when `enable()` blocks on several threads end in any order.

Each `enable()` and `disable()` adds a request to one list, and the latest request decides. A block
that ends withdraws its own request, so it never restores one that has ended in the meantime.
"""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ._extension import _C


@dataclass(eq=False)
class Request:
    kernel: str | None  # None for torch's own
    owner: weakref.ref[object] | None = None  # while it lives, it may still begin a block
    is_block: bool = False
    verifier: Any = None  # with verify=True
    thread: int = field(default_factory=threading.get_ident)

    @property
    def is_statement(self) -> bool:
        """It has no end of its own, and can no longer get one."""
        return not self.is_block and (self.owner is None or self.owner() is None)


_lock = threading.RLock()  # the garbage collector may end a generator's block at any time
_requests: list[Request] = []
_verifiers: list[Any] = []  # the latest request's, and those of all open blocks


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


# A forked child has only the thread that forked, so no other may hold the lock then.
os.register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_renew_lock,
)


def current_kernel() -> str | None:
    with _lock:
        return _requests[-1].kernel if _requests else None


def check(*call: Any) -> float:
    """The binding calls this; see csrc/torch/common/sample.h."""
    return min((verifier.check(*call) for verifier in _verifiers), default=0)


def _apply() -> None:
    global _verifiers
    in_force = [x.verifier for x in _requests if x.verifier and (x.is_block or x is _requests[-1])]
    if in_force != _verifiers:
        _verifiers = in_force
        _C.set_sampling(bool(in_force))
    _C.override_aten(current_kernel())


def add(request: Request) -> None:
    with _lock:
        if request in _requests:
            _requests.remove(request)
        # Of a thread's two statements in a row, the first can never be in force again.
        own = [other for other in _requests if other.thread == request.thread]
        for earlier, later in itertools.pairwise(own):
            if earlier.is_statement and later.is_statement:
                _requests.remove(earlier)
        _requests.append(request)
        _apply()


def withdraw(request: Request) -> None:
    """Also withdraws the `enable()` and `disable()` statements inside the request's block."""
    with _lock:
        if request not in _requests:
            return
        for later in _requests[_requests.index(request) + 1 :]:
            if request.is_block and later.thread == request.thread and not later.is_block:
                _requests.remove(later)
        _requests.remove(request)
        _apply()


@contextlib.contextmanager
def block(kernel: str | None, verifier: Any = None) -> Iterator[None]:
    request = Request(kernel, is_block=True, verifier=verifier)
    add(request)
    try:
        yield
    finally:
        withdraw(request)
