"""torch's scaled dot product attention, with its signature, on our kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _extension  # noqa: F401  (loading it defines torch.ops.sgemm)
from ._torch_private import PLAIN_TYPES

_attention = torch.ops.sgemm._scaled_dot_product_attention.default


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, fused and in true float32.

    torch computes what the kernels do not cover: other dtypes, head sizes over 256, nested
    tensors, tensor subclasses, `context_parallel()`, the CPU's tensors, and before compute
    capability 8.0 all but short sequences and decoding.
    """
    tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    # context_parallel() replaces torch's function with one that attends to every rank's keys.
    is_sharded = F.scaled_dot_product_attention.__module__.startswith("torch.distributed")
    if all(type(x) in PLAIN_TYPES for x in tensors) and not is_sharded:
        return _attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
