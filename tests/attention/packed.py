"""Packs sequences into one call of attention, and holds each to the contract by itself."""

import itertools
from typing import NamedTuple

import torch

from tests.support.output_checks import check_all
from torch_sgemm._tools.attention import Contract

UNMASKED, TOP_LEFT, BOTTOM_RIGHT = MASK_TYPES = range(3)


class Packing(NamedTuple):
    query_starts: torch.Tensor
    key_starts: torch.Tensor
    aligns_ends: bool
    most_queries: int


class Packed:
    """Each sequence is the Inputs of a batch of one, and `inputs` has them one after another."""

    def __init__(self, sequences, mask_type=UNMASKED, most_queries=None):
        def joined(name):
            tokens = [getattr(x, name).transpose(1, 2) for x in sequences]
            return torch.cat(tokens, 1).transpose(1, 2)

        self.sequences, self.mask_type = sequences, mask_type
        self.inputs = sequences[0].but(
            **{name: joined(name) for name in ("query", "key", "value", "gradient")},
            is_causal=mask_type != UNMASKED,
        )
        self.queries, self.keys = zip(*(x.scores_shape[2:] for x in sequences), strict=True)
        starts = [[0, *itertools.accumulate(x)] for x in (self.queries, self.keys)]
        self.packing = Packing(
            *torch.tensor(starts, dtype=torch.int32, device=self.inputs.query.device),
            mask_type == BOTTOM_RIGHT,
            most_queries or max(self.queries),
        )

    @classmethod
    def of(cls, lengths, case, mask_type=UNMASKED, most_queries=None, device="cpu"):
        def sequence(seed, queries, keys):
            x = case.but(queries=queries or 1, keys=keys or 1, seed=seed).inputs(device)
            return x.but(
                **{name: getattr(x, name)[:, :, :queries] for name in ("query", "gradient")},
                **{name: getattr(x, name)[:, :, :keys] for name in ("key", "value")},
            )

        return cls([sequence(i, *pair) for i, pair in enumerate(lengths)], mask_type, most_queries)

    def fused_op(self, q, k, v, **_):
        *starts, _, most_queries = self.packing
        tensors, starts = (x.transpose(1, 2) for x in (q, k, v)), (x.to(q.device) for x in starts)
        return torch.ops.aten._efficient_attention_forward(
            *tensors, None, *starts, most_queries, max(self.keys), 0.0, self.mask_type, True
        )[0].transpose(1, 2)

    def run(self, attention):
        """The outputs of each sequence."""
        parts = {
            name: x.split(self.keys if name in ("dK", "dV") else self.queries, 2)
            for name, x in self.inputs.run(attention).items()
        }
        return [dict(zip(parts, xs, strict=True)) for xs in zip(*parts.values(), strict=True)]

    def check(self, outputs):
        labelled, found = [], []
        for inputs, own in zip(self.sequences, outputs, strict=True):
            queries, keys = inputs.scores_shape[2:]
            if not queries * keys:
                assert not any(x.any() for x in own.values())
                continue
            shift = keys - queries if self.packing.aligns_ends else 0
            allowed = inputs.query.new_ones(queries, keys, dtype=torch.bool).tril(shift)
            labelled.append(((queries, keys), inputs.but(mask=allowed if self.mask_type else None)))
            found.append(own)
        check_all(labelled, lambda _: found.pop(0), Contract)
