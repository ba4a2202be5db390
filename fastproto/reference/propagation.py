"""Label propagation by conjugate gradients, in float64."""

import torch
from torch import Tensor

DEGREE_FLOOR = 2.220446049250313e-16


def propagate_labels(
    weights: Tensor, neighbours: Tensor, seeds: Tensor, alpha: float, tolerance: float, iterations: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the scores, each node's (degree + DEGREE_FLOOR) ** -0.5, and the residual before rounding.

    Each class is solved by itself, from zero, until its own residual is within the tolerance.
    """
    live = (neighbours >= 0) & (neighbours != torch.arange(len(seeds), device=seeds.device)[:, None])
    rows, columns, values = live.nonzero()[:, 0], neighbours[live], weights[live].double()
    rows, columns, values = torch.cat([rows, columns]), torch.cat([columns, rows]), values.repeat(2)
    scales = (values.new_zeros(len(seeds)).index_add(0, rows, values) + DEGREE_FLOOR).rsqrt()
    values = (alpha * values * scales[rows] * scales[columns])[:, None]

    def multiply(vectors: Tensor) -> Tensor:
        return vectors.index_add(0, rows, -values * vectors[columns])

    target = seeds.double()
    scores, remainder, direction = torch.zeros_like(target), target, target
    initial = squared = target.square().sum(0)
    for _ in range(iterations):
        active = squared > tolerance**2 * initial
        if not active.any():
            break
        image = multiply(direction)
        step = torch.where(active, squared / (direction * image).sum(0), 0)
        scores, remainder = scores + step * direction, remainder - step * image
        previous, squared = squared, remainder.square().sum(0)
        direction = remainder + torch.where(active, squared / previous, 0) * direction
    errors = (multiply(scores) - target).square().sum(0) / torch.where(initial == 0, 1, initial)
    residual = torch.cat([errors, errors.new_zeros(1)]).max().sqrt()
    return torch.where(errors.isnan(), torch.nan, scores).to(seeds), scales.to(seeds), residual.to(seeds)
