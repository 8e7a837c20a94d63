"""Kernel methods, clustering and solvers, on synthetic data."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .program import Outputs, Program, Step, backward


def _marginal_likelihood(model: Any, points: Tensor, values: Tensor) -> Outputs:
    import gpytorch

    model.set_train_data(points, values, strict=False)
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    # Cholesky, as BoTorch chooses. GPyTorch's default is a stochastic estimate.
    with gpytorch.settings.fast_computations(False, False, False):
        loss = -likelihood(model(points), values)
        return backward(model, loss, loss)


def gaussian_process(points: int, features: int) -> Step:
    import gpytorch

    class Model(gpytorch.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(None, None, gpytorch.likelihoods.GaussianLikelihood())
            self.mean = gpytorch.means.ConstantMean()
            matern = gpytorch.kernels.MaternKernel(ard_num_dims=features)
            self.kernel = gpytorch.kernels.ScaleKernel(matern)

        def forward(self, x: Tensor) -> Any:
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    x = torch.rand(points, features)
    return partial(_marginal_likelihood, Model(), x, (3 * x).sin().sum(1) + torch.randn(points))


def _rbf(x: Tensor, y: Tensor) -> Tensor:
    return torch.exp(-torch.cdist(x, y).square() / x.shape[1])


def _with_ridge(points: Tensor) -> Tensor:
    kernel = _rbf(points, points)
    kernel.diagonal().add_(1)
    return kernel


def _fit_and_predict(points: Tensor, values: Tensor, queries: Tensor) -> Outputs:
    weights = torch.cholesky_solve(values, torch.linalg.cholesky(_with_ridge(points)))
    return Outputs(_rbf(queries, points) @ weights)


def kernel_ridge(points: int, features: int, targets: int, queries: int) -> Step:
    x = torch.randn(points, features)
    return partial(_fit_and_predict, x, x[:, :targets].sin(), torch.randn(queries, features))


def _solve_iteratively(matrix: Tensor, columns: Tensor) -> Outputs:
    from linear_operator.utils import linear_cg

    return Outputs(linear_cg(matrix.matmul, columns, tolerance=1e-4))


def conjugate_gradients(points: int, features: int, columns: int) -> Step:
    matrix = _with_ridge(torch.randn(points, features))
    return partial(_solve_iteratively, matrix, torch.randn(points, columns))


def _lloyd(points: Tensor, centres: Tensor, iterations: int) -> Outputs:
    for _ in range(iterations):
        nearest = torch.cdist(points, centres).argmin(1)
        sums = torch.zeros_like(centres).index_add_(0, nearest, points)
        counts = torch.bincount(nearest, minlength=len(centres))[:, None]
        centres = torch.where(counts > 0, sums / counts, centres)
    return Outputs(centres)


def k_means(points: int, features: int, clusters: int, iterations: int) -> Step:
    blobs = torch.randn(clusters, features)
    x = blobs[torch.randint(clusters, (points,))] + torch.randn(points, features)
    return partial(_lloyd, x, x[:clusters].clone(), iterations=iterations)


def _principal_values(data: Tensor, components: int) -> Outputs:
    torch.manual_seed(0)  # for the same sketch in each call
    return Outputs(torch.pca_lowrank(data, components)[1])


def pca(points: int, features: int, components: int) -> Step:
    data = torch.randn(points, features) * torch.arange(1, features + 1).rsqrt()
    return partial(_principal_values, data, components=components)


PROGRAMS = {
    "gaussian-process": Program(
        "Exact Gaussian process",
        gaussian_process,
        usual=dict(points=10_000, features=8),
        tiny=dict(points=40, features=3),
    ),
    "kernel-ridge": Program(
        "Kernel ridge regression",
        kernel_ridge,
        usual=dict(points=20_000, features=64, targets=10, queries=5000),
        tiny=dict(points=40, features=8, targets=2, queries=10),
    ),
    "cg": Program(
        "Conjugate gradients",
        conjugate_gradients,
        usual=dict(points=20_000, features=64, columns=16),
        tiny=dict(points=40, features=8, columns=2),
    ),
    "k-means": Program(
        "k-means",
        k_means,
        usual=dict(points=1_000_000, features=128, clusters=1024, iterations=10),
        tiny=dict(points=100, features=8, clusters=4, iterations=3),
    ),
    "pca": Program(
        "Randomised PCA",
        pca,
        usual=dict(points=100_000, features=4096, components=256),
        tiny=dict(points=100, features=32, components=4),
    ),
}
