"""Simulation and control of quantum systems, in complex64."""

from functools import partial

import torch
from torch import Tensor, nn

from .program import Outputs, Program, Step, backward


def _hermitian(*shape: int) -> Tensor:
    x = torch.randn(*shape, shape[-1], dtype=torch.complex64) / shape[-1] ** 0.5
    return (x + x.mH) / 2


def _apply_gates(gate: Tensor, site: Tensor, *others: Tensor) -> Outputs:
    """From left to right, cutting each bond back to its size. It gives their Schmidt values."""
    spectra, bond = [], len(site)
    for following in others:
        pair = torch.einsum("aib,bjc,klij->aklc", site, following, gate)
        _, values, right = torch.linalg.svd(pair.reshape(2 * bond, -1), full_matrices=False)
        spectra.append(values[:bond] / values[:bond].norm())
        site = (spectra[-1][:, None] * right[:bond]).reshape(bond, 2, bond)
    return Outputs(torch.stack(spectra))


def tensor_network(sites: int, bond: int) -> Step:
    """A sweep of time-evolving block decimation, on a matrix product state of spins."""
    gate = torch.linalg.matrix_exp(-0.1j * _hermitian(4)).reshape(2, 2, 2, 2)
    state = torch.randn(sites, bond, 2, bond, dtype=torch.complex64)
    return partial(_apply_gates, gate, *state * torch.logspace(0, -3, bond))


def _train_pulses(pulses: nn.ParameterList, drift: Tensor, controls: Tensor) -> Outputs:
    hamiltonians = drift + torch.einsum("tc,cij->tij", pulses[0].to(drift.dtype), controls)
    propagators = torch.linalg.matrix_exp(-0.2j * hamiltonians)
    state = propagators[0, :, 0]
    for propagator in propagators[1:]:
        state = propagator @ state
    populations = state.abs().square()
    return backward(pulses, populations, 1 - populations[-1])


def quantum_control(levels: int, controls: int, slices: int) -> Step:
    """A step of GRAPE, toward pulses that take the first level to the last."""
    pulses = nn.ParameterList([torch.randn(slices, controls)])
    return partial(_train_pulses, pulses, _hermitian(levels), _hermitian(controls, levels))


PROGRAMS = {
    "tensor-network": Program(
        "Complex tensor network",
        tensor_network,
        usual=dict(sites=4, bond=512),
        tiny=dict(sites=3, bond=4),
    ),
    "quantum-control": Program(
        "Quantum control",
        quantum_control,
        usual=dict(levels=256, controls=4, slices=100),
        tiny=dict(levels=4, controls=2, slices=3),
    ),
}
