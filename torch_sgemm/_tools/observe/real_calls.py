"""Holds a call of aten's op, which our kernels have computed, to that op's contract.

This runs in a thread of its own, in which enable() is off. It only reads the program's tensors, and
draws none of its random numbers. Of a large call it checks a random part, so that float64 fits.
"""

import functools
import math
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_sgemm._enable import _PRODUCTS
from torch_sgemm._torch_private import fill_as_attentions_dropout

from .. import attention, convolution
from ..attention.references import fused_backend, math_backend
from ..convolution.geometry import Geometry
from ..convolution.settings import cudnn_benchmark
from ..grouped.inputs import each_group
from ..linalg import decompositions, solvers
from ..products.accuracy import UNIT_ROUNDOFF, Reference
from ..protocol import OpContract, Outputs, worst_of

_MOST_ENTRIES = 1 << 24  # of any tensor in a part
_MOST_GROUPS = 8
_CHANCE = 4  # times a limit that torch's own error sets. The soak sees no larger miss by chance


class Unchecked(Exception):
    FULL = "the GPU is too full"


class Figures(NamedTuple):
    error: float  # norm-wise
    torch_error: float
    bound_share: float  # the worst error over the contract's limit
    is_breach: bool

    def __str__(self) -> str:
        return (
            f"its worst error is {self.bound_share:.3g} times the limit. Norm-wise it is "
            f"{self.error:.1e}, and torch's is {self.torch_error:.1e}"
        )


def _figures(contract: OpContract, ours: Outputs, torchs: Outputs, most: float = 1) -> Figures:
    """On some data, such as many equal terms, float32 itself misses the limit. So it is a breach
    only if torch does clearly better."""
    sides = ours, {name: torchs[name] for name in ours}
    share, torch_share = map(contract.worst, sides)
    error, torch_error = (worst_of(contract.normwise_errors(x).values()) for x in sides)
    error = math.inf if math.isnan(error) and not math.isnan(torch_error) else error
    is_like_torch = share <= 2 * torch_share and not error > 4 * torch_error + 8 * UNIT_ROUNDOFF
    return Figures(error, torch_error, share, share > most and not is_like_torch)


def _room(device: torch.device) -> float:
    """Bytes. With the workspace's 1 GiB left free, the program's later calls keep their plans."""
    if device.type != "cuda":
        return math.inf
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    reserved = torch.cuda.memory_reserved(device)
    free, cached = (
        min(free, int(allowed) - reserved),
        reserved - torch.cuda.memory_allocated(device),
    )
    return max((free - 2**30) / 2, 2**25) if free + cached > 2**28 else 0


class RealCall:
    def __init__(
        self, line: str, op: str, arguments: dict[str, Any], results: list, rng: random.Random
    ) -> None:
        def detached(x: Any) -> Any:
            return x.detach() if isinstance(x, Tensor) else x

        self.line, self.op, self.rng = line, op.partition("::")[2], rng
        self.arguments = {name: detached(x) for name, x in arguments.items()}
        self.results = [detached(x) for x in results]
        self.device = self.results[0].device if results[0] is not None else results[1].device
        self.began = time.monotonic()

    def figures(self) -> list[Figures]:
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
            self.began = time.monotonic()  # until now, the GPU did the program's work
        # A backward pass must stay in this thread.
        with torch.autograd.set_multithreading_enabled(False):
            if found := list(CHECKS[self.line.partition(",")[0]](self)):
                return found
        raise Unchecked("its result is empty")

    def part(self, cuts: str, entry_bytes: int = 160, **tensors: tuple[Any, str]) -> dict[str, Any]:
        """Each tensor comes with a letter for each of its first dimensions. The call falls into
        independent parts along those in `cuts`, which are halved in that order."""
        room = _room(self.device) / entry_bytes
        parts = {name: x for name, (x, _) in tensors.items() if x is not None}

        def dims(letter: str) -> dict[str, int]:
            return {name: dim for name in parts if (dim := tensors[name][1].find(letter)) >= 0}

        def can_halve(letter: str) -> bool:
            sizes = {parts[name].size(dim) for name, dim in dims(letter).items()}
            return min(sizes) > 1 and (len(sizes) == 1 or all(size % 2 == 0 for size in sizes))

        while True:
            largest = max(parts, key=lambda name: parts[name].numel())
            letter = next((x for x in cuts if largest in dims(x) and can_halve(x)), None)
            if not letter or parts[largest].numel() <= min(room, _MOST_ENTRIES):
                break
            half = self.rng.randrange(2)
            parts |= {name: parts[name].chunk(2, dim)[half] for name, dim in dims(letter).items()}
        if parts[largest].numel() > room:
            raise Unchecked(Unchecked.FULL)
        return dict.fromkeys(tensors) | parts


# Products

_ACTIVATIONS: dict[Any, Callable[[Tensor], Tensor]] = {
    False: functional.relu,
    True: functools.partial(functional.gelu, approximate="tanh"),
}
_STEEPEST_GELU = 1.13


def _side_by_side(x: Tensor) -> Tensor:
    return torch.cat([x.real, x.imag], -1) if x.is_complex() else x


class _ProductContract(OpContract):
    """The product's, also with an activation. A complex product is a real one of length 2 K."""

    def __init__(
        self, a: Tensor, b: Tensor, c: Tensor | None, alpha: Any, beta: Any, activation: Any
    ) -> None:
        if a.is_complex():
            a, b = (
                _side_by_side(a.to(torch.cdouble) * alpha),
                _side_by_side(torch.cat([b, b * 1j], -2)),
            )
            c = None if c is None else _side_by_side(c.to(torch.cdouble) * beta)
            alpha, beta = alpha != 0, beta != 0
        self._allowed = allowed = Reference(a, b, c, alpha, beta)
        if activation:
            allowed.bound = _STEEPEST_GELU * allowed.bound + 8 * UNIT_ROUNDOFF * allowed.exact.abs()
            allowed.exact = activation(allowed.exact)
            allowed.allow_nan(allowed.exact.isnan())

    def shares(self, outputs: Outputs) -> dict[str, float]:
        return {name: float(self._allowed.worst(_side_by_side(x))) for name, x in outputs.items()}

    def normwise_errors(self, outputs: Outputs) -> dict[str, float]:
        exact = self._allowed.exact
        return {
            name: float((_side_by_side(x) - exact).norm() / exact.norm())
            for name, x in outputs.items()
        }


def _one_product(
    call: RealCall, d: Tensor, a: Tensor, b: Tensor, c: Tensor | None = None
) -> Iterator[Figures]:
    if not d.numel():
        return
    alpha, beta = call.arguments.get("alpha", 1), call.arguments.get("beta", 0)
    activation = _ACTIVATIONS.get(call.arguments.get("use_gelu"))
    c = None if c is None else c.expand_as(d)
    if b.dim() == 1:
        d, b, c = d[:, None], b[:, None], None if c is None else c[:, None]
    if d.dim() == 2:
        d, a, b, c = d[None], a[None], b[None], None if c is None else c[None]
    entry_bytes = 32 * d.element_size()
    part = call.part("bmn", entry_bytes, d=(d, "bmn"), a=(a, "bmk"), b=(b, "bkn"), c=(c, "bmn"))
    d, a, b, c = part.values()
    torchs = torch.baddbmm(d if c is None else c, a, b, beta=beta, alpha=alpha)
    contract = _ProductContract(a, b, c, alpha, beta, activation)
    torchs = activation(torchs) if activation else torchs
    yield _figures(contract, {"result": d}, {"result": torchs})


def _product(call: RealCall) -> Iterator[Figures]:
    tensors = list(call.arguments.values())
    c = tensors.pop(0) if "beta" in call.arguments else None
    return _one_product(call, call.results[0], tensors[0], tensors[1], c)


def _distances(call: RealCall) -> Iterator[Figures]:
    """Their squares are a product, and have its contract."""
    d = call.results[0]
    d, x, y = (
        z.expand(1, *d.shape[:-2], -1, -1).flatten(0, -3) for z in (d, *call.arguments.values())
    )
    d, x, y = call.part("bmn", 128, d=(d, "bmn"), x=(x, "bm"), y=(y, "bn")).values()
    of_x, of_y = (z.double().square().sum(-1, keepdim=True).float() for z in (x, y))
    a = torch.cat([-2 * x, of_x, torch.ones_like(of_x)], -1)
    b = torch.cat([y, torch.ones_like(of_y), of_y], -1)
    contract = _ProductContract(a, b.mT, None, 1, 0, functional.relu)
    torchs = torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist")
    yield _figures(contract, {"result": d.double() ** 2}, {"result": torchs.double() ** 2})


def _grouped(call: RealCall) -> Iterator[Figures]:
    a, b, offsets = (call.arguments[name] for name in ("self", "mat2", "offs"))
    groups = each_group(call.results[0], a, b, [] if offsets is None else offsets.tolist())
    groups = [group for group in groups if group[0].numel()]
    for group in call.rng.sample(groups, min(len(groups), _MOST_GROUPS)):
        yield from _one_product(call, *group)


# Attention

_CAUSAL_FROM_BOTTOM_RIGHT = 2


def _kept(seed: int, offset: int, first_head: int, scores: Tensor, dropout_p: float) -> Tensor:
    """torch's own mask for these heads. It is one stream of numbers, whatever its shape."""
    numbers = scores.new_empty((math.ceil(scores.numel() / 2**16), 1, 2**8, 2**8))
    offset += first_head * scores[0, 0].numel()
    fill_as_attentions_dropout(numbers, dropout_p, seed, offset)
    return numbers.flatten()[: scores.numel()].view(scores.shape) > dropout_p


def _one_sequence(call: RealCall, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of those that are packed, one that has queries and keys."""
    queries, keys = (call.arguments[f"cu_seqlens_{side}"].cpu() for side in "qk")
    chances = queries.diff() * (keys.diff() > 0)
    if not chances.any():
        raise Unchecked("its result is empty")
    (i,) = call.rng.choices(range(len(chances)), chances.tolist())
    return {
        name: y[
            :, :, slice(*(keys if name in ("key", "value", "dK", "dV") else queries)[i : i + 2])
        ]
        for name, y in tensors.items()
    }


def _attention(call: RealCall) -> Iterator[Figures]:
    """torch's fused ops have their tokens before their heads. The others are those of grouped
    queries; see csrc/torch/attention/override_grouped_queries.cpp."""
    x, results, is_fused = call.arguments, call.results, call.op.startswith("_efficient")

    def given(*names: str) -> Any:
        return next((x[name] for name in names if name in x), None)

    tensors = {"query": given("query", "q"), "key": given("key", "k"), "value": given("value", "v")}
    if is_backward := call.op.endswith("backward"):
        tensors |= {"gradient": given("grad_out_", "grad"), "result": given("out", "result")}
        wanted = x.get("wanted", [True] * 3)
        tensors |= {f"d{name}": results[i] for i, name in enumerate("QKV") if wanted[i]}
    else:
        tensors["result"] = results[0]
    tensors = {name: y.transpose(1, 2) if is_fused else y for name, y in tensors.items()}
    if x.get("cu_seqlens_q") is not None:
        tensors = _one_sequence(call, tensors)
    query, mask, dropout_p = tensors["query"], given("bias", "attn_mask", "mask"), x["dropout_p"]
    shape = (*query.shape[:3], tensors["key"].size(2))
    is_causal = bool(given("custom_mask_type", "is_causal"))
    if x.get("custom_mask_type") == _CAUSAL_FROM_BOTTOM_RIGHT and (shift := shape[3] - shape[2]):
        mask, is_causal = query.new_ones(shape[2:], dtype=torch.bool).tril(shift), False
    if mask is not None:
        tensors["mask"] = mask.expand(shape)
    if x.get("bias_requires_grad"):
        tensors["dMask"] = results[3]
    tensors["heads"] = torch.arange(math.prod(shape[:2]), device="cpu").view(shape[:2])
    # The contract takes a long head's scores a few rows at a time, but dropout's mask is whole.
    rows = shape[2] if dropout_p else min(shape[2], max(2**25 // shape[3], 1))
    tensors["scores"] = query[..., :rows, :1].expand(-1, -1, -1, shape[3])
    part = call.part("bh", 100, **{name: (y, "bh") for name, y in tensors.items()})

    inputs = attention.Inputs(
        **{name: part.get(name) for name in ("query", "key", "value", "gradient", "mask")},  # type: ignore[arg-type]
        mask_is_learned="dMask" in part,
        is_causal=is_causal,
        scale=x["scale"],
        dropout_p=dropout_p,
    )
    if dropout_p:
        seed, offset = (x["philox_seed"], x["philox_offset"]) if is_backward else results[2:4]
        first_head = int(part["heads"][0, 0])
        inputs = inputs.but(
            kept=_kept(int(seed), int(offset), first_head, part["scores"], dropout_p)
        )
    plain, fused = math_backend(inputs, torch.float32), fused_backend(inputs)
    contract = attention.Contract(inputs, [plain, fused])
    ours = {name: y for name, y in part.items() if name == "result" or name[0] == "d"}
    torchs = fused if ours.keys() <= fused.keys() else plain
    if is_backward:
        sides = ours.pop("result"), torchs["result"]
        error, torch_error = (contract.normwise_errors({"result": y})["result"] for y in sides)
        if error > 1e-2 + _CHANCE * torch_error:
            raise Unchecked("its saved result is not that of its keys, as in ring attention")
    if ours:
        yield _figures(contract, ours, torchs, _CHANCE)


# Convolutions


def _convolution(call: RealCall) -> Iterator[Figures]:
    x, is_backward = call.arguments, call.op == "convolution_backward"
    name = "dWeight" if "weight" in call.line else "dInput" if is_backward else "result"
    weight_dims = "io" if x["transposed"] else "oi"
    dims = {"result": "no", "dInput": "ni", "dWeight": weight_dims}[name]
    part = call.part(
        "n" if name != "dWeight" else "io" if x["groups"] == 1 else "",
        200,
        ours=(call.results[name == "dWeight"], dims),
        input=(x["input"], "ni"),
        weight=(x["weight"], weight_dims),
        bias=(x.get("bias"), "o"),
        gradient=(x.get("grad_output"), "no"),
    )
    ours, (batch, channels, *size), weight = part.pop("ours"), part["input"].shape, part["weight"]
    options: dict[str, Any] = {
        key: tuple(x[key] * len(size))[: len(size)]  # one number stands for every axis
        for key in ("stride", "padding", "dilation", "output_padding")
    }
    outputs = weight.size(1) * x["groups"] if x["transposed"] else weight.size(0)
    options |= {"groups": x["groups"], "transposed": x["transposed"]}
    geometry = Geometry(batch, channels, outputs, tuple(size), tuple(weight.shape[2:]), **options)
    inputs = convolution.Inputs(geometry, **part)
    # This thread has its own plans of cuDNN's, and a search for one would fill the GPU.
    with cudnn_benchmark(False):
        torchs = inputs.run(functional)
    yield _figures(convolution.Contract(inputs), {name: ours}, torchs)


# Solvers


def _some_matrices(call: RealCall, batch: torch.Size, **tensors: Any) -> dict[str, Any]:
    """A part of the batch, to which they are broadcast, as (matrices, rows, columns)."""
    letters = "abcdefghijklmnopqrstuvwxyz"[: len(batch) + 1]
    whole = {name: y if y is None else y.expand(1, *batch, -1, -1) for name, y in tensors.items()}
    part = call.part(letters, 96, **{name: (y, letters) for name, y in whole.items()})
    return {name: y if y is None else y.flatten(0, -3) for name, y in part.items()}


def _solver(call: RealCall) -> Iterator[Figures]:
    x, result = call.arguments, call.results[0]
    matrix, b = (x["A"], x["self"]) if "A" in x else (x["self"], x.get("B"))
    part = _some_matrices(call, result.shape[:-2], result=result, matrix=matrix, b=b)
    result, matrix, b = part.values()
    matrix = matrix.triu() if x["upper"] else matrix.tril()  # the other triangle may hold anything
    if x.get("unitriangular"):
        matrix.diagonal(0, -2, -1).fill_(1)
    flags = {name: x[name] for name in solvers.SOLVERS[call.line].flags}
    inputs = solvers.Inputs(call.line, matrix, b, **flags)
    if call.line == "cholesky":
        factor, info = torch.linalg.cholesky_ex(matrix, upper=x["upper"])
        if info.any() or call.results[1].any():  # near the edge, either may fail alone
            raise Unchecked("the matrix is not positive definite in float32")
    torchs = {"result": factor} if call.line == "cholesky" else inputs.run()
    if not torchs["result"].isfinite().all():
        raise Unchecked("torch's own result is not finite")
    yield _figures(solvers.Contract(inputs), {"result": result}, torchs, _CHANCE)


def _decomposition(call: RealCall) -> Iterator[Figures]:
    x, results, solver = call.arguments, call.results, call.line
    matrix, b, pivots = next(iter(x.values())), x.get("B", x.get("b")), x.get("pivots")
    if solver == "svd" and not x["compute_uv"]:
        solver, results = "svdvals", results[1:]
    if solver == "lstsq" and b is not None and results[0].dim() < matrix.dim():
        b, results = b[..., None], [results[0][..., None]]
    names = decompositions.DECOMPOSITIONS[solver].outputs.split()
    ours = {name: y for name, y in zip(names, results, strict=False) if y.numel()}
    if not ours or not matrix.numel():
        return
    batch = (matrix if b is None else results[0]).shape[:-2]
    own_dims = {name: y.shape[len(batch) :] for name, y in ours.items()}
    ours = {name: y.reshape(*batch, *[1, 1, *own_dims[name]][-2:]) for name, y in ours.items()}
    swaps = None if pivots is None else pivots[..., None, :]
    part = _some_matrices(call, batch, matrix=matrix, b=b, swaps=swaps, **ours)
    inputs = decompositions.Inputs(
        solver,
        part["matrix"],
        part["b"],
        None if pivots is None else part["swaps"][:, 0],
        "complete" if x.get("full_matrices") else x.get("mode", "reduced"),
        **{name: x[name] for name in ("left", "adjoint") if name in x},
    )
    if decompositions.RAISED in (torchs := inputs.run()):
        raise Unchecked("torch's own call raises an error")
    ours = torchs | {name: part[name].reshape(-1, *dims) for name, dims in own_dims.items()}
    yield _figures(decompositions.Contract(inputs, torchs), ours, torchs, _CHANCE)


# By the op's name in report().
CHECKS: dict[str, Callable[[RealCall], Iterator[Figures]]] = {
    **dict.fromkeys(_PRODUCTS, _product),
    "cdist": _distances,
    "grouped_mm": _grouped,
    "scaled_dot_product_attention": _attention,
    "scaled_dot_product_attention_backward": _attention,
    "convolution": _convolution,
    **dict.fromkeys(solvers.SOLVERS, _solver),
    **dict.fromkeys(["lu_factor", "lu_solve", "qr", "geqrf", "lstsq", "svd"], _decomposition),
}
