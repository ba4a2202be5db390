"""Labelling with a checkpoint, whose encoder sees blocks of 1 m. They overlap by half, and are blended."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastproto.data.protocols import Protocol, Stream, generator
from fastproto.driver.building import load_model
from fastproto.driver.checkpoints import read_weights
from fastproto.driver.segmenting.lesson import Answer, Lesson, Points
from fastproto.driver.segmenting.tiles import Crew, Tile, split_into_tiles
from fastproto.encoders.geometric.grid import Groups
from fastproto.encoders.stratified_levels import interpolate
from fastproto.method import Clouds

STEP = 0.5  # metres: a block is two steps by two
TILE, TILE_SQUARES = 200_000, 400  # a tile holds this many points, or this many typical squares if that is more
SHOTS = 16  # blocks that a class is learned from, in each support
EXAMPLES = 256  # points of a class in each of them
LEAST_IN_SQUARE = 16  # points in the typical square of one step

Square = tuple[int, int]


class Squares:
    """Some points of a scan, by the square of the grid that they lie in."""

    def __init__(self, points: Points, rows: Tensor) -> None:
        self.points, self.rows, xy = points, rows, points.xyz[rows, :2]
        groups = Groups.of_cells(xy, STEP)
        members = groups.owner.argsort(stable=True).split(groups.size.tolist())
        corners = (xy[torch.stack([part[0] for part in members])] / STEP).floor().long().tolist()
        self._members = {(x, y): part for (x, y), part in zip(corners, members, strict=True)}

    def block(self, corner: Square) -> Tensor:
        """Return the places in `rows` of a block's points, in the scan's order."""
        squares = [(corner[0] + x, corner[1] + y) for x in (0, 1) for y in (0, 1)]
        places = torch.cat([self._members[square] for square in squares if square in self._members])
        return places[self.rows[places].argsort()]

    def blocks_over(self, first: int) -> list[Square]:
        """Return the lower corners of the blocks that hold any of the first points."""
        squares = (square for square, places in self._members.items() if places[0] < first)
        return sorted({(x - left, y - down) for x, y in squares for left in (0, 1) for down in (0, 1)})


class Trained:
    """Of two classes the more common is the method's background. With more, each is a way, and there is none."""

    def __init__(self, path: Path, device: torch.device) -> None:
        weights = read_weights(path)
        if weights.method == "coseg":
            raise ValueError(f"{weights.path} is COSeg, which is tied to its number of classes; use another method")
        self.path, self._notes, self._device = weights.path, weights.notes, device
        self._model = load_model(weights, None if weights.method else "fps", dataset=weights.dataset).to(device)
        self._protocol = Protocol.of(weights.protocol, weights.points)

    def check(self, lesson: Lesson) -> list[str]:
        """Raise if a block would hold next to nothing. Return notes on the model."""
        for points in (lesson.query, *lesson.supports):
            groups = Groups.of_cells(points.xyz[:, :2], STEP)
            typical = int(groups.size[groups.owner].median())
            if typical < min(LEAST_IN_SQUARE, len(points.xyz) / 100):
                raise ValueError(
                    f"{self.path} sees blocks of 1 m, and one would hold about {4 * typical} points; "
                    "give --scale if the unit is not the metre, or leave --checkpoint out"
                )
        return [*self._notes, "Model: {method} on {encoder}, from {}".format(self.path, **self._model.settings)]

    def label(self, lesson: Lesson, crew: Crew) -> Answer:
        teachers = lesson.supports or [lesson.query]
        features, labels = map(torch.cat, zip(*(self._examples(points) for points in teachers), strict=True))
        counts = torch.cat([points.labels for points in teachers if points.labels is not None]).add(1).bincount()[1:]
        order = counts.argsort(descending=True, stable=True)
        first = int(lesson.classes > 2)
        ways = order.argsort()[labels].to(self._device) + first
        support = Clouds(features, ways, torch.tensor([0, len(ways)]), lesson.classes - 1 + first)
        prototypes, xyz = self._model.method.prototypes(support), lesson.query.xyz

        def answer(tile: Tile) -> tuple[Tensor, Tensor]:
            squares, votes = Squares(lesson.query, tile.rows), torch.zeros(len(tile.rows), lesson.classes)
            for corner in squares.blocks_over(tile.core):
                places = squares.block(corner)
                found, sources, targets = self._encode(lesson.query, tile.rows[places])
                logits = self._model.method.logits(prototypes, found)[:, first:]
                if not logits.amax(1).isfinite().all():
                    raise ValueError(f"{self.path} gives logits that are not finite")
                # Methods differ in the unit of their logits.
                shares = (4 * logits / (logits.std(1).mean() + 1e-12)).softmax(1)
                offsets = xyz[tile.rows[places], :2] / STEP - torch.tensor(corner) - 1
                weights = (1.001 - offsets.abs()).clamp_min(1e-3).prod(1, keepdim=True)
                weights *= min(1, len(places) / 1000)  # encoders are trained on no sparser blocks
                votes[places] += weights * interpolate(shares, sources, targets).cpu()
            most, best = votes[: tile.core].max(1)
            return order[best], most / votes[: tile.core].sum(1)

        typical = int(Groups.of_cells(xyz[:, :2], STEP).size.median())
        return crew.answer(split_into_tiles(xyz[:, :2], max(TILE, TILE_SQUARES * typical), 2.01 * STEP), answer)

    def _examples(self, points: Points) -> tuple[Tensor, Tensor]:
        """Return features and labels of labelled points, from blocks around a few points of each class."""
        assert points.labels is not None
        squares, rng = Squares(points, torch.arange(len(points.xyz))), np.random.default_rng(0)
        wanted: dict[Square, set[int]] = {}
        for label in points.labels[points.labels >= 0].unique().tolist():
            rows = (points.labels == label).nonzero()[:, 0]
            centres = points.xyz[rows[rng.choice(len(rows), min(SHOTS, len(rows)), replace=False)], :2]
            for x, y in ((centres / STEP).round().long() - 1).tolist():
                wanted.setdefault((x, y), set()).add(label)
        features, labels = [], []
        for corner, classes in sorted(wanted.items()):
            rows = squares.block(corner)
            found, sources, targets = self._encode(points, rows)
            members = [(points.labels[rows] == label).nonzero()[:, 0] for label in sorted(classes)]
            chosen = torch.cat([part[rng.permutation(len(part))[:EXAMPLES]] for part in members])
            features.append(interpolate(found, sources, targets[chosen.to(self._device)]))
            labels.append(points.labels[rows[chosen]].long())
        return torch.cat(features), torch.cat(labels)

    def _encode(self, points: Points, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features of a sample of a block, their positions, and the positions of all its points."""
        xyz = points.xyz[rows] - points.xyz[rows].amin(0)
        block = np.zeros((len(rows), 7), np.float32)  # black if there is no colour, as `prepare` stores it
        block[:, :3], block[:, 3:6] = xyz, 0 if points.colour is None else points.colour[rows]
        cloud, sampled = self._protocol.sample(block, generator(0, Stream.BLOCK))
        encoded, xyz = self._model.encode([cloud]), xyz.to(self._device)
        return encoded.features, encoded.of_rows(xyz[torch.from_numpy(sampled).to(self._device)]), xyz
