"""A scan as a pyramid of grids, from which the features of any of its finest nodes follow."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.encoders.geometric.context import Columns, bearings, column_levels, stacking, surfaces
from fastproto.encoders.geometric.grid import Groups
from fastproto.encoders.geometric.shape import LINKS, Nodes, Shapes, describe, differences

LEVELS, COLUMN_LEVELS = 3, 5  # above the finest
FINE_NEIGHBOURS, NEIGHBOURS = 12, 16
SHIFT = 0.37193  # keeps points with round coordinates off the cells' borders
CONTRAST, TURN, STEP = 0.06, 0.1, 0.5  # each divides a link's weight by e


class Patch(NamedTuple):
    """The nodes of a tile, and a graph over them whose weights fall at edges in shape and in colour."""

    features: Tensor  # (nodes, dim)
    neighbours: Tensor  # (nodes, links) int64, rows of the patch
    weights: Tensor  # (nodes, links)


class GeometricEncoder:
    """Features for one scan.

    Args:
        xyz: (points, 3) float32, finite, with the origin among the points.
        channels: (points, channels): colour and the like, each spanning about 1. There may be none.
        cell: the finest grid's, in the unit of xyz. Features of scans with the same cell can be compared.

    Attributes:
        nodes: the occupied cells of the finest grid.
        owner: (points,), each point's node.
    """

    def __init__(self, xyz: Tensor, channels: Tensor, cell: float) -> None:
        self.owner, self.nodes = _coarser(Nodes((xyz / cell).add_(SHIFT), channels), 1)
        self._levels: list[tuple[Tensor, Shapes]] = []
        nodes = self.nodes
        for level in range(1, LEVELS + 1):
            owner, nodes = _coarser(nodes, 2**level)
            shapes = describe(nodes, NEIGHBOURS if level > 1 else FINE_NEIGHBOURS, links=LINKS if level == 1 else 0)
            self._levels.append((owner, shapes._replace(near=torch.empty(0))))
            if level == 1:
                self._bearings = bearings(shapes.planes[:, 3:])
                self._columns = column_levels(nodes.xyz, COLUMN_LEVELS, self._bearings)
                self._stacking = stacking(nodes.xyz, self._columns[0].owner)
                *_, (widest, rows) = self._over(torch.arange(len(nodes.xyz)))
                self._surfaces = surfaces(nodes, shapes, nodes.xyz[:, 2] - widest.table[rows, 0])

    def features(self, rows: Tensor) -> Tensor:
        """Return (rows, dim) for any nodes."""
        chosen = self.nodes.select(rows)
        return self._features(rows, chosen, describe(self.nodes, FINE_NEIGHBOURS, chosen.xyz))

    def patch(self, rows: Tensor) -> Patch:
        """Encode nodes that make up a region. Only within a few cells of its rim do features differ from `features`."""
        nodes = self.nodes.select(rows)
        shapes = describe(nodes, FINE_NEIGHBOURS, links=LINKS)
        length, step, turn, contrast = differences(nodes, shapes)
        weights = torch.exp(-contrast / CONTRAST - turn / TURN - step / STEP - (length / 3).square()) + 1e-3
        return Patch(self._features(rows, nodes, shapes), shapes.near.long(), weights)

    def _features(self, rows: Tensor, nodes: Nodes, finest: Shapes) -> Tensor:
        xyz, z = nodes.xyz, nodes.xyz[:, 2:]
        parts = [nodes.channels, finest.features, _over_plane(xyz, finest.planes)]
        middle = self._levels[0][0][rows]
        for owner, shapes in self._levels:
            rows = owner[rows]
            parts += [shapes.features[rows], _over_plane(xyz, shapes.planes[rows])]
        parts += [self._stacking[middle], *(table[owner[middle]] for owner, table in self._surfaces)]
        along = xyz[:, :2] @ self._bearings
        for level, (columns, rows) in enumerate(self._over(middle), start=1):
            table = columns.table[rows]
            height, headroom = (z - table[:, :1]).clamp(0, 1e4), (table[:, 1:2] - z).clamp(0, 1e4)
            parts += [(height + 0.1).log(), (headroom + 0.5).sqrt()]
            if level < COLUMN_LEVELS:  # how far off centre the node is, which is large at the scan's rim
                parts.append(((xyz[:, :2] - table[:, 2:]) / 2**level).square().sum(1, keepdim=True).sqrt().clamp_max(4))
            if (
                1 < level < COLUMN_LEVELS
            ):  # how far inside the outline: a wall lies on it, and what stands before it not
                parts.append(
                    (columns.reach[rows] - along).amin(1, keepdim=True).clamp(0, 2 ** (level + 1)).add(1).log()
                )
        parts += [height, height / (height + headroom + 1)]
        return torch.cat([part.float() for part in parts], dim=1)

    def _over(self, rows: Tensor) -> Iterator[tuple[Columns, Tensor]]:
        """Yield each level of columns, with the ones that hold the given nodes of the second grid."""
        for columns in self._columns:
            rows = columns.owner[rows]
            yield columns, rows


def _coarser(nodes: Nodes, cell: float) -> tuple[Tensor, Nodes]:
    groups = Groups.of_cells(nodes.xyz, cell)
    return groups.owner, Nodes(groups.mean(nodes.xyz), groups.mean(nodes.channels))


def _over_plane(xyz: Tensor, planes: Tensor) -> Tensor:
    """Return (nodes, 1): the height over a plane, fading as the plane grows steep, and stretched near zero."""
    return (30 * ((xyz - planes[:, :3]) * planes[:, 3:]).sum(1, keepdim=True) * planes[:, 5:]).asinh()
