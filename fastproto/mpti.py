"""AttMPTI: clustered prototypes, whose labels spread to the query over a neighbour graph (Zhao et al., CVPR 2021)."""

import math

import numpy as np
import torch
from torch import Tensor

from fastproto import ops
from fastproto.checks import check_positive
from fastproto.method import Clouds, occupied
from fastproto.ops.arguments import as_float
from fastproto.prototypes import Classifier, cluster_means, farthest_rows, pack, sort_by_group


class ConvergenceError(RuntimeError):
    """Label propagation did not reach its tolerance, so there is no result to trust."""


def seed_count(size: int, budget: int) -> int:
    """Return how many seeds the release takes from a larger class: through a float32 ratio, so at times one more."""
    return math.ceil(np.float32(size) * np.float32(budget / size))


def _clustered(rows: Tensor, seeds: Tensor) -> Tensor:
    means, sizes = cluster_means(rows, seeds)
    return means[sizes > 0]


class AttMPTI(Classifier):
    """Multi-prototype transductive inference. All query points of one call share a graph, and so affect each other.

    Args:
        prototypes: clusters per class, over all its shots; the points of a smaller class are its prototypes.
        neighbours: edges from each node of the graph.
        sigma: an edge of length d weighs exp(-(d / sigma)^2 / 2).
        alpha: how far labels spread, from 0 up to but not including 1.
        tolerance: the relative residual at which the solve stops.
        max_iterations: by default as many as guarantee the tolerance.
    """

    def __init__(
        self,
        prototypes: int = 100,
        neighbours: int = 200,
        sigma: float = 1.0,
        alpha: float = 0.99,
        tolerance: float = 1e-7,
        max_iterations: int | None = None,
    ) -> None:
        super().__init__()
        check_positive(prototypes=prototypes, neighbours=neighbours, sigma=sigma, alpha=alpha, tolerance=tolerance)
        self.count, self.neighbours, self.sigma = prototypes, neighbours, sigma
        self.alpha, self.tolerance, self.max_iterations = alpha, tolerance, max_iterations

    def prototypes(self, support: Clouds) -> Tensor:
        classes = support.ways + 1
        labels = ops.cloud_groups(support.features, support.labels, classes)
        rows, sizes = sort_by_group(support.features, labels, classes)
        seeds = farthest_rows(rows, sizes, [seed_count(size, self.count) if size > self.count else 0 for size in sizes])
        return pack(
            [
                _clustered(members, rows.detach()[picks.sort().values]) if len(picks) else members
                for members, picks in zip(rows.split(sizes), seeds, strict=True)
            ]
        )

    def logits(self, prototypes: Tensor, query: Tensor) -> Tensor:
        slots = occupied(prototypes)
        labels = slots.nonzero()[:, 0]
        nodes = torch.cat([prototypes[slots], as_float("query", query)])
        seeds = nodes.new_zeros(len(nodes), len(prototypes)).scatter_(1, labels[:, None], 1)
        distances, neighbours = ops.knn(nodes, min(self.neighbours, len(nodes)) + 1)
        if distances[:, 0].isnan().any():
            raise ConvergenceError("labels cannot be propagated, because some features are not finite")
        # As in the release the first neighbour goes, though among identical nodes that need not be the node itself.
        edges = slice(1, len(nodes))
        scores, residual = ops.propagate_labels(
            neighbours[:, edges],
            torch.exp(distances[:, edges].square() * (-0.5 / self.sigma**2)),
            seeds,
            alpha=self.alpha,
            tolerance=self.tolerance,
            max_iterations=self.max_iterations,
        )
        # The solver stops on a running estimate, which rounding parts a little from the true residual.
        if not residual <= 2 * self.tolerance:
            raise ConvergenceError(
                f"label propagation stopped at a residual of {residual:.1e}, above its tolerance of {self.tolerance:g}"
            )
        return torch.where(slots.any(1), scores[len(labels) :], -torch.inf)
