"""The convolution kernels in the emulator, for the axes of the accuracy contract."""

from typing import NamedTuple

import torch

from tests.emulator import span_of

RESULTS = ["output", "input", "weight"]
UNIT_AXIS = (1, 1, 1, 1, 0, 1)


class Problem(NamedTuple):
    result: str
    batch: int
    groups: int
    in_channels: int  # of one group
    out_channels: int
    axes: list  # inputs, outputs, taps, stride, padding and dilation of each

    @classmethod
    def of(cls, result, axes, input, weight):
        groups = input.shape[1] // weight.shape[1]
        return cls(result, len(input), groups, weight.shape[1], len(weight) // groups, axes)

    def integers(self):
        result, *sizes, axes = self
        integers = [RESULTS.index(result), *sizes]
        for axis in [UNIT_AXIS] * (3 - len(axes)) + list(axes):
            integers += axis
        return integers


def places(emulator, problem, cuts):
    """For one channel, in panels that are halved `cuts` times. Returns reaches_every_input(), the
    inputs that have a place on a line of points, and each term's output, input and weight.

    An entry's number has two decimal digits for each index.
    """
    reaches_every_input, found = emulator.ask("convolution places", cuts, *problem.integers())
    inputs, terms = (sorted(x for x in found if type(x) is kind) for kind in (int, tuple))
    return reaches_every_input, inputs, terms


class EmulatedConvolution:
    def __init__(self, emulator, cap=1 << 30, sm_count=4):
        self._emulator, self._cap, self._limits = emulator, cap, (sm_count, cap)

    def needs(self, problem):
        """The workspace's bytes or None, and whether the kernels write every input."""
        return self._emulator.ask("convolution needs", *self._limits, *problem.integers())

    def launch(self, result, axes, output, input, weight, bias=None):
        """Computes the tensor that `result` names in place, as a caller of the kernels must."""
        problem = Problem.of(result, axes, input, weight)
        workspace_bytes, reaches_every_input = self.needs(problem)
        assert workspace_bytes <= self._cap
        target = (output, input, weight)[RESULTS.index(result)].fill_(torch.nan)
        if result == "input" and not reaches_every_input:
            target.movedim(1, -1)[...] = 0 if bias is None else bias

        arguments = [*self._limits, *problem.integers()]
        for x in (output, input, weight, torch.empty(0) if bias is None else bias):
            strides = *x.stride()[:2], *[0] * (5 - x.dim()), *x.stride()[2:]
            arguments += span_of(x), *strides
        self._emulator.ask("convolution", *arguments, out=span_of(target))
        return target

    def run(self, inputs):
        """The contract's outputs, but for the bias's gradient. Each is laid out like its peer."""
        axes, transposed = inputs.geometry.axes, inputs.geometry.transposed
        x, weight, gradient = inputs.input, inputs.weight, inputs.gradient
        if x.dim() < weight.dim():
            outputs = self.run(inputs.but(input=x[None], gradient=gradient[None]))
            return {name: y if name == "dWeight" else y[0] for name, y in outputs.items()}

        def launch(result, source, target, weight, bias=None):
            ends = (source, target) if transposed else (target, source)
            return self.launch(result, axes, *ends, weight, bias)

        forward, backward = ("input", "output") if transposed else ("output", "input")
        return {
            "result": launch(forward, x, torch.empty_like(gradient), weight, inputs.bias),
            "dInput": launch(backward, torch.empty_like(x), gradient, weight),
            "dWeight": launch("weight", x, gradient, torch.empty_like(weight)),
        }
