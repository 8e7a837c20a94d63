"""What the tests of the convolutions' binding share."""

import contextlib

import torch
import torch.nn.functional as F

import torch_sgemm
from tests.support.backend import StandIn
from tests.support.gpu_room import skip_unless_it_runs
from tests.support.routes import CUDA, on_routes, reasons_for
from tests.support.tensors import assert_near, channels_last, precise, randn, with_gradients

CONVOLUTION = ("convolution", "convolution, input's gradient", "convolution, weight's gradient")

on_convolution_routes = on_routes(
    "lowered", CUDA, skip_unfit_gpu=lambda: skip_unless_it_runs("convolutions")
)


def lowered(work, **options):
    """The StandIn on which `work` ran, with its `result`."""
    with StandIn(**options) as gpu:
        gpu.result = work()
    return gpu


@contextlib.contextmanager
def cudnn_tf32(is_allowed):
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, is_allowed
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def outcomes(counts):
    """Of the result and each gradient."""
    return [reasons_for(line, counts) for line in CONVOLUTION]


class Layer:
    """A call of a convolution but for its tensors. `options` are keywords of torch's function."""

    def __init__(self, size, taps, *, transposed=False, batch=2, channels=(2, 3), **options):
        self.name = f"conv{'_transpose' * transposed}{len(size)}d"
        self.options = options
        groups = options.get("groups", 1)
        inputs, outputs = channels  # of one group
        weight = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
        self.shapes = [(batch, groups * inputs, *size), (*weight, *taps), (groups * outputs,)]

    def __repr__(self):
        return f"{self.name} {self.shapes[:2]} {self.options}"

    def tensors(self, device="cpu", arrange=lambda x: x):
        """The input, the weight and the bias. `arrange` lays out the first two."""
        x, weight, bias = randn(device, *self.shapes)
        return [each.requires_grad_() for each in (arrange(x), arrange(weight), bias)]

    def ours(self, *tensors):
        return getattr(torch_sgemm, self.name)(*tensors, **self.options)

    def torchs(self, *tensors):
        return getattr(F, self.name)(*tensors, **self.options)


def assert_matches_float64(layer, tensors=None, function=None):
    """By name, unless another function is given. Returns the result and the gradients."""
    tensors = tensors or layer.tensors()
    results = with_gradients(function or layer.ours, *tensors)
    try:
        assert_near(results, with_gradients(layer.torchs, *map(precise, tensors)))
    except AssertionError as error:
        raise AssertionError(f"{layer}: {error}") from error
    return results


def strides_that_count(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


LAYERS = {
    "1d": Layer([9], [3], stride=2, padding=1),
    "2d": Layer([7, 6], [3, 2], stride=(2, 1), padding=(0, 2), dilation=(1, 2), groups=2),
    "3d": Layer([4, 5, 6], [2, 3, 1], stride=(1, 2, 3), padding=(1, 0, 1), dilation=(2, 1, 1)),
    "1d transposed": Layer([5], [2], transposed=True, stride=3, output_padding=2, groups=2),
    "2d transposed": Layer([7, 7], [3, 3], transposed=True, stride=2, padding=1, output_padding=1),
    "3d transposed": Layer([2, 3, 4], [3, 1, 2], transposed=True, stride=(1, 2, 2), dilation=[2]),
    "same": Layer([6, 7], [2, 4], padding="same", dilation=(2, 3)),
    "valid": Layer([6, 7], [2, 4], padding="valid", stride=2),
    "1 x 1": Layer([4, 5], [1, 1]),
}


ARRANGEMENTS = {
    "contiguous": lambda x: x,
    "channels last": channels_last,
    "every other": lambda x: x.repeat_interleave(2, -1)[..., 1::2],
    "some channels": lambda x: channels_last(torch.cat([x, x], 1))[:, x.shape[1] :],
    "one for the batch": lambda x: x[:1].expand(x.shape),
    "negated": lambda x: x._neg_view(),
    "batch last": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "cropped": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "axes swapped": lambda x: x.mT.contiguous().mT,
}
