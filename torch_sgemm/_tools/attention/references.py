"""What the contract compares with: torch's backends, and the size of each entry's terms."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_sgemm._torch_private import attention_math

from ..products.accuracy import torch_precision
from ..protocol import Outputs
from .inputs import Inputs, repeat_heads, with_four_dimensions

_CHUNK_SCORES = 1 << 25
_FUSED_ALIGNMENT = 8
_ALL = slice(None)

_Index = tuple[slice, ...]


def math_backend(inputs: Inputs, dtype: torch.dtype) -> Outputs:
    def compute(part: Inputs) -> Outputs:
        return part.run(lambda q, k, v, attn_mask, **_: _math(part, q, k, v, attn_mask)[0])

    with torch_precision("ieee"):
        return _by_chunks(compute, inputs, dtype)


def term_sizes(inputs: Inputs) -> Outputs:
    """For each entry of each output, the sum of the absolute values of its terms."""
    return _by_chunks(_term_sizes, inputs, torch.float64)


def fused_backend(inputs: Inputs) -> Outputs:
    """Only the outputs that it can give. It gets dense, padded copies, with K and V repeated."""
    if not inputs.fused_is_right or inputs.dropout_p or 0 in inputs.scores_shape:
        return {}
    on_gpu = inputs.query.is_cuda
    heads, size, value_size = inputs.query.shape[1], inputs.query.shape[3], inputs.value.shape[3]

    def padded(x: Tensor) -> Tensor:
        channels = x.shape[3] if on_gpu else max(size, value_size)  # the CPU's takes only one size
        channels += -channels % _FUSED_ALIGNMENT
        return _dense(functional.pad(repeat_heads(x, heads), (0, channels - x.shape[3])))

    def attention(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None, **_: Any) -> Tensor:
        if attn_mask is not None:
            attn_mask = with_four_dimensions(attn_mask)
            attn_mask = _dense(attn_mask.expand(-1, -1, *inputs.scores_shape[2:]))
        q, k, v = padded(q), padded(k), padded(v)
        result = functional.scaled_dot_product_attention(
            q, k, v, attn_mask, is_causal=inputs.is_causal, scale=inputs.logit_scale
        )
        return result[..., :value_size]

    gradient = None if inputs.gradient is None else _dense(inputs.gradient)
    # The flags are the whole process's, and torch chooses this backend unless it is switched off.
    flags = torch.backends.cuda
    is_on = flags.mem_efficient_sdp_enabled() if on_gpu else flags.flash_sdp_enabled()
    backend = SDPBackend.EFFICIENT_ATTENTION if on_gpu else SDPBackend.FLASH_ATTENTION
    with contextlib.nullcontext() if is_on else sdpa_kernel(backend):
        is_learned = inputs.mask_is_learned and on_gpu  # the CPU's has no gradient for a mask
        return inputs.but(gradient=gradient, mask_is_learned=is_learned).run(attention)


def _dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _math(
    part: Inputs, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The result, and the weights. Only this entry to the backend takes dropout's mask."""
    key, value = (repeat_heads(x, query.shape[1]) for x in (key, value))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dropout mask should only be used for testing")
        return attention_math(
            query, key, value, mask, part.dropout_p, dropout_mask=part.kept, scale=part.scale
        )


def _term_sizes(part: Inputs) -> Outputs:
    heads = part.query.shape[1]
    undropped = part.but(dropout_p=0.0, kept=None)
    weights = _math(undropped, part.query, part.key, part.value, part.mask)[1]
    kept = weights if part.kept is None else weights * part.kept / (1 - part.dropout_p)
    query, key, value = (repeat_heads(x, heads).abs() for x in (part.query, part.key, part.value))
    sizes = {"result": kept @ value}
    if part.gradient is None:
        return sizes

    def summed_over_group(x: Tensor, like: Tensor) -> Tensor:
        return x.unflatten(1, (like.shape[1], -1)).sum(2)

    gradient = part.gradient.abs()
    scores = kept * (gradient @ value.mT)
    scores += weights * scores.sum(3, keepdim=True)
    sizes["dQ"] = scores @ key * abs(part.logit_scale)
    sizes["dK"] = summed_over_group(scores.mT @ query, part.key) * abs(part.logit_scale)
    sizes["dV"] = summed_over_group(kept.mT @ gradient, part.value)
    if part.mask is not None and part.mask_is_learned:
        sizes["dMask"] = scores.sum_to_size(part.mask.shape)
    return sizes


def _by_chunks(compute: Callable[[Inputs], Outputs], inputs: Inputs, dtype: torch.dtype) -> Outputs:
    shapes = {"result": inputs.result_shape}
    shapes |= {name: x.shape for name, x in inputs.differentiated().items()}
    totals = {name: inputs.query.new_zeros(shape, dtype=dtype) for name, shape in shapes.items()}
    for chunk in _chunks(inputs):
        places = _places(inputs, chunk)
        for name, output in compute(_part(inputs, places, dtype)).items():
            with_four_dimensions(totals[name])[places[name]].add_(output)
    return totals


def _chunks(inputs: Inputs) -> Iterator[_Index]:
    """Of the batch, heads and queries. Each has all the heads, or one."""
    batch, heads, queries, keys = inputs.scores_shape
    if 0 in inputs.scores_shape:
        return
    rows = max(_CHUNK_SCORES // keys, 1)
    matrices = rows // max(queries, inputs.key.shape[3])  # K and V are repeated for each head
    steps = (matrices // heads, heads, queries) if matrices >= heads else (1, 1, rows)
    yield from itertools.product(
        *(
            [slice(start, min(start + step, count)) for start in range(0, count, step)]
            for count, step in zip((batch, heads, queries), steps, strict=True)
        )
    )


def _places(inputs: Inputs, chunk: _Index) -> dict[str, _Index]:
    """Where a chunk lies in each output, and so in the argument of the same shape."""
    batch, heads, _ = chunk
    places = {"result": chunk, "dQ": chunk}
    for name, x in {"dK": inputs.key, "dV": inputs.value}.items():
        group = inputs.query.shape[1] // x.shape[1]
        places[name] = batch, slice(heads.start // group, (heads.stop - 1) // group + 1)
    if inputs.mask is not None:
        sizes = with_four_dimensions(inputs.mask).shape[:3]
        places["dMask"] = tuple(s if n > 1 else _ALL for s, n in zip(chunk, sizes, strict=True))
    return places


def _part(inputs: Inputs, places: dict[str, _Index], dtype: torch.dtype) -> Inputs:
    """Its mask is additive, even if the whole is causal."""
    chunk, mask = places["result"], None
    if inputs.mask is not None:
        mask = with_four_dimensions(inputs.mask)[places["dMask"]]
    elif inputs.is_causal:
        queries, keys = (
            torch.arange(count, device=inputs.query.device) for count in inputs.scores_shape[2:]
        )
        mask = queries[chunk[2], None] >= keys
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)

    def converted(x: Tensor) -> Tensor:
        return x.to(dtype).contiguous()

    return inputs.but(
        query=converted(inputs.query[chunk]),
        key=converted(inputs.key[places["dK"]]),
        value=converted(inputs.value[places["dV"]]),
        gradient=None if inputs.gradient is None else converted(inputs.gradient[chunk]),
        mask=None if mask is None else mask.to(dtype),
        is_causal=False,
        kept=None if inputs.kept is None else inputs.kept[chunk],
    )
