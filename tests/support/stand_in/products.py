"""As csrc/core/{problem,groups}.h, gemm/real_forms.h and ladder/memory_bound.h describe them."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F

from tests.support.stand_in.memory import array_at, matrices_at

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "root": lambda x: F.relu(x).sqrt(),
}


def multiply(launch):
    p = launch.problem
    d, result = matrices_at(p.d, p.batch, p.m, p.n), np.zeros((p.batch, p.m, p.n))
    if p.alpha != 0 and p.k > 0:
        a, b = matrices_at(p.a, p.batch, p.m, p.k), matrices_at(p.b, p.batch, p.k, p.n)
        assert not np.shares_memory(a, d) and not np.shares_memory(b, d)
        result += p.alpha * (a.astype(float) @ b)
    if p.beta != 0:
        result += p.beta * matrices_at(p.c, p.batch, p.m, p.n).astype(float)
    if p.activation.name != "none":
        result = ACTIVATIONS[p.activation.name](torch.tensor(result)).numpy()
    if p.needed.name != "both":  # the rest may be left as it is, or not
        assert p.m == p.n and p.b == (p.a[0], p.a[2], p.a[1], p.a[3]) and p.needed.name == "lower"
        result[:, ~np.tri(p.m, dtype=bool)] = np.nan
    d[...] = result


def spans(ends):
    """Offsets never fall, and slicing stops at the end of the axis."""
    bounds = itertools.accumulate([0, *ends], max)
    return [slice(*pair) for pair in itertools.pairwise(bounds)]


def multiply_groups(p):
    assert min(p.groups, p.m, p.n, p.k) >= 1 and p.a[3] == (p.b if p.cuts_k else p.d)[3] == 0
    a = matrices_at(p.a, 1, p.m, p.k)[0].astype(float)
    b = matrices_at(p.b, 1 if p.cuts_k else p.groups, p.k, p.n)
    d = matrices_at(p.d, p.groups if p.cuts_k else 1, p.m, p.n)
    d[...] = 0
    for group, span in enumerate(spans(array_at(p.ends, [p.groups], dtype=np.int32).tolist())):
        if p.cuts_k:
            d[group] = a[:, span] @ b[0, span]
        else:
            d[0, span] = a[span] @ b[group]


def transpose(p):
    source = matrices_at(p.source, p.batch, p.rows, p.cols)
    array_at(p.target, (p.batch, p.cols, p.rows))[...] = source.swapaxes(1, 2)


def add(p):
    if p.count:
        array_at(p.sum, [p.count])[...] = array_at(p.a, [p.count]) + array_at(p.b, [p.count])


def blocks_of(x, y, c, t):
    """As (batch, rows, 2, cols, 2)."""
    return np.stack([np.stack([x, c * y], -1), np.stack([-t * c * y, t * x], -1)], 2)


def parts_of(blocks, c, t):
    (p, q), (r, s) = blocks.transpose(2, 4, 0, 1, 3)
    return p + t * s, c * (q - t * r)


def complex_blocks(p):
    (address, *strides), sizes = p.entries, (p.batch, p.rows, p.cols)
    assert address % 8 == 0 and all(stride % 2 == 0 for stride in strides)
    x, y = (matrices_at((address + offset, *strides), *sizes) for offset in (0, 4))
    blocks = array_at(p.blocks, (p.batch, p.rows, 2, p.cols, 2))
    if p.makes_blocks:
        blocks[...] = blocks_of(x, y, p.c, p.t)
    else:
        x[...], y[...] = parts_of(blocks, p.c, p.t)


def lifted(x, is_left):
    norms = np.square(x.astype(float)).sum(-1, keepdims=True)
    parts = [-2 * x, norms, np.ones_like(norms)] if is_left else [x, np.ones_like(norms), norms]
    return np.concatenate(parts + [np.zeros_like(norms)] * (-(x.shape[-1] + 2) % 4), -1)


def lift(p):
    result = lifted(matrices_at(p.points, p.batch, p.rows, p.cols), p.is_left)
    array_at(p.lifted, result.shape)[...] = result


KERNELS = {"product": multiply, "groups": multiply_groups} | {
    kernel.__name__: kernel for kernel in (transpose, add, complex_blocks, lift)
}
