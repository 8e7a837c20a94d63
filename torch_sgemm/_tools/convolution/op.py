"""Convolutions, as the tooling sees them."""

import contextlib
import random
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import torch
from torch.nn import functional

import torch_sgemm

from ..plans import forced
from ..protocol import Device, Op, Outputs, Part, of_families
from ..sizes import log_uniform
from . import FAMILIES, HARD_INPUTS, Case, Contract, Inputs
from .settings import float32_cudnn
from .shapes import LAYOUTS, SIZE_COLUMNS, ConvolutionShape, parse_shape

SUITE = {
    "dense": {
        "resnet-56": "64x64x64:56x56:3",
        "resnet-14": "128x256x256:14x14:3",
        "resnet-down": "64x128x256:56x56:3:stride=2",
        "unet-128": "8x256x256:128x128:3",
        "unet-64": "8x640x640:64x64:3",
        "volume-64": "2x64x64:64x64x64:3",
        "audio-dilated": "16x512x512:8192:7:dilation=3",
    },
    "pointwise": {
        "bottleneck": "64x256x1024:28x28:1",
        "patches": "64x3x1024:224x224:16:stride=16",
    },
    "thin": {
        "stem": "64x3x64:224x224:7:stride=2",
        "depthwise": "64x384x384:28x28:7:groups=384",
    },
}
LEAST_FLOPS, MOST_FLOPS, MOST_BYTES = 5e8, 3e11, 1 << 29  # of a random shape

_GEOMETRIES = [
    Case(2, 72, 40, (13, 15)),
    Case(3, 24, 136, (150,), filter=1, padding=0),
    Case(2, 40, 24, (3, 4, 5), stride=2, groups=2, transposed=True, layout="channels_last"),
]


def _one_sum(inputs: Inputs, name: str, module: ModuleType) -> Callable[[], Outputs]:
    """A call that computes that output and nothing else."""
    convolve = inputs.bound(module)
    operands = {"dInput": inputs.input.detach(), "dWeight": inputs.weight.detach()}
    if name == "result":
        return lambda: {name: convolve(*operands.values())}
    leaf = operands[name].requires_grad_()
    result = convolve(*operands.values())
    return lambda: {name: torch.autograd.grad(result, leaf, inputs.gradient, retain_graph=True)[0]}


class ConvolutionOp(Op[ConvolutionShape, Inputs]):
    name = "convolutions"
    shape_type = ConvolutionShape
    columns = (*SIZE_COLUMNS, "layout")
    grammar = "BATCHxINxOUT:SIZE:FILTER"
    example = "8x64x128:56x56:3:stride=2"
    classes = SUITE
    hostile_shapes = (
        "16x64x64:56x56:3:backward",
        "32x256x256:14x14:3:channels_last:backward",
        "16x128x256:56x56:3:stride=2:backward",
        "16x256x1024:28x28:1:backward",
    )
    hostile_families = (*FAMILIES, "all NaN")
    costliest_families = ("many_dwarfed", "uneven_pixels")
    hard_inputs = of_families(FAMILIES, *_GEOMETRIES) | HARD_INPUTS
    contract = Contract
    legend = (
        "the worst entry's error over the accuracy contract's bound, in the result or a gradient"
    )
    has_fixed_bound = True
    optional_columns = ("plan", "peak_megabytes")
    classes_under_enable = ("thin",)

    def parse_text(self, text: str) -> ConvolutionShape | None:
        return parse_shape(text)

    def random_shapes(self, seed: int) -> Iterator[ConvolutionShape]:
        """None is transposed, since that only swaps the result and the input's gradient."""
        rng = random.Random(seed)
        up_to = partial(log_uniform, rng)

        def channels() -> int:
            return rng.choice([up_to(64) + 1, 8 * up_to(128), 32 << rng.randrange(5)])

        while True:
            axes, longest = rng.choice([(1, 8192), (2, 64), (2, 64), (2, 64), (3, 16)])
            taps, stride = rng.choice([1, 1, 3, 3, 3, 3, 4, 5, 7]), rng.choice([1, 1, 1, 2])
            groups = rng.choice([*[1] * 8, 4, 32])
            shape = ConvolutionShape(
                up_to(256),
                groups * channels(),
                groups * channels(),
                "x".join([str(3 + up_to(4 * longest))] * axes),
                taps,
                stride,
                rng.choice([1, 1, 1, 1, 2, 4]) if taps > 1 else 1,
                groups,
                rng.choice(LAYOUTS),
                backward=True,
            )
            if LEAST_FLOPS <= shape.flops <= MOST_FLOPS and shape.bytes <= MOST_BYTES:
                yield shape

    def modes(self, shape: ConvolutionShape) -> list[ConvolutionShape]:
        return [shape.but(layout=layout, backward=True) for layout in LAYOUTS]

    def inputs(
        self, shape: ConvolutionShape, device: Device, family: str = "normal", seed: int = 0
    ) -> Inputs:
        if family == "all NaN":
            return shape.case.inputs(device).all_nan()
        return shape.case.but(family=family, seed=seed).inputs(device)

    def by_name(self, inputs: Inputs) -> Outputs:
        return inputs.run(torch_sgemm)

    def through_torch(self, inputs: Inputs) -> Outputs:
        return inputs.run(functional)

    def parts(self, inputs: Inputs) -> Iterator[Part]:
        for name in ["result"] if inputs.gradient is None else ["result", "dInput", "dWeight"]:
            yield Part(name, *(_one_sum(inputs, name, x) for x in (functional, torch_sgemm)))

    @contextlib.contextmanager
    def settings(self, is_timed: bool) -> Iterator[None]:
        """When they are checked, our kernels take even those that torch would do faster."""
        routing = contextlib.nullcontext() if is_timed else forced()
        with super().settings(is_timed), float32_cudnn(benchmark=is_timed), routing:
            yield
