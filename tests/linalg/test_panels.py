"""The kernels of LU and QR in the emulator, where a panel of over 512 rows takes several blocks."""

import pytest
import torch

from tests.linalg.test_kernels import with_gaps

U = 2.0**-24


def swap(emulator, x, pivots, first, end, backward=False):
    return emulator.ask("swap", first, end, backward, x, pivots, out=torch.empty(x.shape))


def lu_panel(emulator, a, first=0, info=None):
    """The columns from `first` on, after their swaps; their pivots; and info."""
    cols = a.shape[-1]
    pivots = torch.zeros(len(a), cols, dtype=torch.int32)
    info = torch.tensor(info or [0] * len(a), dtype=torch.int32)
    operands = [with_gaps(a, by_columns=True), pivots, info]
    lu, pivots, info = emulator.ask("lu panel", first, cols - first, *operands, out=operands)
    assert lu[:, :first].equal(a[:, :first]) and lu[..., :first].equal(a[..., :first])
    lu = swap(emulator, lu[..., first:], pivots, first, cols)
    return lu[:, first:], pivots[:, first:] - first, info.tolist()


def qr_panel(emulator, a, first=0):
    """V, R, the taus and the triangle."""
    batch, _, cols = a.shape
    shapes = (cols, cols), (1, cols), (cols - first, cols - first)
    operands = [with_gaps(a, by_columns=True), *(torch.zeros(batch, *shape) for shape in shapes)]
    operands[-1].fill_(torch.nan)
    v, r, taus, s = emulator.ask("qr panel", first, *operands, out=operands)
    assert v[..., :first].equal(a[..., :first]) and not v[:, :first, first:].any()
    assert r[:, :first, first:].equal(a[:, :first, first:]) and not r[..., :first].any()
    assert not s.triu(1).any()
    return v[:, first:, first:], r[:, first:, first:], taus[:, 0, first:], s


def worst_column(error, a):
    return (error.norm(dim=-2) / a.double().norm(dim=-2).clamp(min=1e-300)).max()


@pytest.mark.parametrize(
    ("batch", "rows", "first", "cols"),
    [
        (2, 1, 0, 1),
        (2, 33, 0, 33),
        (1, 70, 6, 64),
        (1, 200, 40, 17),
        (3, 520, 3, 4),
        (1, 2048, 0, 5),
    ],
)
def test_lu_has_lapacks_pivots_and_factors(emulator, batch, rows, first, cols):
    torch.manual_seed(0)
    a = torch.randn(batch, rows, first + cols)
    lu, pivots, info = lu_panel(emulator, a, first)
    exact, lapacks = torch.linalg.lu_factor(a[:, first:, first:].double())
    assert pivots.equal(lapacks) and info == [0] * batch
    assert worst_column(lu - exact, exact) < 4 * cols * U


@pytest.mark.parametrize("rows", [12, 600])
def test_of_equal_entries_the_highest_after_the_swaps_is_the_pivot(emulator, rows):
    torch.manual_seed(0)
    a = torch.randint(-1, 2, (4, rows, 3)).float()
    a[:, -1, 0], a[:, -1, 1:] = 2, 0  # the first row is swapped to the very end
    lu, pivots, _ = lu_panel(emulator, a)
    exact, lapacks, _ = torch.linalg.lu_factor_ex(a.double())
    assert pivots.equal(lapacks) and lu.double().equal(exact)


def test_info_keeps_the_first_zero_pivot(emulator):
    torch.manual_seed(0)
    a = torch.randn(3, 7, 7)
    a[0, :, 3] = a[0, :, 5] = a[1, :, 3] = 0
    a[2, 4] = a[2, 6]
    lu, _, info = lu_panel(emulator, a, first=2, info=[0, 1, 0])
    assert info == [4, 1, 7] and lu.isfinite().all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_entry_spoils_only_its_own_matrix(emulator, bad):
    torch.manual_seed(0)
    a = torch.randn(2, 40, 6)
    a[0, 20, 2] = bad
    lu, pivots, _ = lu_panel(emulator, a)
    v, r, _, _ = qr_panel(emulator, a)
    assert pivots.min() >= 1 and pivots.max() <= 40
    for result in (lu, v, r):
        assert not result[0].isfinite().all()
        assert result[0, :, :2].isfinite().all() and result[1].isfinite().all()


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("first", "end", "columns", "by_columns"),
    [(0, 1, 1, True), (3, 40, 70, False), (10, 300, 9, True), (7, 600, 110, True)],
)
def test_swaps_in_any_order_and_out_of_range(emulator, first, end, columns, by_columns, backward):
    """The last case outgrows half of the emulator's L2, and so moves whole columns."""
    torch.manual_seed(0)
    x = torch.randn(2, end + 20, columns)
    pivots = torch.randint(-3, end + 25, (2, end), dtype=torch.int32)
    expected = x.clone()
    for matrix, partners in zip(expected, (pivots - 1).tolist(), strict=True):
        for k in range(first, end)[:: -1 if backward else 1]:
            if 0 <= partners[k] < len(matrix):
                matrix[[k, partners[k]]] = matrix[[partners[k], k]]
    assert swap(emulator, with_gaps(x, by_columns), pivots, first, end, backward).equal(expected)


def assert_stable(a, v, r, s):
    v, s = v.double(), s.double()
    q = torch.eye(*a.shape[1:]) - v @ torch.linalg.solve_triangular(
        s.mT, v[:, : a.shape[-1]].mT, upper=True
    )
    assert (q.mT @ q - torch.eye(a.shape[-1])).abs().max() < 16 * U
    assert worst_column(q @ r.double() - a, a) < 16 * U


@pytest.mark.parametrize(
    ("batch", "rows", "first", "cols"),
    [
        (2, 1, 0, 1),
        (2, 32, 0, 32),
        (1, 100, 70, 30),
        (1, 70, 3, 9),
        (3, 1030, 2, 3),
        (1, 4096, 0, 2),
    ],
)
def test_qr_has_lapacks_reflectors(emulator, batch, rows, first, cols):
    torch.manual_seed(0)
    a = torch.randn(batch, rows, first + cols)
    v, r, taus, s = qr_panel(emulator, a, first)
    a = a[:, first:, first:]
    exact, exact_taus = torch.geqrf(a.double())
    assert v.triu().equal(torch.eye(*a.shape[1:]).expand_as(a)) and not r.tril(-1).any()
    torch.testing.assert_close(v.tril(-1).double(), exact.tril(-1), rtol=0, atol=1e-5)
    torch.testing.assert_close(r.double(), exact[:, :cols].triu(), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(taus.double(), exact_taus, rtol=1e-5, atol=0)
    assert_stable(a, v, r, s)


SCALES = 10.0 ** torch.tensor([37, -37, 25, -25, 0, 8, -8, 0, 0, 0, 0, 0])
QR_INPUTS = {
    "zero": lambda a: a * 0,
    "triangular": torch.triu,
    "ones, whose noise shrinks to nothing": torch.ones_like,
    "equal columns": lambda a: a[..., :1].expand_as(a),
    "columns in any units": lambda a: a * SCALES,
    "rows in ever smaller units": lambda a: a * torch.logspace(0, -170, a.shape[1])[:, None],
    "subnormal below the diagonal": lambda a: a.triu() + a.tril(-1) * 1e-43,
}


@pytest.mark.parametrize("name", QR_INPUTS)
def test_qr_neither_overflows_nor_underflows(emulator, name):
    torch.manual_seed(0)
    a = QR_INPUTS[name](torch.randn(1, 50, 12)).contiguous()
    v, r, _, s = qr_panel(emulator, a)
    assert_stable(a, v, r, s)
    if name not in ("equal columns", "ones, whose noise shrinks to nothing"):
        exact = torch.geqrf(a.double())[0][:, :12]
        torch.testing.assert_close(r[0].diag().double(), exact[0].diag(), rtol=1e-4, atol=1e-42)


@pytest.mark.parametrize("scale", [1, -1, 4])
def test_qr_leaves_rounding_errors_of_a_copied_column_as_lapack_does(emulator, scale):
    """An exact zero would make lstsq raise, and sign(R) erase a column of Q."""
    torch.manual_seed(0)
    a = torch.randn(4, 84, 16).repeat_interleave(2, -1)
    a[..., 1::2] *= scale
    v, r, _, s = qr_panel(emulator, a)
    assert_stable(a, v, r, s)
    assert r.diagonal(0, 1, 2).all()


def test_qr_of_a_permutation_is_exact(emulator):
    torch.manual_seed(0)
    a = torch.eye(32)[torch.randperm(32)][None]
    assert qr_panel(emulator, a)[1].equal(torch.geqrf(a)[0].triu())
