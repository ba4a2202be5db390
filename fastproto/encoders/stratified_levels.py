"""The geometry of the Stratified Transformer: its three levels of points, their windows, and moves between levels."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from fastproto import ops
from fastproto.ops.arguments import as_float, as_offsets, full_precision

LEVELS, FARTHEST = 3, 1e4


class Level(NamedTuple):
    xyz: Tensor  # (points, 3)
    rows: Tensor  # (points,) of the input
    offsets: Tensor  # (clouds + 1,), on the CPU
    sparse: Tensor  # rows of this level that are keys throughout their large window


def sample_levels(xyz: Tensor, offsets: Tensor, coupled: bool) -> list[Level]:
    """Return all points, then a quarter and a sixteenth of them in the order of farthest point sampling.

    Sampling a sample again picks its first rows, so one run serves every level and every sparse set.
    """
    _check_coordinates(xyz)
    sizes = [offsets.diff().tolist()]
    for _ in range(LEVELS - 1):
        sizes.append(_quarters(sizes[-1], coupled))
    picks = ops.farthest_point_sample(xyz, sizes[1], offsets=offsets)

    def first_picks(counts: list[int]) -> Tensor:
        return torch.cat([picks.new_empty(0), *(cloud[:count] for cloud, count in zip(picks, counts, strict=True))])

    eighths = [[min(size // 8 + 1, size) for size in level] for level in sizes]
    numbers = torch.arange(len(xyz), device=xyz.device)
    levels = [Level(xyz, numbers, offsets, first_picks(eighths[0]))]
    for counts, sparse_counts in zip(sizes[1:], eighths[1:], strict=True):
        rows, bounds = first_picks(counts), [0, *accumulate(counts)]
        runs = (numbers[begin : begin + count] for begin, count in zip(bounds, sparse_counts, strict=False))
        levels.append(Level(xyz[rows], rows, offsets.new_tensor(bounds), torch.cat([numbers[:0], *runs])))
    return levels


def partitions(level: Level, window: float, coupled: bool) -> list[tuple[Tensor, Tensor]]:
    """Return the numbers of each point's small and large window: for even blocks, then for odd ones."""
    xyz, sizes = level.xyz.float(), level.offsets.diff().tolist()
    if not len(xyz):
        return [(level.rows, level.rows)] * 2
    # Everything is made on the device, as a copy from the host would wait for the sampling to finish.
    clouds = torch.cat([level.rows.new_full((size,), cloud) for cloud, size in enumerate(sizes)])
    parts = [xyz] if coupled else xyz.split(sizes)
    origins = torch.cat([part.amin(0).expand_as(part) for part in parts if len(part)])
    grids = torch.arange(4, dtype=xyz.dtype, device=xyz.device)[:, None, None]
    sides, shifts = (1 + grids % 2) * window, (grids - 1).clamp_min(0) / 2 * window  # 1 2 1 2 and 0 0 0.5 1 windows
    places = ((xyz.T + shifts - origins.T) / sides).long()  # (4, axes, points)
    spans, keys = places.amax(2, keepdim=True) + 1, clouds
    for axis in range(3):
        keys = keys * spans[:, axis] + places[:, axis]
    ordered, order = keys.sort()
    numbers = torch.empty_like(keys).scatter_(1, order, (ordered.diff(prepend=ordered[:, :1]) != 0).cumsum(1))
    return [(numbers[0], numbers[1]), (numbers[2], numbers[3])]


def interpolate(
    values: Tensor,
    source_xyz: Tensor,
    target_xyz: Tensor,
    source_offsets: Tensor | None = None,
    target_offsets: Tensor | None = None,
) -> Tensor:
    """Carry values (sources, channels) to the targets of the same cloud: (targets, channels).

    Each target takes the mean of its three nearest sources, weighted by 1 / (distance + 1e-8).
    """
    values = as_float("values", values)
    source_xyz, target_xyz = as_float("source_xyz", source_xyz).detach(), as_float("target_xyz", target_xyz).detach()
    if values.ndim != 2 or len(values) != len(source_xyz):
        raise ValueError(f"values must have shape ({len(source_xyz)}, channels), not {tuple(values.shape)}")
    sources = as_offsets("source_offsets", source_offsets, source_xyz)
    targets = as_offsets("target_offsets", target_offsets, target_xyz)
    distances, indices = ops.knn(source_xyz, 3, queries=target_xyz, offsets=sources, query_offsets=targets)
    if (starved := (sources.diff() == 0) & (targets.diff() > 0)).any():
        raise ValueError(f"cloud {starved.nonzero()[0, 0]} has targets, but no source to interpolate from")
    indices = torch.where(indices < 0, indices[:, :1], indices).clamp_min(0)  # An empty slot has no weight.
    weights = 1 / (distances + 1e-8)
    weights = (weights / weights.sum(1, keepdim=True)).to(values.dtype)
    with full_precision(values):
        return embedding_bag(indices, values, mode="sum", per_sample_weights=weights)


def _quarters(sizes: list[int], coupled: bool) -> list[int]:
    if not coupled:
        return [min(size // 4 + 1, size) for size in sizes]
    # The release rounds the first cloud's share down, and after that only the running total.
    ends = accumulate([0, *(size / 4 + 1 if cloud else size // 4 + 1 for cloud, size in enumerate(sizes))])
    return [min(int(end) - int(begin), size) for (begin, end), size in zip(pairwise(ends), sizes, strict=True)]


def _check_coordinates(xyz: Tensor) -> None:
    message = f"xyz must be finite and within {FARTHEST:.0f} m of the origin: subtract the cloud's minimum, in float64"
    sound = (xyz.abs() <= FARTHEST).all()
    if not xyz.is_cpu:
        torch._assert_async(sound, message)
    elif not sound:
        raise ValueError(message)
