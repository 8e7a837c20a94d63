"""Grouped products, as the tooling sees them. They are timed as a mixture of experts."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import plans
from ..draw import Draw
from ..products.inputs import Inputs
from ..products.op import ProductOp
from ..products.shapes import Shape
from ..protocol import Call, Device, Outputs
from ..sizes import log_uniform, parse_sizes
from .hard_inputs import HARD_INPUTS
from .inputs import GroupedInputs

SUITE = {
    "grouped": {
        "groups-8": "8:16384x4096x2048",
        "groups-64": "64:32768x1408x2048",
        "groups-128": "128:8192x768x2048",
    }
}


@dataclass(frozen=True)
class GroupedShape(Shape):
    """There are m rows in all, and each expert has a linear layer's weight."""

    layout: str = "NT"
    experts: int = 1

    @property
    def text(self) -> str:
        return f"{self.experts}:{self.sizes}"

    @property
    def bytes(self) -> int:
        return super().bytes + self.products * 4 * (self.experts - 1) * self.k * self.n

    def operands(self, device: Device, seed: int = 0) -> tuple[Tensor, Tensor]:
        draw = Draw(device, seed)
        return draw.normal(self.m, self.k), draw.normal(self.experts, self.n, self.k).mT

    def ends(self) -> list[int]:
        """Of groups from a quarter to seven quarters of the mean size, the same on every run."""
        shares = Draw("cpu", seed=0).uniform(1, 7, self.experts).double().cumsum(0)
        return (shares / shares[-1] * self.m).round().int().tolist()


class GroupedOp(ProductOp):
    name = "grouped"
    grammar = "GROUPS:MxNxK"
    example = "8:16384x4096x2048"
    hostile_shapes = ("8:4096x1024x1024:backward", "64:8192x512x1024:backward")
    hard_inputs = HARD_INPUTS
    legend = "the worst entry's error over the accuracy contract's bound, in any group"

    def parse_text(self, text: str) -> Shape | None:
        match [parse_sizes(part) for part in text.split(":")]:
            case [[experts], [m, n, k]]:
                return GroupedShape(m, n, k, experts=experts)
        return None

    def suite(self) -> list[Shape]:
        return self.named(SUITE)

    def random_shapes(self, seed: int) -> Iterator[Shape]:
        """torch takes only rows of whole 16 bytes."""
        rng = random.Random(seed)
        while True:
            m, n, k = (4 * log_uniform(rng, largest) for largest in (16384, 1024, 1024))
            experts, backward = log_uniform(rng, 128), rng.random() < 0.5
            shape = GroupedShape(m, n, k, experts=experts, backward=backward)
            if shape.flops <= 1e11 and shape.bytes <= 1 << 29:
                yield shape

    def inputs(self, shape: Shape, device: Device, family: str = "normal", seed: int = 0) -> Inputs:
        assert isinstance(shape, GroupedShape)
        plain = super().inputs(shape, device, family, seed)
        return GroupedInputs.of(plain.a, plain.b, plain.gradient, shape.ends())

    def through_torch(self, inputs: Inputs) -> Outputs:
        return inputs.run(torch.nn.functional)

    def contenders(self, kernels: Sequence[str]) -> dict[str, Call]:
        return {"auto": self.by_name}

    def plan(self, inputs: Inputs, contender: str, facts: plans.Device) -> str:
        return ""
