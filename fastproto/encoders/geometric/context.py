"""What lies around a node beyond its neighbourhood: the column that it stands in, and the surface that it lies on."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastproto.encoders.geometric.grid import BATCH, Groups, connect, neighbourhoods
from fastproto.encoders.geometric.shape import Nodes, Shapes, differences

GAP = 4.0  # the least empty height that parts two things in a column
FLAT, TURN, STEP = 0.25, 0.03, 0.5  # the limits of a smooth surface
PATCH_TURN, CONTRAST = 0.1, 0.04  # those of a patch of one colour
LARGE = 1e4  # nodes and squared cells beyond which all surfaces are alike


class Columns(NamedTuple):
    """One level of the grid seen from above."""

    owner: Tensor  # the column of each node or column of the level below
    table: Tensor  # (columns, 4): the ground, the roof, and x and y of the centre of the columns around
    reach: Tensor  # (columns, 8): how far the columns around reach along each bearing; none at the finest level


def bearings(normals: Tensor) -> Tensor:
    """Return eight level directions (2, 8), four of them square to the most common walls."""
    x, y = normals[:: max(1, len(normals) // 100_000), :2].double().unbind(1)
    angles = torch.complex(x, y).pow(4).sum().angle() / 4 + torch.arange(8) * torch.pi / 4
    return torch.stack([angles.cos(), angles.sin()]).float()


def column_levels(xyz: Tensor, levels: int, directions: Tensor) -> list[Columns]:
    """Return grids of columns 2, 4, ... cells wide, over nodes that are two cells wide."""
    result, xy, low, high = [], xyz[:, :2], xyz[:, 2], xyz[:, 2]
    ends = [xy @ direction for direction in directions.T]
    for level in range(1, levels + 1):
        columns = Groups.of_cells(xy, 2**level)
        ends = [columns.most(values) for values in ends]
        xy, low, high = columns.mean(xy), columns.least(low), columns.most(high)
        table, near = torch.empty(len(xy), 4), torch.empty(len(xy), min(9, len(xy)), dtype=torch.int32)
        for rows, _, around in neighbourhoods(xy, 21):
            table[rows, 2:], near[rows] = functional.embedding_bag(around, xy, mode="mean"), around[:, :9]
        # An opening and a closing: they pass over what is narrower than the window, and keep slopes.
        table[:, 0], table[:, 1] = _most(-_most(-low, near), near), -_most(-_most(high, near), near)
        reach = torch.stack([_most(values, near) for values in ends], dim=1) if level > 1 else torch.empty(0)
        result.append(Columns(columns.owner, table, reach))
    return result


def stacking(xyz: Tensor, column: Tensor) -> Tensor:
    """Return (nodes, 7): how much of its column is filled below, above and in all; its run's ends; the gaps beyond.

    A run is nodes that lie on each other without a gap. Nodes are in the order of `Groups.of_cells`.
    """
    z, size = xyz[:, 2], torch.bincount(column)
    below = torch.arange(len(z)) - (size.cumsum(0) - size)[column]
    starts = functional.pad((column.diff() != 0) | (z.diff() > GAP), (1, 0), value=True)
    runs = Groups(owner := starts.cumsum(0) - 1, torch.bincount(owner))
    low, high = runs.least(z), runs.most(z)
    gaps = torch.where(column[starts].diff() == 0, low[1:] - high[:-1], 0)
    under, over = functional.pad(gaps, (1, 0))[owner], functional.pad(gaps, (0, 1))[owner]
    values = below, size[column] - 1 - below, size[column], z - low[owner], high[owner] - z, under, over
    return torch.stack([value.clamp(0, 1e4).sqrt().half() for value in values], dim=1)


def surfaces(nodes: Nodes, shapes: Shapes, heights: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Grow smooth surfaces, and patches of one colour on them. Return for each kind the owners and the features."""
    flat, (smooth, alike) = shapes.features[:, 0] < FLAT, torch.empty(2, *shapes.near.shape, dtype=torch.bool)
    for start in range(0, len(heights), BATCH):
        rows = slice(start, start + BATCH)
        _, step, turn, contrast = differences(nodes, shapes, rows)
        smooth[rows] = (turn < TURN) & (step < STEP) & flat[rows, None] & flat[shapes.near[rows]]
        alike[rows] = (turn < PATCH_TURN) & (contrast < CONTRAST)
    result = []
    for linked in (alike, smooth) if nodes.channels.shape[1] else (smooth,):
        parts = connect(shapes.near, linked)
        spread = parts.mean((nodes.xyz - parts.mean(nodes.xyz)[parts.owner]).square_())
        extents = torch.stack([parts.size, spread[:, :2].sum(1), spread[:, 2]], dim=1).clamp_max(LARGE).log1p()
        ends = torch.stack([parts.least(heights), parts.most(heights)], dim=1).clamp(0, 1e4)
        result.append((parts.owner, torch.cat([extents, ends, parts.mean(nodes.channels)], dim=1).half()))
    return result


def _most(values: Tensor, near: Tensor) -> Tensor:
    return torch.cat([values.index_select(0, part.flatten()).view(part.shape).amax(1) for part in near.split(BATCH)])
