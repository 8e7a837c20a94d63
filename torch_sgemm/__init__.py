"""Handwritten CUDA kernels for fast, true float32 products, attention, convolutions and solvers."""

from . import _rules, linalg, nn  # noqa: F401  (importing _rules registers them)
from ._attention import scaled_dot_product_attention
from ._convert import convert
from ._convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from ._enable import disable, enable, is_enabled
from ._freeze import freeze, unfreeze
from ._grouped import grouped_mm
from ._inspect import explain, kernels
from ._tools.observe.compare import compare
from .functional import addmm, baddbmm, bmm, linear, matmul, mm, mv, transpose

__version__ = "0.1.0"

__all__ = [
    "addmm",
    "baddbmm",
    "bmm",
    "compare",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "disable",
    "enable",
    "explain",
    "freeze",
    "grouped_mm",
    "is_enabled",
    "kernels",
    "linalg",
    "linear",
    "matmul",
    "mm",
    "mv",
    "nn",
    "scaled_dot_product_attention",
    "transpose",
    "unfreeze",
]
