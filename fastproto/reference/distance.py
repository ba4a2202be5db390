"""Searches by direct differences, a slab of the distance matrix at a time, and the sums of their gradient."""

from collections.abc import Iterator

import torch
from torch import Tensor

_SLAB = 1 << 22


def min_distance(points: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """Return distances and slots (points, classes). A slot whose first channel is +inf is empty."""
    distances, indices = _unfound(points, len(points), len(prototypes))
    for label, rows in enumerate(prototypes):
        distances[:, label], indices[:, label] = _nearest(points, rows, rows[:, 0] != torch.inf)
    return distances, indices


def two_way_distance(points: Tensor, labels: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return distance and slot (points,), then distance and row (classes, slots)."""
    to_prototype, slots = _unfound(points, len(points))
    to_point, nearest = _unfound(points, *prototypes.shape[:2])
    for label, rows in enumerate(prototypes):
        members, occupied = labels == label, rows[:, 0] != torch.inf
        to_prototype[members], slots[members] = _nearest(points[members], rows, occupied)
        to_point[label, occupied], nearest[label, occupied] = _nearest(rows[occupied], points, members)
    return to_prototype, slots, to_point, nearest


def knn(points: Tensor, queries: Tensor, offsets: Tensor, query_offsets: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return distances and rows (queries, k). Only a pair at a finite distance is a pair of neighbours."""
    distances, indices = _unfound(points, len(queries), k)
    bounds, query_bounds = offsets.tolist(), query_offsets.tolist()
    for begin, end, first, last in zip(bounds, bounds[1:], query_bounds, query_bounds[1:], strict=False):
        for rows, slab in _slabs(queries[first:last], points[begin:end]):
            values, order = (part[:, :k] for part in slab.nan_to_num(torch.inf, torch.inf).sort(dim=1, stable=True))
            distances[first:last][rows, : end - begin] = values
            indices[first:last][rows, : end - begin] = torch.where(values == torch.inf, -1, order + begin)
    return distances.masked_fill(~queries.isfinite().all(1, keepdim=True), torch.nan), indices


def pair_differences(
    queries: Tensor, points: Tensor, indices: Tensor, weights: Tensor, with_queries: bool, with_points: bool
) -> tuple[Tensor, Tensor]:
    """Sum weights[i, j] * (queries[i] - points[indices[i, j]]) for each query, and its negative for each point.

    Pairs of weight zero or index -1 are never read. A sum that is not asked for is empty.
    """
    for_queries, for_points = torch.zeros_like(queries), torch.zeros_like(points)
    for column, weight in zip(indices.T, weights.T, strict=True):
        live = (weight != 0) & (column >= 0)
        terms = weight[live, None] * (queries[live] - points[column[live]])
        for_queries[live] += terms
        for_points.index_add_(0, column[live], terms, alpha=-1)
    return for_queries if with_queries else queries.new_empty(0), for_points if with_points else points.new_empty(0)


def _unfound(like: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
    return like.new_full(shape, torch.inf), like.new_full(shape, -1, dtype=torch.int64)


def _slabs(queries: Tensor, points: Tensor) -> Iterator[tuple[slice, Tensor]]:
    step = max(_SLAB // max(len(points), 1), 1)
    for begin in range(0, len(queries) if len(points) else 0, step):
        rows = slice(begin, begin + step)
        yield rows, torch.cdist(queries[rows], points, compute_mode="donot_use_mm_for_euclid_dist")


def _nearest(queries: Tensor, points: Tensor, eligible: Tensor) -> tuple[Tensor, Tensor]:
    """Return each query's distance to the nearest eligible point, and its row. The first NaN beats any number."""
    distances, indices = _unfound(queries, len(queries))
    candidates = eligible.nonzero()[:, 0]
    for rows, slab in _slabs(queries, points[candidates]):
        distances[rows], best = slab.min(1)
        indices[rows] = candidates[best]
    return distances, indices
