"""An exact Gaussian process, without and with torch_sgemm.

Nearly all its time goes to one Cholesky factorisation and one triangular solve. The error is that
of the predicted mean and standard deviation, against the same program in float64.
"""

import time

import torch
from torch import Tensor

import torch_sgemm

POINTS, QUERIES, FEATURES, NOISE = 16384, 4096, 8, 0.1


def covariance(x: Tensor, y: Tensor) -> Tensor:
    return torch.cdist(x, y).square_().mul_(-2).exp_()


def predict(points: Tensor, values: Tensor, queries: Tensor) -> Tensor:
    """A row of means, and a row of standard deviations."""
    prior = covariance(points, points)
    prior.diagonal().add_(NOISE**2)
    factor = torch.linalg.cholesky(prior)
    cross = covariance(points, queries)
    mean = cross.T @ torch.cholesky_solve(values[:, None], factor)[:, 0]
    explained = torch.linalg.solve_triangular(factor, cross, upper=False).square_().sum(0)
    return torch.stack([mean, (1 - explained).sqrt()])


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This example needs a CUDA GPU.")
    print(f"{torch.cuda.get_device_name()}: {QUERIES} predictions from {POINTS} points")
    torch.manual_seed(0)
    points, queries = (torch.rand(n, FEATURES, device="cuda") - 0.5 for n in (POINTS, QUERIES))
    values = (3 * points).sin().sum(1) + NOISE * torch.randn(POINTS, device="cuda")
    exact = predict(points.double(), values.double(), queries.double())

    def report(name: str) -> None:
        predict(points, values, queries)  # warms up
        torch.cuda.synchronize()
        start = time.perf_counter()
        prediction = predict(points, values, queries)
        torch.cuda.synchronize()
        milliseconds = (time.perf_counter() - start) * 1e3
        mean, deviation = (prediction - exact).norm(dim=1) / exact.norm(dim=1)
        print(
            f"{name:12} {milliseconds:5.1f} ms, mean's error {mean:.1e}, spread's {deviation:.1e}"
        )

    report("torch")
    with torch_sgemm.enable():
        report("torch_sgemm")


if __name__ == "__main__":
    main()
