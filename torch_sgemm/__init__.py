"""Handwritten CUDA kernels for fast, true float32 products, attention, convolutions and solvers."""

import typing as _typing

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
from .functional import addmm, baddbmm, bmm, linear, matmul, mm, mv, transpose

if _typing.TYPE_CHECKING:
    from ._tools.observe.compare import compare
else:

    def __getattr__(name: str) -> object:
        """The tooling is imported only when it is used."""
        if name != "compare":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._tools.observe.compare import compare

        return compare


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
