"""Times and checks ways to compute attention, each in turn with torch's."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_sgemm

from .._accuracy import torch_precision
from .._attention_contract import Attention, Contract, Inputs
from .._attention_contract.inputs import repeat_heads
from .._attention_shapes import AttentionShape
from .gpu import Gpu
from .measure import rows_under_contract
from .results import OUT_OF_MEMORY, Ceilings, PeakRow

OURS = "ours"


def baseline(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """torch's, on K and V repeated for each head: it has no fused float32 kernel for groups."""
    key, value = (repeat_heads(x, query.shape[1]) for x in (key, value))
    options["enable_gqa"] = False
    with torch_precision("ieee"):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)


def ours(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    with torch_precision("ieee"):
        return torch_sgemm.scaled_dot_product_attention(query, key, value, **options)


def passes(shape: AttentionShape) -> list[AttentionShape]:
    """Forward, and then with backward too. One query is a step of decoding, which has none."""
    return [
        dataclasses.replace(shape, backward=x) for x in (False, True) if shape.queries > 1 or not x
    ]


class _Workload(NamedTuple):
    inputs: Inputs
    contract: Contract


class AttentionBench(NamedTuple):
    gpu: Gpu
    ceilings: Ceilings
    seconds: float = 0.2  # of timed calls, for each row

    def rows(self, shape: AttentionShape, contenders: Mapping[str, Attention]) -> Iterator[PeakRow]:
        """For each pass, a row for each contender, after one for torch."""
        shapes = passes(shape)
        workload = None
        if shapes[-1].bytes <= self.gpu.properties.total_memory:
            with contextlib.suppress(torch.OutOfMemoryError):
                inputs = shapes[-1].inputs(self.gpu.device)
                workload = _Workload(inputs, Contract(inputs))
        for timed in shapes:
            needs_baseline = True
            for name, attention in contenders.items():
                rows = []
                with contextlib.suppress(torch.OutOfMemoryError):
                    if workload:
                        rows = self._compare(timed, workload, name, attention, needs_baseline)
                        needs_baseline = False
                yield from rows or [PeakRow(timed, name, OUT_OF_MEMORY)]

    def _compare(
        self,
        shape: AttentionShape,
        workload: _Workload,
        name: str,
        attention: Attention,
        with_baseline: bool,
    ) -> list[PeakRow]:
        inputs = workload.inputs if shape.backward else workload.inputs.but(gradient=None)
        theirs, own = (functools.partial(inputs.run, side) for side in (baseline, attention))
        rows = rows_under_contract(*self, shape, workload.contract, theirs, name, own)
        return rows if with_baseline else rows[1:]
