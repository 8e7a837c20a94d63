"""torch's convolutions, with its signatures, on our kernels.

torch computes what the kernels do not cover: tensors that are not on a GPU with tensor cores,
most depthwise sums, other dtypes and subclasses. It also refuses most bad input, in its own words.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _extension  # noqa: F401  (loading it defines torch.ops.sgemm)
from ._torch_private import PLAIN_TYPES

_Ints = int | Sequence[int]

_convolution = torch.ops.sgemm._convolution.default
_convolution_same = torch.ops.sgemm._convolution_same.default


def _listed(values: _Ints) -> Sequence[int]:
    return values if isinstance(values, Sequence) else [values]


def _operands(
    axes: int, input: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """They are float32, and the input has a batch. None if the call is torch's."""
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if not all(type(x) in PLAIN_TYPES and not x.is_nested for x in tensors):
        return None
    device = input.device.type
    if device not in ("cpu", "cuda"):
        return None
    if torch.is_autocast_enabled(device):
        if torch.get_autocast_dtype(device) != torch.float32:
            return None
        tensors = [x.float() if x.dtype in (torch.float16, torch.bfloat16) else x for x in tensors]
    if any(x.dtype != torch.float32 for x in tensors):
        return None
    if weight.dim() != axes + 2 or input.dim() not in (axes + 1, axes + 2):
        return None
    batch = tensors[0] if input.dim() == axes + 2 else tensors[0].unsqueeze(0)
    return batch, tensors[1], None if bias is None else tensors[2]


def _plain(
    torchs: Callable[..., Tensor],
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: _Ints,
    padding: _Ints | str,
    dilation: _Ints,
    groups: int,
) -> Tensor:
    operands = _operands(axes, input, weight, bias)
    if operands is None or (isinstance(padding, str) and padding not in ("same", "valid")):
        return torchs(input, weight, bias, stride, padding, dilation, groups)
    stride, dilation = _listed(stride), _listed(dilation)
    if isinstance(padding, str) and padding == "same":
        result = _convolution_same(*operands, stride, dilation, groups)
    else:
        zeros = [0] * axes
        padding = zeros if isinstance(padding, str) else _listed(padding)
        result = _convolution(*operands, stride, padding, dilation, False, zeros, groups)
    return result if input.dim() == result.dim() else result.squeeze(0)


def _transposed(
    torchs: Callable[..., Tensor],
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: _Ints,
    padding: _Ints,
    output_padding: _Ints,
    groups: int,
    dilation: _Ints,
) -> Tensor:
    operands = _operands(axes, input, weight, bias)
    if operands is None or isinstance(padding, str):
        return torchs(input, weight, bias, stride, padding, output_padding, groups, dilation)
    lists = _listed(stride), _listed(padding), _listed(dilation)
    result = _convolution(*operands, *lists, True, _listed(output_padding), groups)
    return result if input.dim() == result.dim() else result.squeeze(0)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Ints = 1,
    padding: _Ints | str = 0,
    dilation: _Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv1d`, in true float32."""
    return _plain(F.conv1d, 1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Ints = 1,
    padding: _Ints | str = 0,
    dilation: _Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`, in true float32."""
    return _plain(F.conv2d, 2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Ints = 1,
    padding: _Ints | str = 0,
    dilation: _Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv3d`, in true float32."""
    return _plain(F.conv3d, 3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Ints = 1,
    padding: _Ints = 0,
    output_padding: _Ints = 0,
    groups: int = 1,
    dilation: _Ints = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose1d`, in true float32."""
    options = (stride, padding, output_padding, groups, dilation)
    return _transposed(F.conv_transpose1d, 1, input, weight, bias, *options)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Ints = 1,
    padding: _Ints = 0,
    output_padding: _Ints = 0,
    groups: int = 1,
    dilation: _Ints = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`, in true float32."""
    options = (stride, padding, output_padding, groups, dilation)
    return _transposed(F.conv_transpose2d, 2, input, weight, bias, *options)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Ints = 1,
    padding: _Ints = 0,
    output_padding: _Ints = 0,
    groups: int = 1,
    dilation: _Ints = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose3d`, in true float32."""
    options = (stride, padding, output_padding, groups, dilation)
    return _transposed(F.conv_transpose3d, 3, input, weight, bias, *options)
