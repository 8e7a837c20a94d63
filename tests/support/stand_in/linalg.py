"""As csrc/linalg's headers describe them, with NaN wherever they let a kernel leave anything."""

import numpy as np

from tests.support.stand_in.memory import array_at, matrices_at

ALL, LOWER, ABOVE_DIAGONAL = range(3)
WIDEST_PANEL = {"lu_panel": 64, "qr_panel": 32}
BLOCK_ROWS = {"lu_panel": 512, "qr_panel": 1024}


def substitute(p):
    triangle = matrices_at(p.triangle, p.batch, p.order, p.order)
    x = matrices_at(p.x, p.batch, p.order, p.columns)
    solution = x.astype(float)
    for k in range(p.order)[:: -1 if p.is_upper else 1]:
        if not p.has_unit_diagonal:
            solution[:, k] /= triangle[:, k, k, None]
        later = slice(0, k) if p.is_upper else slice(k + 1, p.order)
        solution[:, later] -= triangle[:, later, k, None] * solution[:, None, k]
    x[...] = solution


def factor(p):
    matrix = matrices_at(p.matrix, p.batch, p.order, p.order)
    info, work = array_at(p.info, [p.batch], dtype=np.int32), matrix.astype(float)
    for k in range(p.order):
        info[(info == 0) & ~(work[:, k, k] > 0)] = p.first_row + k + 1
        work[:, k:, k] /= np.sqrt(work[:, k, k, None])
        work[:, k + 1 :, k + 1 :] -= work[:, k + 1 :, k, None] * work[:, None, k + 1 :, k]
    failed = info[:, None, None]
    good = (failed == 0) | (p.first_row + np.arange(p.order) + 1 < failed)
    # The kernel's failed columns are finite, and so must not be mistaken for a factor.
    work = np.where(good, work, np.diag(np.full(p.order, np.inf)))
    matrix[...] = np.where(np.tri(p.order, dtype=bool), work, np.nan)


def copy(p):
    shape, lower = (p.batch, p.rows, p.cols), np.tri(p.rows, p.cols, dtype=bool)
    wanted = {ALL: lower | True, LOWER: lower, ABOVE_DIAGONAL: ~lower}[p.part]
    target = matrices_at(p.target, *shape)
    target[:, wanted] = matrices_at(p.source, *shape)[:, wanted] if p.source[0] else 0
    for index, failed in enumerate(array_at(p.info, [p.batch], dtype=np.int32) if p.info else []):
        target[index, lower & (np.arange(p.cols) + 1 >= failed) & (failed > 0)] = np.nan


def pivots_of(p, first, end):
    address, stride = p.pivots
    return array_at(address, (p.batch, end), (stride, 1), np.int32)[:, first:]


def panel_of(p):
    """Its columns from the top of the matrix, and a copy of the part to be factored."""
    assert p.cols <= WIDEST_PANEL[p.kind] and p.first + p.cols <= p.rows
    columns = matrices_at(p.matrix, p.batch, p.rows, p.first + p.cols)[..., p.first :]
    return columns, columns[:, p.first :].astype(float)


def lu_panel(p):
    (columns, work), each = panel_of(p), np.arange(p.batch)
    pivots, info = pivots_of(p, p.first, p.first + p.cols), array_at(p.info, [p.batch], None, "i")
    origins = np.tile(np.arange(p.first, p.rows), (p.batch, 1))
    for k in range(p.cols):
        row = k + np.abs(work[:, k:, k]).argmax(1)
        pivots[:, k] = p.first + row + 1
        for x in (work, origins):
            x[each, k], x[each, row] = x[each, row], x[each, k]
        pivot = work[:, k, k, None]
        info[(info == 0) & (pivot[:, 0] == 0)] = p.first + k + 1
        work[:, k + 1 :, k] /= np.where(pivot == 0, 1, pivot)
        work[:, k + 1 :, k + 1 :] -= work[:, k + 1 :, k, None] * work[:, None, k, k + 1 :]
    columns[each[:, None], origins] = work


def row_swaps(p):
    x, each = matrices_at(p.x, p.batch, p.rows, p.columns), np.arange(p.batch)
    steps = list(enumerate(pivots_of(p, p.first, p.end).T - 1, p.first))
    for k, row in steps[:: -1 if p.is_backward else 1]:
        row = np.where((row >= 0) & (row < p.rows), row, k)
        x[each, k], x[each, row] = x[each, row], x[each, k]


def qr_panel(p):
    (columns, work), end = panel_of(p), p.first + p.cols
    v, taus = np.zeros_like(work), np.zeros((p.batch, p.cols))
    for k in range(p.cols):
        head, tail = work[:, k, k], work[:, k + 1 :, k]
        reflects = tail.any(1)
        beta = np.where(reflects, -np.copysign(np.linalg.norm(work[:, k:, k], axis=1), head), head)
        taus[:, k] = np.where(reflects, (beta - head) / beta, 0)
        v[:, k, k], v[:, k + 1 :, k] = 1, tail / np.where(reflects, head - beta, 1)[:, None]
        later = work[..., k + 1 :]
        later -= taus[:, k, None, None] * v[..., k, None] * (v[:, None, :, k] @ later)
        work[:, k, k] = beta
    columns[:, p.first :] = work
    is_upper = ~np.tri(end, end, -1, dtype=bool)[:, p.first :]
    np.copyto(matrices_at(p.r, p.batch, end, end)[..., p.first :], columns[:, :end], where=is_upper)
    columns[:, : p.first], columns[:, p.first :] = 0, v
    matrices_at(p.taus, p.batch, 1, end)[:, 0, p.first :] = taus
    triangle = np.where(np.tri(p.cols, dtype=bool), v.swapaxes(1, 2) @ v, np.nan)
    triangle[:, range(p.cols), range(p.cols)] = 1 / taus
    matrices_at(p.triangle, p.batch, p.cols, p.cols)[...] = triangle


KERNELS = {
    kernel.__name__: kernel for kernel in (substitute, factor, copy, lu_panel, row_swaps, qr_panel)
}
