"""Label propagation on a sparse graph, by conjugate gradients."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastproto import backends
from fastproto.ops.arguments import as_float, as_index, as_size, check_range, floats, integers
from fastproto.ops.registration import gradient, operator


class Propagation(NamedTuple):
    scores: Tensor  # (nodes, classes)
    residual: Tensor  # (): the largest |(I - alpha S) scores - seeds| / |seeds| of any class; it has no gradient


def propagate_labels(
    neighbours: Tensor,
    weights: Tensor,
    seeds: Tensor,
    *,
    alpha: float = 0.99,
    tolerance: float | None = None,
    max_iterations: int | None = None,
) -> Propagation:
    """Solve (I - alpha S) scores = seeds, where S is W + W^T divided by the roots of both ends' degrees.

    The caller compares the residual with the tolerance; it is NaN for input that is not finite. The gradient, for
    `weights` and `seeds`, costs one more solve.

    Args:
        neighbours: (nodes, k): W[i, neighbours[i, j]] = weights[i, j]. Self edges and entries of -1 are dropped.
        weights: (nodes, k), not negative.
        seeds: (nodes, classes).
        tolerance: the residual at which to stop; 1e-7 by default, or 1e-13 in float64.
        max_iterations: by default as many as guarantee the tolerance at this alpha.
    """
    weights, seeds = as_float("weights", weights), as_float("seeds", seeds)
    if tolerance is None:
        tolerance = 1e-13 if weights.dtype == torch.float64 else 1e-7
    _check_settings(alpha, tolerance)
    if max_iterations is None:
        root_condition = math.sqrt((1 + alpha) / (1 - alpha))
        max_iterations = math.ceil(root_condition / 2 * math.log(2 * root_condition / tolerance))
    neighbours, iterations = as_index("neighbours", neighbours), as_size("max_iterations", max_iterations)
    scores, _, residual = _propagate_labels(weights, neighbours, seeds, alpha, tolerance, iterations)
    return Propagation(scores, residual)


def _check_settings(alpha: float, tolerance: float) -> None:
    if not 0 <= alpha < 1:
        raise ValueError(f"alpha must be at least 0 and below 1, but is {alpha}")
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must lie between 0 and 1, but is {tolerance}")


@operator(
    floats("nodes", "classes"),
    floats("nodes"),
    floats(),
    weights=floats("nodes", "k"),
    neighbours=integers("nodes", "k"),
    seeds=floats("nodes", "classes"),
    alpha=float,
    tolerance=float,
    iterations=int,
)
def _propagate_labels(
    weights: Tensor, neighbours: Tensor, seeds: Tensor, *settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    _check_settings(*settings[:2])
    check_range("neighbours", neighbours, len(neighbours))
    return backends.run("propagate_labels", weights, neighbours, seeds, *settings)


@gradient(_propagate_labels)
def _(needed: Sequence[bool], inputs: Any, outputs: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weights, neighbours, seeds, alpha, *limits = inputs
    scores, scales = outputs[:2]
    adjoint = _propagate_labels(weights, neighbours, grad, alpha, *limits)[0]
    if not needed[0]:
        return None, None, adjoint
    # Through a degree: alpha S scores = scores - seeds, and likewise for the adjoint, so no sum over edges is needed.
    degrees = -0.5 * scales.square() * (adjoint * (scores - seeds) + scores * (adjoint - grad)).sum(1)
    ends = neighbours.clamp_min(0)
    grad_weights = degrees[:, None] + degrees.take(ends)
    scaled = (torch.stack([adjoint.T, scores.T]) * scales).contiguous()
    for near, far in zip(scaled.flatten(0, 1), scaled.flip(0).flatten(0, 1), strict=True):
        grad_weights.addcmul_(near[:, None], far.take(ends), value=alpha)
    dropped = (neighbours < 0) | (neighbours == torch.arange(ends.shape[0], device=ends.device)[:, None])
    return grad_weights.masked_fill_(dropped, 0), None, adjoint
