"""Attention's accuracy contract, checked against torch's math backend in float64.

For the result and each gradient, take the relative error of the worst head and of the worst
channel, in all heads and in any one; for the result and dV, of the worst token too. With
u = 2^-24, each is at most 4 times that of torch's float32 (the worse of its math and fused
backends), plus 8 u.
"""

import math

import torch
from torch import Tensor

from ..products.accuracy import UNIT_ROUNDOFF
from ..protocol import OpContract, Outputs
from .inputs import Inputs, with_four_dimensions
from .references import fused_backend, math_backend, term_sizes

_TIMES_TORCH = 4
_ALLOWANCE = 8 * UNIT_ROUNDOFF
# That each norm is taken over.
_DIMENSIONS = {"head": (2, 3), "channel": (0, 1, 2), "head's channel": (2,), "token": (3,)}

# Where a sum cancels, one rounding decides its relative error, and two right programs differ by
# any factor. So a slice that is zero, or has too few sums, is measured against its terms' sizes.
_FEWEST_ENTRIES = 16
_FEWEST_SCORES = 64
_CANCELLED = 2.0**-40
_UNDERFLOW = 2.0**-100  # a slice under this is measured against it


def _norms(x: Tensor, part: str) -> Tensor:
    return torch.linalg.vector_norm(with_four_dimensions(x), dim=_DIMENSIONS[part])


def _distinct_sums(values: Tensor, sizes: Tensor) -> Tensor:
    """For each head's channel. Where all weights are equal, its tokens repeat one sum."""
    values, part = with_four_dimensions(values), "head's channel"
    repeats = _norms(values - values[:, :, :1], part) < _CANCELLED * _norms(sizes, part)
    return torch.where(repeats, 1, values.shape[2]).unsqueeze(2)


def _floats(figures: dict[str, Tensor]) -> dict[str, float]:
    """Waits for the GPU only once."""
    values = torch.stack(list(figures.values())).tolist() if figures else []
    return dict(zip(figures, values, strict=True))


def has_few_scores(inputs: Inputs) -> bool:
    queries, keys = inputs.scores_shape[2:]
    return queries * min(keys, queries if inputs.is_causal else keys) < _FEWEST_SCORES


def is_masked(inputs: Inputs) -> bool:
    return inputs.mask is not None or inputs.is_causal or inputs.dropout_p > 0


class Exact:
    """One output in float64. Nothing in it waits for the GPU, and it works under vmap."""

    def __init__(self, name: str, values: Tensor, sizes: Tensor, few_scores: bool) -> None:
        self.name = name
        self.values, self.is_finite, self.has_no_terms = values, values.isfinite(), sizes == 0
        values, sizes = (x.nan_to_num(0, 0, 0) for x in (values, sizes))
        self.norms, sums = {}, _distinct_sums(values, sizes)
        parts = ["head", "channel", "head's channel", *["token"] * (name in ("result", "dV"))]
        for part in parts if values.numel() else []:
            norms, of_terms = _norms(values, part), _norms(sizes, part)
            if few_scores or values.numel() < _FEWEST_ENTRIES * norms.numel():
                norms = torch.maximum(norms, of_terms)
            elif part != "token":
                has_few = sums.sum(_DIMENSIONS[part]) < _FEWEST_ENTRIES
                if part == "head's channel":  # one huge token leaves it a single sum
                    has_few |= (of_terms**2 / _norms(sizes**2, part)) ** 2 < 2
                norms = torch.where(has_few, of_terms, norms)
            norms = torch.where(norms <= _CANCELLED * of_terms, of_terms, norms)
            self.norms[part] = norms.clamp(min=_UNDERFLOW)

    def difference(self, output: Tensor) -> Tensor:
        if (output.shape, output.dtype) != (self.values.shape, torch.float32):
            raise ValueError(
                f"expected float32 of shape {self.values.shape}, "
                f"got {output.dtype} of shape {output.shape}"
            )
        return torch.where(self.is_finite, output - self.values, 0)

    def errors(self, output: Tensor) -> dict[str, Tensor]:
        difference = self.difference(output)
        return {part: (_norms(difference, part) / n).max() for part, n in self.norms.items()}

    def torchs_errors(self, torchs: list[Outputs]) -> dict[str, Tensor]:
        """Of the worst of its backends. One that gives no number excuses nothing."""
        errors = [self.errors(outputs[self.name]) for outputs in torchs if self.name in outputs]
        return {
            part: torch.stack([x[part] for x in errors]).nan_to_num(0, 0).max()
            for part in self.norms
        }

    def limits(self, torchs: list[Outputs]) -> dict[str, Tensor]:
        return {
            part: _TIMES_TORCH * x + _ALLOWANCE for part, x in self.torchs_errors(torchs).items()
        }

    def shares(self, output: Tensor, limits: dict[str, Tensor], masked: bool) -> dict[str, Tensor]:
        shares = {part: error / limits[part] for part, error in self.errors(output).items()}
        faults = {"zeros": self.has_no_terms & self.is_finite & (output != 0)}
        if not masked:
            faults["not finite"] = ~self.is_finite & output.isfinite()
        for fault, entries in faults.items():
            shares[fault] = torch.where(entries.any(), math.inf, 0).double()
        return {f"{self.name} {part}": share for part, share in shares.items()}


class Contract(OpContract):
    """What the contract allows for these inputs. Figures have names such as "dK channel".

    `torchs` are the outputs of its math and fused backends, for a caller that needs them too.
    """

    def __init__(self, inputs: Inputs, torchs: list[Outputs] | None = None) -> None:
        sizes = term_sizes(inputs)
        self._exact = {
            name: Exact(name, values, sizes[name], has_few_scores(inputs))
            for name, values in math_backend(inputs, torch.float64).items()
        }
        self._is_masked = is_masked(inputs)
        torchs = torchs or [math_backend(inputs, torch.float32), fused_backend(inputs)]
        self._limits = {name: exact.limits(torchs) for name, exact in self._exact.items()}

    def shares(self, outputs: Outputs) -> dict[str, float]:
        """Two of them are 0 or Inf. "zeros": an entry without terms is exactly zero. "not finite":
        Inf and NaN are not lost, unless a mask may hide them."""
        shares: dict[str, Tensor] = {}
        for name, output in outputs.items():
            shares |= self._exact[name].shares(output, self._limits[name], self._is_masked)
        return {name: math.inf if math.isnan(x) else x for name, x in _floats(shares).items()}

    def normwise_errors(self, outputs: Outputs) -> dict[str, float]:
        norm = torch.linalg.vector_norm
        errors = {}
        for name, output in outputs.items():
            exact = self._exact[name]
            size = norm(exact.values.nan_to_num(0, 0, 0))
            errors[name] = norm(exact.difference(output)) / torch.where(size > 0, size, 1)
        return _floats(errors)
