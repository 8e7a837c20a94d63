"""The attention kernels in the emulator, behind torch's signature, for 4-dimensional tensors."""

import math

import torch

from tests.emulator import span_of

ABSENT = torch.empty(0, 0, 0, 0)
OUTPUTS = ["out", "log_sums", "of_q", "of_k", "of_v", "of_logits", "kept", "is_plain"]


def _blank(*shape):
    return torch.full(shape, torch.nan)


class EmulatedAttention:
    """After a call, `kept` is dropout's mask, and backward will read `log_sums`. `plain_forward`
    and `plain_backward` are the guard's verdicts on each head of K, or NaN where it did not run.
    With a `packing` of tests/attention/packed.py, its tensors have a batch of one."""

    def __init__(self, emulator, seed=1, offset=0, packing=None):
        self._emulator, self._state, self._packing = emulator, (seed, offset), packing

    def batch_and_most_queries(self, q):
        packing = self._packing
        return (len(packing.query_starts) - 1, packing.most_queries) if packing else q.shape[::2]

    def __call__(
        self, q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
    ):
        heads = math.lcm(k.shape[1], v.shape[1])
        k, v = (
            x.repeat_interleave(heads // x.shape[1], 1) if x.shape[1] < heads else x for x in (k, v)
        )
        mask = None if attn_mask is None else attn_mask.expand(*q.shape[:3], k.shape[2])
        scale = q.shape[3] ** -0.5 if scale is None else scale
        needs_log_sums = torch.is_grad_enabled() and any(
            x is not None and x.requires_grad for x in (q, k, v, mask)
        )
        return _Function.apply(self, (scale, is_causal, dropout_p), needs_log_sums, q, k, v, mask)

    def launch(self, options, q, k, v, mask, gradient=ABSENT, **outputs):
        scale, is_causal, dropout_p = options
        bias = allowed = ABSENT
        if mask is not None and mask.dtype == torch.bool:
            allowed = span_of(mask).float().as_strided(mask.shape, mask.stride())
        elif mask is not None:
            bias = mask
        *starts, aligns_ends, _ = self._packing or (ABSENT, ABSENT, False, None)
        starts = [x.reshape(1, 1, 1, x.numel()) for x in starts]
        batch, _ = self.batch_and_most_queries(q)
        sizes = batch, q.shape[1], k.shape[1], q.shape[2], *k.shape[2:], v.shape[3]
        arguments = [*sizes, float(scale), is_causal, *self._state, float(dropout_p), aligns_ends]
        arguments.append(outputs["log_sums"].shape[2])
        written = [outputs.get(name, ABSENT) for name in OUTPUTS]
        for x in (q, k, v, bias, allowed, gradient, *starts, *written):
            arguments += span_of(x.detach()), x.stride(0) if len(x) == batch else 0, *x.stride()[1:]
        self._emulator.ask("attention", *arguments, out=[span_of(x.detach()) for x in written])


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, attention, options, needs_log_sums, q, k, v, mask):
        (batch, most), (heads, queries) = attention.batch_and_most_queries(q), q.shape[1:3]
        out = _blank(len(q), queries, heads, v.shape[3]).transpose(1, 2)
        log_sums = _blank(batch, heads, most + -most % 32, 1) if needs_log_sums else ABSENT
        kept = _blank(batch, heads, queries, k.shape[2]) if options[2] else ABSENT
        is_plain = _blank(batch, k.shape[1], 1, 1)
        attention.launch(
            options, q, k, v, mask, out=out, log_sums=log_sums, kept=kept, is_plain=is_plain
        )
        attention.kept, attention.plain_forward = kept.bool(), is_plain[..., 0, 0]
        attention.log_sums = log_sums
        ctx.call = attention, options, q, k, v, mask, out.clone(), log_sums
        return out

    @staticmethod
    def backward(ctx, gradient):
        attention, options, q, k, v, mask, out, log_sums = ctx.call
        names = ["of_q", "of_k", "of_v", "of_logits"]
        wanted = zip(names, (q, k, v, mask), ctx.needs_input_grad[3:], strict=True)
        gradients = {name: _blank(*x.shape) for name, x, is_needed in wanted if is_needed}
        is_plain = _blank(len(log_sums), k.shape[1], 1, 1)
        attention.launch(
            options,
            q,
            k,
            v,
            mask,
            gradient,
            out=out,
            log_sums=log_sums,
            is_plain=is_plain,
            **gradients,
        )
        attention.plain_backward = is_plain[..., 0, 0]
        return None, None, None, *map(gradients.get, names)
