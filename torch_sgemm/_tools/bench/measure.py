"""Times and checks ways to compute an op, each in turn with torch's."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

import torch_sgemm

from ..products.accuracy import torch_precision
from ..protocol import Call, Op, OpContract, OpShape, Outputs, worst_of
from .gpu import Gpu
from .results import OK, OUT_OF_MEMORY, TF32, TORCH, WRONG, Ceilings, Row


def tf32_reference(op: Op, card: Gpu) -> dict[str, Call]:
    """A contender that is not float32, on a GPU that has TF32."""
    return {TF32: torch_precision("tf32")(op.through_torch)} if card.facts.capability >= 80 else {}


class Bench(NamedTuple):
    gpu: Gpu
    ceilings: Ceilings
    seconds: float = 0.2  # of timed calls, for each row

    def rows(
        self,
        op: Op,
        shape: OpShape,
        kernels: Sequence[str] = (),
        peers: Mapping[str, Call] | None = None,
        inputs: Any = None,
    ) -> Iterator[Row]:
        """torch's row, each of ours, and each peer's; by default on normal values."""
        ours, contract, note = op.contenders(kernels), None, ""
        if under_enable := shape.group in op.classes_under_enable:
            ours, note = dict.fromkeys(ours, torch_sgemm.enable()(op.baseline)), "under enable()"
        if shape.bytes <= self.gpu.properties.total_memory:
            with contextlib.suppress(torch.OutOfMemoryError), op.settings(is_timed=True):
                inputs = inputs or op.inputs(shape, self.gpu.device)
                contract = op.contract(inputs)
        torchs = None
        for name, call in {**ours, **(peers or {})}.items():
            found: list[Row] = []
            with contextlib.suppress(torch.OutOfMemoryError), op.settings(is_timed=True):
                if contract:
                    sides = {TORCH: op.baseline, name: call}
                    found = self._compare(op, shape, inputs, contract, sides, torchs is None)
            if not found:
                yield Row(shape, name, OUT_OF_MEMORY)
                continue
            if torchs is None:
                yield (torchs := found[0])
            row = found[-1]
            if name in ours:
                row = row.but(plan=note or op.plan(inputs, name, self.gpu.facts))
            # This may be torch's own result, whose method owes nothing to our bound.
            is_excused = under_enable and row.bound_share < 2 * torchs.bound_share
            yield row.but(status=OK) if is_excused or name == TF32 else row

    def _compare(
        self,
        op: Op,
        shape: OpShape,
        inputs: Any,
        contract: OpContract,
        sides: Mapping[str, Call],
        with_first: bool,
    ) -> list[Row]:
        """Times the sides in turn. The first is torch's, whose row is needed only once."""
        calls = [functools.partial(side, inputs) for side in sides.values()]
        _spoil_free_memory(calls)
        timings = self.gpu.time(calls, self.seconds)
        rows = []
        for name, call, timing in list(zip(sides, calls, timings, strict=True))[not with_first :]:
            bound_share = contract.worst(timing.result)
            has_peak = "peak_megabytes" in op.optional_columns
            row = Row(
                shape,
                name,
                OK if bound_share <= 1 else WRONG,
                microseconds=timing.seconds * 1e6,
                spread=timing.spread,
                tflops=shape.flops / timing.seconds / 1e12,
                speedup=timings[0].seconds / timing.seconds,
                ceiling_share=self.ceilings.seconds(shape) / timing.seconds,
                error=worst_of(contract.normwise_errors(timing.result).values()),
                bound_share=bound_share,
                peak_megabytes=self.gpu.peak_bytes(call) / 1e6 if has_peak else math.nan,
            )
            rows.append(row)
        return rows


def _spoil_free_memory(calls: Sequence[Callable[[], Outputs]]) -> None:
    """So that a kernel which skips an entry does not inherit a right one from the allocator."""
    for output in [output for call in calls for output in call().values()]:
        output.fill_(-1 if output.dtype == torch.int32 else math.nan)
