"""Runs a product down to its launches on the CPU, and checks their addresses and their result.

The caller's tensors lie far apart in one buffer of NaN. A launch may read only their entries and
write only the output's, or stay within the storage of a tensor that the call allocated.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from op_routes import compute

from torch_sgemm._extension import _C

ops = torch.ops.sgemm
MARGIN = 1 << 12  # floats around each tensor


@dataclass(frozen=True)
class Layout:
    """How a tensor lies in memory."""

    order: tuple[int, ...] = ()  # its dimensions, outermost first; by default as they come
    step: int = 1  # the innermost stride
    padding: int = 0  # added to each other stride
    repeats: tuple[int, ...] = ()  # dimensions of stride 0
    lazy: bool = False  # conjugated if it is complex, and else negated

    def strides(self, shape):
        strides, stride = [0] * len(shape), self.step
        for dim in reversed(self.order or range(len(shape))):
            if dim not in self.repeats:
                strides[dim] = stride
                stride = stride * max(shape[dim], 1) + self.padding
        return strides


def random_layout(chance, rank, may_repeat=True):
    dims = list(range(rank))
    transposed = dims[:-2] + dims[-2:][::-1]
    batch_innermost = dims[-2:] + dims[:-2]
    order = chance.choice([dims, transposed, batch_innermost, chance.sample(dims, rank)])
    return Layout(
        tuple(order),
        step=chance.choice([1, 1, 1, 2]),
        padding=chance.choice([0, 0, 0, 1]),
        repeats=tuple(dim for dim in dims if may_repeat and chance.random() < 0.06),
        lazy=may_repeat and chance.random() < 0.2,
    )


@dataclass(frozen=True)
class Case:
    """alpha a b + beta c. Each operand is a shape and a Layout."""

    a: tuple
    b: tuple
    c: tuple | str | None = None  # "out" for the output itself
    out: Layout | None = None
    alpha: complex = 1
    beta: complex = 1
    dtype: torch.dtype = torch.float32
    kernel: str = "auto"
    gradients: bool = False

    @property
    def shape(self):
        a, b = self.a[0], self.b[0]
        return (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])


def _offsets(shape, strides):
    offsets = np.zeros((), np.int64)
    for size, stride in zip(shape, strides, strict=True):
        offsets = offsets[..., None] + np.arange(size) * stride
    return offsets


class Arena:
    """One buffer that holds the named tensors, and knows which of its floats are whose."""

    def __init__(self, operands, dtype):
        width, self.places, end = dtype.itemsize // 4, {}, MARGIN
        for name, (shape, layout) in operands.items():
            offsets = width * _offsets(shape, layout.strides(shape))
            self.places[name] = end + offsets[..., None] + np.arange(width)
            end += int(offsets.max(initial=0)) + MARGIN
        self.memory = np.full(end, np.nan, np.float32)
        self.readable, self.writable = np.zeros(end, bool), np.zeros(end, bool)
        self.tensors, self.values = {}, {}
        numbers = np.random.default_rng(0)
        buffer = torch.from_numpy(self.memory).view(dtype)
        for name, (shape, layout) in operands.items():
            place = self.places[name]
            # Small integers, so that every order of summation gives the same, exact result.
            self.memory[place] = numbers.integers(-8, 9, place.shape)
            self.readable[place], self.writable[place] = True, name == "out"
            start = int(place.flat[0]) // width if place.size else 0
            x = buffer.as_strided(shape, layout.strides(shape), start)
            if layout.lazy:
                x = x.conj() if dtype.is_complex else x._neg_view()
            self.tensors[name] = x
            self.values[name] = x.to(torch.promote_types(dtype, torch.float64))

    def check_and_compute(self, p):
        views = [(p.a, p.m, p.k), (p.b, p.k, p.n), (p.c, p.m, p.n), (p.d, p.m, p.n)]
        for index, ((address, *strides), rows, cols) in enumerate(views):
            name, sizes = "ABCD"[index], (rows, cols, p.batch)
            if 0 in sizes or (name == "C" and p.beta == 0):
                continue
            offsets = _offsets(sizes, strides)
            assert offsets.min() == 0
            first = (address - self.memory.ctypes.data) // 4
            if 0 <= first < len(self.memory):
                allowed = self.writable if name == "D" else self.readable
                is_inside = first + offsets.max() < len(allowed) and allowed[first + offsets].all()
            else:
                storages = _C.intercepted_storages()
                # A transposed Problem has A and B the other way round.
                is_inside = any(
                    start != self.memory.ctypes.data
                    and start <= address < start + size - 4 * offsets.max()
                    for start, size in (storages[:2] if name in "AB" else [storages[index]])
                )
            assert is_inside, f"a launch goes outside {name}"
            assert name != "D" or len(set(offsets.flat)) == offsets.size, "D overlaps itself"
        compute(p)


def check(case, **interception):
    """`interception` holds keywords of `_C.intercept_problems`. Returns the launches."""
    operands = {"a": case.a, "b": case.b}
    if isinstance(case.c, tuple):
        operands["c"] = case.c
    if case.out:
        operands["out"] = (case.shape, case.out)
    if case.gradients:
        operands["seed"] = (case.shape, Layout())
    arena, launches, results = Arena(operands, case.dtype), [], []
    before = arena.memory.copy()

    def evaluate(tensors, product):
        addend = [tensors["out" if case.c == "out" else "c"]] if case.c else []
        inputs = [tensors["a"], tensors["b"], *addend]
        if not case.gradients:
            return [product(*inputs)]
        inputs = [x.detach().requires_grad_() for x in inputs]
        result = product(*inputs)
        return [result, *torch.autograd.grad(result, inputs, tensors["seed"])]

    def ours(a, b, c=None):
        arguments = ("matmul", a, b, c, case.alpha, case.beta, case.kernel)
        if not case.out:
            return ops._product(*arguments)
        ops._product_into(arena.tensors["out"], *arguments)
        return arena.tensors["out"]

    def exact(a, b, c=None):
        return case.alpha * (a @ b) + (0 if c is None else case.beta * c)

    def handle(problem):
        launches.append(problem)
        arena.check_and_compute(problem)

    try:
        _C.intercept_problems(
            handle, lambda: results.extend(evaluate(arena.tensors, ours)), **interception
        )
        for result, expected in zip(results, evaluate(arena.values, exact), strict=True):
            assert torch.equal(result.to(expected.dtype), expected), "wrong values"
        kept = ~arena.writable
        assert np.array_equal(arena.memory[kept], before[kept], equal_nan=True), "a stray write"
        assert launches or math.prod(case.shape) == 0
    except AssertionError as error:
        raise AssertionError(f"{error}: {case}") from error
    return launches
