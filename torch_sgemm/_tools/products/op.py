"""Matrix products, symmetric ones included, as the tooling sees them."""

import functools
import random
from collections.abc import Iterator, Sequence

import torch

import torch_sgemm

from .. import plans
from ..draw import Draw
from ..protocol import Call, Device, Op, Outputs
from .hard_inputs import HARD_INPUTS
from .hostile import HOSTILE
from .inputs import Contract, Inputs, library_of
from .shapes import LAYOUTS, Shape, SymmetricShape, parse_shape
from .shapes_file import SUITE_FILE, read_shapes

SYMMETRIC_SUITE = {
    "symmetric": {
        "x@xT-4096": "4096x4096x4096:NT:symmetric",
        "x@xT-8192": "8192x8192x8192:NT:symmetric",
        "xT@x-4096": "4096x4096x4096:TN:symmetric",
        "x@xT-batch": "16x1024x1024x4096:NT:symmetric",
    }
}


class ProductOp(Op[Shape, Inputs]):
    name = "products"
    shape_type = Shape
    columns = ("batch", "m", "n", "k", "layout")
    grammar = "MxNxK or BATCHxMxNxK"
    example = "8192x3072x768:NT"
    hostile_shapes: Sequence[str] = (
        *("4096x4096x4096", "4096x4096x4096:TN", "2940x384x4328:TN"),  # large
        *("8192x8192x128:NT", "8192x8192x96", "8192x8192x40", "8192x8192x16"),  # short K
        *("1024x1024x1024:TN", "1000x1001x999", "896x896x1100:NT"),  # small
        *("128x4096x4096:NT", "32x14336x4096:NT", "16x14336x4096", "1048576x64x64:NT"),  # skinny
        *("96x512x512x64:NT", "96x512x64x512", "256x197x197x64:NT", "64x130x130x1000"),  # batched
        *("256x256x65536:TN", "64x64x1048576:TN", "200x70x100000:NT"),  # split-K
        "4096x4096x1024:NT:symmetric",
    )
    hostile_families = tuple(HOSTILE)
    costliest_families = ("all too large", "scattered")
    hard_inputs = HARD_INPUTS
    contract = Contract
    legend = (
        "the worst entry's error over the accuracy contract's bound, or the bias over its limit"
    )
    has_fixed_bound = True
    optional_columns = ("plan",)

    def parse_text(self, text: str) -> Shape | None:
        shape = parse_shape(text.removesuffix(":symmetric"))
        if not text.endswith(":symmetric"):
            return shape
        if shape.m != shape.n or shape.layout not in ("NT", "TN"):
            raise ValueError(f"{text!r}: a symmetric product has M = N, and the layout NT or TN")
        return SymmetricShape(**vars(shape))

    def suite(self) -> list[Shape]:
        return read_shapes(SUITE_FILE)

    def random_shapes(self, seed: int) -> Iterator[Shape]:
        """Of every kind and layout, and such that torch takes from about 50 to 300 us on Hopper."""
        rng = random.Random(seed)

        def size(least: int, most: int) -> int:
            multiple = rng.choice([1, 4, 8, 32])
            return max(int(2 ** rng.uniform(least, most)) // multiple * multiple, 1)

        while True:
            batch = rng.choice([1, 1, size(1, 10)])
            shape = Shape(size(3, 15), size(3, 15), size(3, 14), batch, rng.choice(LAYOUTS))
            if 35e-6 < max(shape.flops / 45e12, shape.bytes / 2.5e12) < 230e-6:
                yield shape

    def inputs(self, shape: Shape, device: Device, family: str = "normal", seed: int = 0) -> Inputs:
        (a, b), draw = shape.operands(device, seed), Draw(device, seed + 1)
        # A symmetric product's B is a view of A, and must not be altered a second time.
        HOSTILE[family](a, b.clone() if isinstance(shape, SymmetricShape) else b, draw)
        inputs = Inputs(a, b)
        return inputs.but(gradient=draw.normal(*inputs.result_shape)) if shape.backward else inputs

    def by_name(self, inputs: Inputs) -> Outputs:
        return inputs.run(torch_sgemm)

    def through_torch(self, inputs: Inputs) -> Outputs:
        return inputs.run(torch)

    def contenders(self, kernels: Sequence[str]) -> dict[str, Call]:
        return {x: functools.partial(Inputs.run, library=library_of(x)) for x in kernels}

    def plan(self, inputs: Inputs, contender: str, facts: plans.Device) -> str:
        return plans.describe(inputs.candidates(contender, facts)[0])
