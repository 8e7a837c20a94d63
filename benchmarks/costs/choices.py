"""The ops that enable() takes or leaves: each call is timed in torch, and as ours."""

import random
import re
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.backends.cuda import SDPAParams, can_use_efficient_attention

import torch_sgemm
from torch_sgemm._extension import _C
from torch_sgemm._tools.bench.gpu import Gpu
from torch_sgemm._tools.convolution.op import MOST_BYTES, MOST_FLOPS
from torch_sgemm._tools.convolution.settings import cudnn_benchmark
from torch_sgemm._tools.linalg.decompositions import DECOMPOSITIONS
from torch_sgemm._tools.ops import OPS
from torch_sgemm._tools.plans import Device, forced
from torch_sgemm._tools.protocol import Op, Part
from torch_sgemm._tools.sizes import log_uniform

from ..harness import LEAST_SPEEDUP
from .cases import Case, Model, Row, Subject, Weights

Contest = Any  # see csrc/plan/costs/choices.h

SECONDS_OF_EACH = 0.004
OPTIONS = ["ours", "torch"]
SEARCHED = ", searched"  # ends the name of a part that was timed with cudnn.benchmark on


class Choice(Subject):
    op: Op
    thresholds: Model
    counted_as: str  # a pattern for the start of its lines in enable()'s report
    part_names: tuple[str, ...] = ("",)

    def __init__(self) -> None:
        self.thresholds = _C.thresholds_of(getattr(_C.Op, self.name))

    @abstractmethod
    def contest(self, shape: Any, part: str, device: Device) -> Contest: ...

    def runs_on(self, device: Device) -> bool:
        return self.op.runs_on(device)

    def shapes(self, seed: int) -> Iterator[Any]:
        return self.op.random_shapes(seed)

    def parts(self, shape: Any, device: torch.device) -> Iterator[Part]:
        return self.op.parts(self.op.inputs(shape, device))

    def settings(self, shape: Any) -> AbstractContextManager[None]:
        return self.op.settings(is_timed=True)

    def is_taken(self, part: Part) -> bool:
        with torch_sgemm.enable() as counts:
            part.through_torch()
        return bool(re.search(rf"(?m)^({self.counted_as}).*: [1-9]\S* taken", counts.report()))

    def measure(self, card: Gpu, shape: Any) -> Iterator[Row]:
        with self.settings(shape), forced():
            for part in filter(self.is_taken, self.parts(shape, card.device)):
                calls = [torch_sgemm.enable()(part.through_torch), part.through_torch]
                seconds = [float(f"{x.seconds:.4g}") for x in card.time(calls, SECONDS_OF_EACH)]
                yield {"shape": str(shape), "part": part.name, "seconds": seconds}

    def cases(self, row: Row, device: Device) -> Iterator[Case]:
        contest = self.contest(self.op.parse(row["shape"]), row["part"], device)
        estimates = [contest.ours, contest.torchs] if contest.verdict is None else []
        ours, torchs = row["seconds"]
        yield Case(
            row["shape"],
            self.thresholds.terms[contest.margin].name if estimates else "by a rule",
            [f"{name} {row['part']}".strip() for name in OPTIONS],
            estimates,
            [ours, torchs],
            chosen=int(not contest.is_won(device)),
            best=int(torchs < ours),
            torch_seconds=torchs,
            device=device,
        )


class Attention(Choice):
    name, counted_as, share = "attention", "scaled_dot_product_attention", 3
    op = OPS[name]

    def parts(self, shape: Any, device: torch.device) -> Iterator[Part]:
        """Whether torch fuses grouped queries depends on its version."""
        x = self.op.inputs(shape, device)
        call = SDPAParams(x.query, x.key, x.value, None, 0.0, x.is_causal, True)
        fuses = shape.heads == shape.kv_heads or can_use_efficient_attention(call)
        return (part._replace(name="" if fuses else "unfused") for part in self.op.parts(x))

    def contest(self, shape: Any, part: str, device: Device) -> Contest:
        sizes = shape.batch, shape.heads, shape.kv_heads, shape.queries, shape.keys, shape.head_dim
        is_causal, has_mask = shape.mask == "causal", shape.mask not in ("causal", "none")
        return _C.attention_contest(
            *sizes, is_causal, has_mask, shape.backward, part != "unfused", device
        )


class Convolutions(Choice):
    name, counted_as, share = "convolutions", "convolution", 5
    op = OPS[name]
    part_names = ("result", "dInput", "dWeight")
    caution = 8
    depthwise_share = 0.3

    def shapes(self, seed: int) -> Iterator[Any]:
        """Without those that are plain products. Some have a depthwise twin."""
        rng = random.Random(seed)
        for shape in (x for x in self.op.random_shapes(seed) if max(x.filter, x.stride) > 1):
            yield shape
            channels, axes = 8 * log_uniform(rng, 256), shape.size.count("x") + 1
            twin = shape.but(
                in_channels=channels,
                out_channels=channels * rng.choice([1, 1, 1, 1, 2]),
                groups=channels,
                filter=rng.choice([3, 3, 5, 7, 7, 4, 13, 31][: 5 if axes == 3 else None]),
            )
            is_quick = twin.bytes <= MOST_BYTES and twin.flops <= MOST_FLOPS / 20
            if is_quick and rng.random() < self.depthwise_share:
                yield twin

    @contextmanager
    def settings(self, shape: Any) -> Iterator[None]:
        """Most users leave cuDNN to its heuristics, and a search is slow."""
        with super().settings(shape), cudnn_benchmark(zlib.crc32(str(shape).encode()) % 16 == 0):
            yield

    def parts(self, shape: Any, device: torch.device) -> Iterator[Part]:
        for part in super().parts(shape, device):
            if shape.groups < shape.in_channels or part.name == "dWeight":
                yield part._replace(name=part.name + SEARCHED * torch.backends.cudnn.benchmark)

    def floors(self, device: Device) -> Weights:
        """No sum here is large enough to show that cuBLAS stays under 80% of the FMA peak."""
        return {("convolutions/cudnn/winograd/weight", "arithmetic"): 1 / 0.8}

    def contest(self, shape: Any, part: str, device: Device) -> Contest:
        case = shape.case
        axes = [
            (inputs, outputs, shape.filter, shape.stride, case.padding, shape.dilation)
            for inputs, outputs in zip(case.input_shape[2:], case.result_shape[2:], strict=True)
        ]
        channels = shape.in_channels // shape.groups, shape.out_channels // shape.groups
        result = self.part_names.index(part.removesuffix(SEARCHED))
        flags = shape.layout != "contiguous", part.endswith(SEARCHED)
        return _C.convolution_contest(
            result, shape.batch, shape.groups, *channels, axes, *flags, device
        )


class ComplexProducts(Choice):
    name, counted_as, op = "complex", "b?mm", OPS["products"]

    def shapes(self, seed: int) -> Iterator[Any]:
        """They take about as long as the real ones."""
        return (x.but(k=x.k // 4 + 2, layout="NN") for x in self.op.random_shapes(seed))

    def parts(self, shape: Any, device: torch.device) -> Iterator[Part]:
        real = self.op.inputs(shape, device)
        return self.op.parts(real.map(lambda x: torch.randn_like(x, dtype=torch.complex64)))

    def contest(self, shape: Any, part: str, device: Device) -> Contest:
        m, n, k = shape.m, shape.n, shape.k
        a, b, d = (shape.batch * entries for entries in (m * k, k * n, m * n))
        copied = a + 2 * d if b > a + d else 2 * b  # by the binding's route for the layout NN
        return _C.complex_contest(d * k, a + b + d, 8 * copied, device)


class Solvers(Choice):
    """They have thresholds and no estimates."""

    name, counted_as = "solvers", "cholesky|solve_triangular|lu_|qr|geqrf|lstsq|svd"
    op = OPS[name]

    @staticmethod
    def _kind(solver: str) -> str:
        """lu_solve is two triangular solves."""
        is_decomposed = solver in DECOMPOSITIONS and solver != "lu_solve"
        return DECOMPOSITIONS[solver].kind if is_decomposed else ""

    @staticmethod
    def _matrix(shape: Any) -> tuple[int, int]:
        is_square = "solve" in shape.group
        return shape.order, shape.order if is_square else shape.columns

    def contest(self, shape: Any, part: str, device: Device) -> Contest:
        if not (kind := self._kind(shape.group)):
            return _C.solver_contest(shape.batch, shape.order, shape.columns, device)
        if kind == "SVD":
            return _C.svd_contest(shape.batch, *sorted(self._matrix(shape)), device)
        decomposition = getattr(_C.Decomposition, shape.group if kind == "QR" else "lu")
        return _C.decomposition_contest(decomposition, shape.batch, *self._matrix(shape), device)

    def rules(self, cases: list[Case]) -> Weights:
        """Each least order rises past every call that was taken at a loss."""
        keys = [(term.row, term.name) for term in self.thresholds.terms]
        weights = dict(zip(keys, self.thresholds.weights(cases[0].device), strict=False))
        for case in cases:
            if case.torch_seconds < LEAST_SPEEDUP * (case.seconds[case.chosen] or 0):
                shape = self.op.parse(case.shape)
                key = self.name, f"least order of {self._kind(shape.group)}".removesuffix(" of ")
                weights[key] = max(weights[key], min(self._matrix(shape)) + 1)
        return weights
