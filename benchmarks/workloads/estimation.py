"""Filtering, fitting and matching, on synthetic data."""

import os
from functools import partial

import torch
from torch import Tensor, nn

from .program import Outputs, Program, Step


def _log_likelihoods(dynamics: Tensor, sensors: Tensor, readings: Tensor) -> Outputs:
    state, terms = dynamics.new_zeros(len(dynamics)), []
    drift, noise = (x.new_ones(len(x)).diag() for x in (dynamics, sensors))
    covariance = drift
    for reading in readings:
        state, covariance = dynamics @ state, dynamics @ covariance @ dynamics.T + 0.1 * drift
        surprise, spread = reading - sensors @ state, sensors @ covariance @ sensors.T + noise
        precision = torch.linalg.inv(spread)
        gain = covariance @ sensors.T @ precision
        state, covariance = state + gain @ surprise, covariance - gain @ sensors @ covariance
        terms.append(-(surprise @ precision @ surprise + torch.linalg.slogdet(spread)[1]) / 2)
    return Outputs(torch.stack(terms))


def kalman_filter(states: int, sensors: int, steps: int) -> Step:
    dynamics, readout = (torch.randn(rows, states) / states**0.5 for rows in (states, sensors))
    return partial(_log_likelihoods, 0.9 * dynamics, readout, torch.randn(steps, sensors))


def _damped_steps(model: nn.Module, points: Tensor, values: Tensor, iterations: int) -> Outputs:
    shapes = {name: x.shape for name, x in model.named_parameters()}

    def residual(weights: Tensor, point: Tensor, value: Tensor) -> Tensor:
        parts = zip(
            shapes.items(), weights.split([x.numel() for x in shapes.values()]), strict=True
        )
        named = {name: x.view(shape) for (name, shape), x in parts}
        return torch.func.functional_call(model, named, point)[0] - value

    linearized = torch.vmap(torch.func.grad_and_value(residual), (None, 0, 0))
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    for iteration in range(iterations):
        jacobian, residuals = linearized(weights, points, values)
        curvature = jacobian.T @ jacobian / len(points)
        curvature.diagonal().add_(0.1 / 2**iteration)
        weights = weights - torch.linalg.solve(curvature, residuals @ jacobian / len(points))
    return Outputs(weights)


def levenberg_marquardt(points: int, features: int, width: int, iterations: int) -> Step:
    hidden = [nn.Linear(features, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    model, x = nn.Sequential(*hidden, nn.Linear(width, 1)), torch.randn(points, features)
    return partial(_damped_steps, model, x, x.sin().mean(1), iterations=iterations)


def _regress_on_components(points: Tensor, values: Tensor, components: int) -> Outputs:
    os.environ["SCIPY_ARRAY_API"] = "1"  # without which scikit-learn takes no tensors
    import sklearn
    from sklearn.decomposition import PCA
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    pipeline = make_pipeline(PCA(components, svd_solver="full"), Ridge(solver="svd"))
    with sklearn.config_context(array_api_dispatch=True):
        return Outputs(pipeline.fit(points, values).predict(points))


def scikit_learn(points: int, features: int, components: int) -> Step:
    x = torch.randn(points, features) * torch.arange(1, features + 1).rsqrt()
    return partial(_regress_on_components, x, x.sin().sum(1), components=components)


def _transport(sources: Tensor, targets: Tensor, iterations: int) -> Outputs:
    """In the log domain. It gives the place to which each source is sent."""
    scores = -torch.cdist(sources, targets).square() / (0.1 * sources.shape[1])
    columns = torch.zeros_like(scores[0])
    for _ in range(iterations):
        rows = -(scores + columns).logsumexp(1, keepdim=True)
        columns = -(scores + rows).logsumexp(0)
    return Outputs((scores + columns).softmax(1) @ targets)


def sinkhorn(points: int, features: int, iterations: int) -> Step:
    sources, targets = torch.randn(2, points, features)
    return partial(_transport, sources, targets, iterations=iterations)


PROGRAMS = {
    "kalman": Program(
        "Dense Kalman filter",
        kalman_filter,
        usual=dict(states=2048, sensors=2048, steps=8),
        tiny=dict(states=12, sensors=8, steps=3),
    ),
    "levenberg": Program(
        "Levenberg-Marquardt",
        levenberg_marquardt,
        usual=dict(points=10_000, features=8, width=64, iterations=5),
        tiny=dict(points=40, features=3, width=4, iterations=2),
    ),
    "scikit-learn": Program(
        "scikit-learn's PCA and ridge",
        scikit_learn,
        usual=dict(points=50_000, features=1000, components=200),
        tiny=dict(points=40, features=8, components=3),
    ),
    "sinkhorn": Program(
        "Sinkhorn's optimal transport",
        sinkhorn,
        usual=dict(points=8192, features=64, iterations=30),
        tiny=dict(points=20, features=4, iterations=3),
    ),
}
