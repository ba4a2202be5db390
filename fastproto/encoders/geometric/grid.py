"""Sparse grids: which cell a point is in, what a cell holds, and how large a cell should be."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto import ops

CELLS_IN_HEIGHT = 56
MOST_SPACINGS = 12  # in a cell
QUERIES = 1 << 20  # in one search
BATCH = 1 << 15  # rows whose neighbourhoods stay in the cache


class Groups(NamedTuple):
    """A partition of some rows."""

    owner: Tensor  # (rows,) int64
    size: Tensor  # (groups,) int64

    @classmethod
    def of_keys(cls, keys: Tensor) -> "Groups":
        """Group equal keys, in rising order."""
        return cls(*keys.unique(return_inverse=True, return_counts=True)[1:])

    @classmethod
    def of_cells(cls, points: Tensor, cell: float) -> "Groups":
        """Group points (rows, dim) by grid cell, ordered by x, then y, then z."""
        keys, span = torch.zeros(len(points), dtype=torch.int64), 1
        for axis in points.unbind(1):
            index = (axis / cell).floor_().clamp_(-(2.0**60), 2.0**60).long()
            steps = int(index.sub_(index.min()).max()) + 1
            if span * steps >= 2**63:  # far strays: number only the cells in use
                keys, index, span, steps = cls.of_keys(keys).owner, cls.of_keys(index).owner, len(keys), len(keys)
            keys.mul_(steps).add_(index)
            span *= steps
        return cls.of_keys(keys)

    def mean(self, values: Tensor) -> Tensor:
        """Return (groups, width) for values (rows, width)."""
        means = torch.empty(len(self.size), values.shape[1])
        for mean, column in zip(means.unbind(1), values.unbind(1), strict=True):
            mean.copy_(torch.bincount(self.owner, column.double()) / self.size)
        return means

    def least(self, values: Tensor) -> Tensor:
        return values.new_empty(len(self.size)).scatter_reduce_(0, self.owner, values, "amin", include_self=False)

    def most(self, values: Tensor) -> Tensor:
        return values.new_empty(len(self.size)).scatter_reduce_(0, self.owner, values, "amax", include_self=False)


def choose_cell(xyz: Tensor) -> float:
    """Return the finest cell for a scan: a part of the height of what stands in it, but no finer than its points."""
    distances = ops.knn(xyz, min(33, len(xyz)), queries=_sample(xyz, 4000)).distances
    reach, distinct = distances[:, -1], 1 + (distances.diff(dim=1) > 0).sum(1)
    spacings = (reach * (math.pi / distinct).sqrt())[reach > 0]
    spacing = float(spacings.median()) if len(spacings) else float((xyz.amax(0) - xyz.amin(0)).max()) / 256 or 1.0
    sample = _sample(xyz, 2_000_000)
    columns = Groups.of_cells(sample[:, :2], 32 * spacing)
    height = float((columns.most(sample[:, 2]) - columns.least(sample[:, 2])).quantile(0.9))
    cell = min(max(height / CELLS_IN_HEIGHT, spacing), MOST_SPACINGS * spacing)
    # A ladder of sizes keeps the grid still when the points change a little, or their unit by a power of ten.
    return 10 ** (round(24 * math.log10(cell)) / 24)


def neighbourhoods(points: Tensor, k: int, queries: Tensor | None = None) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield, a batch of queries at a time, their rows and the distances and indices of up to k nearest points."""
    queries = points if queries is None else queries
    for first in range(0, len(queries), QUERIES):
        part = None if queries is points and len(points) <= QUERIES else queries[first : first + QUERIES]
        distances, indices = ops.knn(points, min(k, len(points)), queries=part)
        for start in range(0, len(indices), BATCH):
            rows = slice(start, start + BATCH)
            yield slice(first + start, first + start + BATCH), distances[rows], indices[rows]


def connect(near: Tensor, linked: Tensor) -> Groups:
    """Return the connected parts of a graph that joins node i to near[i, j] wherever linked[i, j]."""
    root = torch.arange(len(near), dtype=near.dtype)
    for ends, chosen in zip(near.unbind(1), linked.unbind(1), strict=True):
        first, second = root, root.index_select(0, ends)
        while len(apart := ((first != second) & chosen).nonzero()[:, 0]):
            first, second, chosen = first[apart], second[apart], torch.tensor(True)
            root.scatter_reduce_(0, torch.maximum(first, second).long(), torch.minimum(first, second), "amin")
            while not torch.equal(above := root.index_select(0, root), root):
                root = above
            first, second = root[first], root[second]
    return Groups.of_keys(root)


def _sample(points: Tensor, count: int) -> Tensor:
    return points[:: -(-len(points) // count)]
