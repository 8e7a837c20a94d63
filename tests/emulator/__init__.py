"""Runs the kernels' own source on the CPU, in a child process, under AddressSanitizer.

Tensors keep their strides and their alignment there. The compiled extension is not needed.
"""

import ast
import ctypes
import functools
import os
import struct
import subprocess
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.emulator.build import build


class Fault(AssertionError):
    """A kernel broke a rule of the GPU: a stray or misaligned access, or a deadlock."""


class Plan(NamedTuple):
    kernel: str
    tile: tuple  # m, n, k, matrices
    transposed: bool
    k_slices: int
    workspace_bytes: int
    cut: str  # "rows", "columns" or ""
    run: Callable

    def __repr__(self):
        return repr(self[:-1])


def _memory(dense):
    return (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())


def span_of(x):
    """The memory from a tensor's first entry to its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided([last + 1 if x.numel() else 0], [1])


def _encoded(x):
    """As read_real(), read_integer() or an Operand takes it. Entries of int32 go as their bits."""
    if not isinstance(x, torch.Tensor):
        return struct.pack("d" if isinstance(x, float) else "q", x)
    assert x.dtype in (torch.float32, torch.int32) and x.is_cpu
    x = x[(None,) * (3 - x.dim())]
    dense = x.contiguous()
    return struct.pack("7q", *x.shape, *x.stride(), x.data_ptr() % 64) + _memory(dense).raw


class Emulator:
    device = "cpu"
    sm_count = 4  # so few that small products already take several waves

    def __init__(self, overlay=None, gpu="hopper"):
        """`gpu` sets the instructions, the shared memory and the way of adding; see main.cpp."""
        self._command = [build(overlay), gpu]
        self._process = None

    def kernels(self):
        """The tiles of each kernel that the emulated GPU can run, by name."""
        return {name: [tuple(tile) for tile in tiles] for name, tiles in self.ask("kernels")}

    def plans(
        self,
        kernel,
        a,
        b,
        d,
        c=None,
        alpha=1,
        beta=0,
        workspace_cap=1 << 30,
        activation="none",
        needed="both",
    ):
        """Every way to compute d = activation(alpha a b + beta c), the chosen one first.

        Operands are matrices, or batches of one size. `c` has the shape of `d`, and may be `d`.
        """
        addend = 0 if c is None else 2 if c is d else 1
        last = ["none", "relu", "gelu", "root"].index(activation)
        gram = ["both", "lower", "upper"].index(needed) + 1 if a.mT.is_set_to(b) else 0
        numbers = workspace_cap, self.sm_count, addend, last, float(alpha), float(beta), gram
        operands = (a, b, d, c) if addend == 1 else (a, b, d)
        return self._list(f"product\n{kernel}", (*numbers, *operands), d)

    def group_plans(self, a, b, d, ends, workspace_cap=1 << 30):
        """The same for groups of rows if B is a batch, and of K if D is."""
        numbers = workspace_cap, d.dim() == 3, len(ends), *map(int, ends)
        return self._list("groups", (*numbers, a, b, d), d)

    def _list(self, request, arguments, d):
        def run(number):
            return self.ask(request, number, *arguments, out=d)

        found = self.ask(request, -1, *arguments)
        return [
            Plan(name, tuple(tile), bool(transposed), *rest, functools.partial(run, number))
            for number, (name, tile, transposed, *rest) in enumerate(found)
        ]

    def split(self, a, b, of_b, shape, k_slices=1):
        """fp16x3's first pass on A, or on B transposed, given its padded parts x rows x depth.

        Returns the high halves, the low halves, and each row's two factors and floor.
        """
        parts, rows, depth = shape
        out = torch.empty(parts, rows, 2 * depth + 3)
        self.ask("split", k_slices, of_b, a, b, out, out=out)
        return out.split([depth, depth, 1, 1, 1], -1)

    def transpose(self, x):
        out = torch.full(x.mT.shape, torch.nan)
        return self.ask("transpose", x, out, out=out)

    def add(self, a, b, out=None):
        """For contiguous vectors."""
        out = torch.full(a.shape, torch.nan) if out is None else out
        return self.ask("add", a, b, out, out=out)

    def close(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._errors.close()
            self._process = None

    def _start(self):
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        options = "detect_leaks=0:detect_stack_use_after_return=0:redzone=256:print_legend=0"
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env={**os.environ, "ASAN_OPTIONS": f"{options}:quarantine_size_mb=16"},
        )

    def ask(self, request, *arguments, out=None):
        """The answer fills `out`, a tensor or a list of them, or else is a Python literal."""
        if not self._process:
            self._start()
        self._process.stdin.write(b"".join([f"{request}\n".encode(), *map(_encoded, arguments)]))
        self._process.stdin.flush()
        reply = self._process.stdout
        line = reply.readline() if out is None else None
        targets = [] if out is None else out if isinstance(out, list) else [out]
        answers = [torch.empty(x.shape, dtype=x.dtype) for x in targets]
        for dense in answers:
            reply.readinto(_memory(dense))
        if reply.readline() != b"done\n":
            status = self._process.wait()
            self._errors.seek(0)
            report = self._errors.read()
            self.close()
            raise Fault(f"the emulator ended with status {status}:\n{report}")
        for target, dense in zip(targets, answers, strict=True):
            target.copy_(dense)
        return ast.literal_eval(line.decode()) if out is None else out
