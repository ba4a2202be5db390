"""A prototype head that is fitted in closed form: a kernel over labelled prototypes, in a metric learned from them."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fastproto import ops

RIDGE, WIDTH = 0.006, 4.0
METRIC_RIDGE, OFF_DIAGONAL = 0.15, 0.75
REACH = 20.0  # cells within which a prototype counts for more
METRIC_PROTOTYPES = 700
PRODUCTS = 1 << 19  # kernel values that stay in the cache


class KernelHead:
    """Scores are sums over prototypes of exp(-distance), weighted so that each prototype scores its own class.

    The metric stretches the directions along which a first such fit varies most.

    Args:
        prototypes: (prototypes, dim).
        labels: (prototypes,), in 0..classes - 1.
        sample: (points, dim), typical of what will be scored.
        places: (prototypes, 3), when the prototypes lie in the scan to be scored: nearby ones then count for more.
    """

    def __init__(self, prototypes: Tensor, labels: Tensor, classes: int, sample: Tensor, places: Tensor | None) -> None:
        sides = torch.cat([torch.zeros_like(labels), labels.new_ones(len(sample))])
        moments = ops.class_moments(torch.cat([prototypes, sample]), sides, 2)
        self._mean, self._places = moments.mean[0], places
        scale = torch.diag((moments.covariance.diagonal(dim1=1, dim2=2).mean(0) + 1e-5).rsqrt())
        targets = functional.one_hot(labels, classes) - 1 / classes
        few = slice(None, None, -(-len(labels) // METRIC_PROTOTYPES))
        self._metric = scale @ _stretch((prototypes[few] - self._mean) @ scale, targets[few])
        self._metric /= _width((prototypes - self._mean) @ self._metric)
        self._prototypes = (prototypes - self._mean) @ self._metric
        # Among prototypes all over a large scan, float32 would lose the short distances.
        self._weights = _solve(self._kernel(prototypes, None if places is None else places.double()), targets).T

    def __call__(self, features: Tensor, places: Tensor) -> Tensor:
        """Return scores (points, classes): near 1 for a point's class and 0 for the others, less a constant."""
        batch = max(512, PRODUCTS // len(self._prototypes))
        parts = zip(features.split(batch), places.split(batch), strict=True)
        return torch.cat([self._weights @ self._kernel(*part) for part in parts], dim=1).T

    def _kernel(self, features: Tensor, places: Tensor | None) -> Tensor:
        """Return (prototypes, points)."""
        kernel = _decay(torch.cdist(self._prototypes, (features - self._mean) @ self._metric), 1)
        if self._places is None or places is None:
            return kernel
        apart = torch.cdist(self._places - places[:1], places - places[:1]).float().clamp_max_(30 * REACH)
        return kernel.addcmul_(kernel, _decay(apart, REACH))


def _decay(distances: Tensor, length: float) -> Tensor:
    """Return exp(-distances / length), in place. PyTorch's exp2 is the faster of the two."""
    return distances.mul_(-math.log2(math.e) / length).exp2_()


def _width(points: Tensor) -> Tensor:
    """Return the kernel's width: a multiple of the typical distance between two points."""
    return WIDTH * (2 * points.var(0, correction=0).sum()).sqrt() + 1e-6


def _solve(kernel: Tensor, targets: Tensor) -> Tensor:
    # LU, as rounding in the distances between close prototypes can leave the kernel slightly indefinite.
    return torch.linalg.solve(kernel + RIDGE * torch.eye(len(kernel)), targets)


def _stretch(points: Tensor, targets: Tensor) -> Tensor:
    """Return the root of the covariance of a fit's gradients, drawn towards its diagonal."""
    points = points / _width(points)
    distances = torch.cdist(points, points)
    weights = _solve((-distances).exp(), targets)
    rows = slice(None, None, -(-len(points) // 200))
    slopes = torch.where(distances[rows] > 1e-2, (-distances[rows]).exp() / distances[rows], 0)
    towards = (slopes @ (weights[:, :, None] * points[:, None]).flatten(1)).unflatten(1, (targets.shape[1], -1))
    gradients = (towards - (slopes @ weights)[:, :, None] * points[rows, None]).flatten(0, 1)
    outer = gradients.T @ gradients
    outer = torch.lerp(torch.diag(outer.diagonal() + 1e-20), outer, OFF_DIAGONAL)
    return ops.matrix_roots(outer / outer.diagonal().mean(), ridge=METRIC_RIDGE).root
