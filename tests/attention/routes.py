"""What the tests of attention's binding share."""

import functools
import math

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.backend import invented_hopper
from tests.support.gpu_room import skip_unless_it_runs
from tests.support.routes import CUDA, on_routes, reasons_for
from tests.support.tensors import assert_near, precise, randn, with_gradients
from torch_sgemm import scaled_dot_product_attention as attention

skip_unfit_gpu = functools.partial(skip_unless_it_runs, "attention")
on_attention_routes = on_routes("lowered", CUDA, skip_unfit_gpu=skip_unfit_gpu)
on_gpu = on_routes(CUDA, skip_unfit_gpu=skip_unfit_gpu)
TURING = invented_hopper(
    capability=75, code_capability=75, has_wgmma=False, shared_per_block=64 << 10
)
ADA = invented_hopper(capability=89, code_capability=80, has_wgmma=False, shared_per_block=99 << 10)


def without_flash():
    """The CPU then runs grouped queries unfused, as older torch does on a GPU."""
    return sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def reference(q, k, v, mask=None, *, is_causal=False, scale=None, enable_gqa=False, factors=1):
    """Attention from its definition, in the inputs' dtype. `factors` are those of dropout."""
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        logits = logits + mask if mask.is_floating_point() else logits.where(mask, -math.inf)
    if is_causal:
        logits = logits.where(torch.ones(logits.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    is_empty = logits.isneginf().all(-1, keepdim=True)
    return (logits.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0) * factors) @ v


def exact(x):
    return x.cpu() if isinstance(x, torch.Tensor) and x.dtype == torch.bool else precise(x)


def assert_matches_float64(function, *inputs, **options):
    results = with_gradients(function, *inputs, **options)
    assert_near(results, with_gradients(reference, *map(exact, inputs), **options))
    return results


def worth_taking(device, kv_heads=4, longer=0, grad=True):
    """Q, K and V, which on a GPU are large enough for enable() to take."""
    tokens, size = (1024 + longer, 64) if device == "cuda" else (8 + longer, 8)
    shapes = [(2, tokens, heads, size) for heads in (4, kv_heads, kv_heads)]
    return [torch.randn(s, device=device).transpose(1, 2).requires_grad_(grad) for s in shapes]


def outcomes(counts, direction=""):
    return reasons_for("scaled_dot_product_attention" + direction, counts)


def fused_op(q, k, v, bias=None, dropout_p=0.0, is_causal=False, **options):
    """torch's innermost fused op, which its function reaches only on a GPU."""
    trains = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (q, k, v, bias)
    )
    if bias is not None:
        bias = bias.expand(*q.shape[:3], k.shape[2])
    tensors = (x.transpose(1, 2) for x in (q, k, v))
    arguments = (*tensors, bias, None, None, None, None, dropout_p, int(is_causal), trains)
    return torch.ops.aten._efficient_attention_forward(*arguments, **options)[0].transpose(1, 2)


def grouped(device, grad=True):
    """Q, K, V and a bias with a row that is all masked."""
    inputs = randn(device, (2, 4, 5, 3), (2, 2, 6, 3), (2, 2, 6, 2), (4, 5, 6))
    inputs[3][1, 2] = -torch.inf
    return [x.requires_grad_(grad) for x in inputs]


def dropout_factors(device, sizes, p):
    """What the next call would multiply its weights by: with V = I and no logits, its result."""
    *rows, keys = sizes
    zeros, eye = torch.zeros(*rows, 1, device=device), torch.eye(keys, device=device)
    factors = exact(attention(zeros, 0 * eye[:, :1], eye, dropout_p=p) != 0).double() / (1 - p)
    assert abs((factors == 0).double().mean() - p) < 0.15
    assert p == 0 or len(factors.flatten(0, 1).unique(dim=0)) == math.prod(sizes[:2])
    return factors


def ours_and_exact(device, p=0.0, **options):
    """Functions of grouped()'s inputs, with one and the same dropout on every call."""
    options["enable_gqa"] = True
    torch.manual_seed(7)
    factors = dropout_factors(device, (2, 4, 5, 6), p)

    def ours(*inputs):
        torch.manual_seed(7)
        return attention(*inputs, dropout_p=p, **options)

    return ours, lambda *inputs: reference(*inputs, factors=factors, **options)


OPTIONS = [{}, {"is_causal": True, "scale": 0.3}, {"p": 0.4}]
