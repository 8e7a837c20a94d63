"""The emulator holds these kernels to the stand-in's. tests/products runs both on a GPU."""

import itertools

import torch

from tests.kernels.layouts import laid_out
from tests.support.stand_in.products import blocks_of, lifted, parts_of

SHAPES = [(1, 1, 1), (3, 90, 2), (2, 35, 3), (2, 9, 33), (1, 11, 128), (2, 2, 1030)]


def test_complex_blocks_both_ways(emulator):
    signs = itertools.cycle(itertools.product([1, -1], repeat=2))
    for (batch, rows, cols), (c, t) in zip(SHAPES, signs, strict=False):
        parts = torch.randn(batch, rows + 1, 2 * cols + 2)[:, 1:, 2:]
        blocks = torch.randn(batch, 2 * rows, 2 * cols)

        def converted(out, x=parts, y=blocks, c=c, t=t):
            arguments = float(c), float(t), out is y, x, y
            return emulator.ask("complex blocks", *arguments, out=torch.empty(out.shape)).numpy()

        x, y = parts_of(blocks.view(batch, rows, 2, cols, 2).numpy(), c, t)
        result = converted(parts)
        assert (result[..., ::2] == x).all() and (result[..., 1::2] == y).all()
        expected = blocks_of(parts[..., ::2].numpy(), parts[..., 1::2].numpy(), c, t)
        assert (converted(blocks) == expected.reshape(blocks.shape)).all()


def test_lift(emulator):
    for shape, (layout, is_left) in itertools.product(SHAPES, [("dense", 1), ("aligned.T", 0)]):
        x = laid_out(torch.randn(shape), layout)
        expected = torch.tensor(lifted(x.numpy(), is_left), dtype=torch.float32)
        out = torch.full_like(expected, torch.nan).contiguous()
        emulator.ask("lift", is_left, x, out, out=out)
        assert torch.equal(out, expected), (shape, layout)
