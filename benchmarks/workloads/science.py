"""Training steps of networks for proteins, differential equations and molecules."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .program import Outputs, Program, Step, backward, regress


def _train_trunk(blocks: nn.ModuleList, sequence: Tensor, pairs: Tensor, target: Tensor) -> Outputs:
    mask = torch.ones_like(sequence[..., 0])
    for block in blocks:
        sequence, pairs = block(sequence, pairs, mask)
    return regress(blocks, pairs, target)


def pair_stack(residues: int, blocks: int, sequence_width: int, pair_width: int) -> Step:
    """ESMFold's trunk has AlphaFold's triangle updates and triangle attention."""
    from transformers.models.esm import configuration_esm, modeling_esmfold

    widths: dict[str, Any] = dict(sequence_state_dim=sequence_width, pairwise_state_dim=pair_width)
    config = configuration_esm.TrunkConfig(**widths)
    block = modeling_esmfold.EsmFoldTriangularSelfAttentionBlock
    trunk = nn.ModuleList(block(config) for _ in range(blocks))
    pairs, target = torch.randn(2, 1, residues, residues, pair_width)
    return partial(_train_trunk, trunk, torch.randn(1, residues, sequence_width), pairs, target)


def _train_operator(model: nn.Module, fields: Tensor, target: Tensor) -> Outputs:
    return regress(model, model(fields), target)


def _make_hermitian(modes: Tensor) -> None:
    """For the frequencies -n/2 to n/2 - 1. Random weights give a spectrum that no real field has,
    and cuFFT leaves the inverse real transform of that undefined."""
    modes[..., 0] = 0  # it has no opposite
    paired = modes[..., 1:]
    paired.copy_((paired + paired.flip(-1).conj()) / math.sqrt(2))


def fourier_operator(batch: int, grid: int, modes: int, width: int) -> Step:
    from neuralop.models import FNO

    model = FNO(n_modes=(modes, modes), in_channels=1, out_channels=1, hidden_channels=width)
    for weight in filter(torch.is_complex, model.parameters()):
        _make_hermitian(weight.detach()[..., 0])
    return partial(_train_operator, model, *torch.randn(2, batch, 1, grid, grid))


def _train_burgers(model: nn.Module, inside: Tensor, edge: Tensor, on_edge: Tensor) -> Outputs:
    inside = inside.detach().requires_grad_()
    u = model(inside)[:, 0]
    u_t, u_x = torch.autograd.grad(u.sum(), inside, create_graph=True)[0].unbind(1)
    u_xx = torch.autograd.grad(u_x.sum(), inside, create_graph=True)[0][:, 1]
    residual = u_t + u * u_x - 0.01 / math.pi * u_xx
    loss = residual.square().mean() + nn.functional.mse_loss(model(edge)[:, 0], on_edge)
    return backward(model, residual, loss)


def pinn(points: int, layers: int, width: int) -> Step:
    """Burgers' equation in (t, x), from u = -sin(pi x), with u = 0 at x = -1 and 1."""
    model = nn.Sequential()
    for ins in [2, *[width] * (layers - 1)]:
        model.extend([nn.Linear(ins, width), nn.Tanh()])
    model.append(nn.Linear(width, 1))
    t, x = torch.rand(points), 2 * torch.rand(points) - 1
    start, walls = torch.stack([0 * t, x], 1), torch.stack([t, x.sign()], 1)
    edge = torch.cat([start[::32], walls[::32]])
    on_edge = -torch.sin(math.pi * edge[:, 1])
    return partial(_train_burgers, model, torch.stack([t, x], 1), edge, on_edge)


def _train_messages(model: Any, vectors: Tensor, edges: Tensor, target: Tensor) -> Outputs:
    from e3nn import o3
    from e3nn.math import soft_one_hot_linspace

    directions = o3.spherical_harmonics(model.irreps_edge_attr, vectors, True, "component")
    lengths = soft_one_hot_linspace(vectors.norm(dim=1), 0, 4, 8, basis="gaussian", cutoff=False)
    ones = torch.ones_like(target)
    return regress(model, model(ones, ones, *edges, directions, lengths), target)


def equivariant_network(atoms: int, neighbours: int, layers: int, width: int, degree: int) -> Step:
    from e3nn import o3
    from e3nn.nn.models.v2106.gate_points_message_passing import MessagePassing

    with torch.device("cpu"):  # where e3nn keeps its constants
        harmonics = o3.Irreps.spherical_harmonics(degree)
        hidden = o3.Irreps([(width, irrep) for _, irrep in harmonics])
        features = ["0e", *[hidden] * layers, "0e"]
        model = MessagePassing(features, "0e", harmonics, [8, 64, 64], neighbours)
    model.to(torch.get_default_device())
    for name, weight in model.named_parameters():
        if ".alpha." in name:
            nn.init.normal_(weight, std=0.1)  # zeros would switch all messages off
    count = atoms * neighbours
    edges = torch.stack([torch.randint(atoms, (count,)), torch.arange(count) // neighbours])
    return partial(_train_messages, model, torch.randn(count, 3), edges, torch.randn(atoms, 1))


def _train_flow(field: nn.Module, start: Tensor, target: Tensor) -> Outputs:
    from torchdiffeq import odeint

    path = odeint(lambda _, x: field(x), start, start.new_tensor([0, 1]), rtol=1e-5, atol=1e-5)
    return regress(field, path[-1], target)


def neural_ode(batch: int, features: int, width: int) -> Step:
    field = nn.Sequential(nn.Linear(features, width), nn.Tanh(), nn.Linear(width, features))
    return partial(_train_flow, field, *torch.randn(2, batch, features))


PROGRAMS = {
    "pair-stack": Program(
        "AlphaFold's pair stack",
        pair_stack,
        usual=dict(residues=384, blocks=2, sequence_width=1024, pair_width=128),
        tiny=dict(residues=6, blocks=1, sequence_width=32, pair_width=32),
    ),
    "pinn": Program(
        "Physics-informed network",
        pinn,
        usual=dict(points=65_536, layers=6, width=256),
        tiny=dict(points=64, layers=2, width=16),
    ),
    "e3nn": Program(
        "Equivariant network",
        equivariant_network,
        usual=dict(atoms=2000, neighbours=32, layers=3, width=64, degree=2),
        tiny=dict(atoms=8, neighbours=3, layers=1, width=2, degree=1),
    ),
    "fno": Program(
        "Fourier neural operator",
        fourier_operator,
        usual=dict(batch=32, grid=128, modes=32, width=64),
        tiny=dict(batch=2, grid=8, modes=4, width=4),
    ),
    "neural-ode": Program(
        "Neural ODE",
        neural_ode,
        usual=dict(batch=1024, features=64, width=512),
        tiny=dict(batch=4, features=3, width=8),
    ),
}
