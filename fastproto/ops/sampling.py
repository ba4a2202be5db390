"""Farthest point sampling."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from fastproto import backends
from fastproto.ops.arguments import as_float, as_offsets, as_size, check_offsets, floats, integers
from fastproto.ops.registration import operator


def farthest_point_sample(
    points: Tensor, count: int | Sequence[int], *, offsets: Tensor | Sequence[int] | None = None, start: int = 0
) -> Tensor:
    """Pick distinct points, each the farthest from those picked before it. Ties go to the lowest index.

    Args:
        points: (points, dim), or a batch (clouds, points, dim).
        count: picks per cloud, at most its size; or a list with one count per cloud.
        offsets: (clouds + 1,), on the CPU: where the clouds of concatenated `points` begin and end.
        start: the first pick, counted within each cloud.

    Returns:
        int64 rows of `points` in pick order: (count,) for one cloud, else (clouds, count). For a batch they count
        within each cloud. Rows of an empty cloud, and slots beyond a cloud's own count, are -1.
    """
    points = as_float("points", points).detach()
    if points.ndim == 3:
        if offsets is not None:
            raise ValueError(f"offsets need points of shape (points, dim), not a batch {tuple(points.shape)}")
        bounds = torch.arange(points.shape[0] + 1, device="cpu") * points.shape[1]
        picks = farthest_point_sample(points.flatten(0, 1), count, offsets=bounds, start=start)
        return torch.where(picks < 0, picks, picks % max(points.shape[1], 1))
    bounds = as_offsets("offsets", offsets, points)
    if isinstance(count, (list, tuple)):
        if len(count) != len(bounds) - 1:
            raise ValueError(f"count must have one entry for each of the {len(bounds) - 1} clouds, not {len(count)}")
        sizes = [as_size("count", entry) for entry in count]
        counts, slots = torch.tensor(sizes, dtype=torch.int64, device="cpu"), max([0, *sizes])
    else:
        slots = as_size("count", count)
        counts = torch.full_like(bounds[1:], slots)
    if offsets is None and points.ndim == 2 and slots > points.shape[0]:
        raise ValueError(f"count is {slots}, but there are only {points.shape[0]} points")
    picks = _farthest_point_sample(points, bounds, counts, slots, as_size("start", start))
    return picks[0] if offsets is None else picks


@operator(
    integers("clouds", "slots"),
    points=floats("points", "dim"),
    offsets=integers("bounds", on_host=True),
    counts=integers("clouds", on_host=True),
    slots=int,
    start=int,
)
def _farthest_point_sample(points: Tensor, offsets: Tensor, counts: Tensor, slots: int, start: int) -> Tensor:
    sizes = [end - begin for begin, end in pairwise(check_offsets("offsets", offsets, len(points)))]
    for cloud, (size, count) in enumerate(zip(sizes, counts.tolist(), strict=True)):
        if not 0 <= count <= slots:
            raise ValueError(f"count must lie in 0..{slots}, but is {count}")
        if 0 < size < count:
            raise ValueError(f"count is {count}, but cloud {cloud} has only {size} points")
        if size and count and not 0 <= start < size:
            raise ValueError(f"start is {start}, but cloud {cloud} has only {size} points")
    return backends.run("farthest_point_sample", points, offsets, counts.minimum(offsets.diff()), slots, start)
