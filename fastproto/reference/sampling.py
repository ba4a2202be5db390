"""Farthest point sampling."""

import torch
from torch import Tensor


def farthest_point_sample(points: Tensor, offsets: Tensor, counts: Tensor, slots: int, start: int) -> Tensor:
    """Return rows (clouds, slots): counts[c] picks of cloud c, then -1. No count exceeds its cloud's size."""
    picks = torch.full((len(counts), slots), -1, device=points.device)
    bounds = offsets.tolist()
    for row, begin, end, count in zip(picks, bounds, bounds[1:], counts.tolist(), strict=False):
        cloud = points[begin:end]
        nearest = cloud.new_full((len(cloud),), torch.inf)
        pick = row.new_full((1,), start)
        for step in range(count):
            row[step : step + 1] = pick + begin
            # A NaN distance lowers nothing, and a taken point falls below every duplicate of it.
            nearest = nearest.fmin(_squared_norms(cloud - cloud[pick])).index_fill(0, pick, -1)
            pick = nearest.argmax(0, keepdim=True)
    return picks


def _squared_norms(rows: Tensor) -> Tensor:
    """Up to three channels the order is fixed, (x^2 + y^2) + z^2 with each step rounded, on every back end."""
    squares = rows * rows
    return sum(squares.T[1:], squares[:, 0]) if rows.shape[1] <= 3 else squares.sum(1)
