"""Labelling with no weights: geometric features, a kernel over prototypes, and propagation along surfaces."""

import numpy as np
import torch
from torch import Tensor

from fastproto import ops
from fastproto.driver.segmenting.lesson import Answer, Lesson, Points
from fastproto.driver.segmenting.tiles import Crew, Tile, split_into_tiles
from fastproto.encoders.geometric import GeometricEncoder, choose_cell
from fastproto.kernel_head import KernelHead

TILE = 150_000  # nodes
OVERLAP = 24.0  # cells: several times the distance that a score spreads
SAMPLE = 2000  # nodes that stand for the query
PROTOTYPES, LEAST_IN_CLASS, MOST_IN_CLASS = 2000, 4, 300
# Each pair is for labels from other scans, and for the scan's own.
ALPHA, PRIOR = (0.98, 0.95), (0.03, 0.06)
GIVEN = 10.0  # the score of a node's own label, beside about 1 from the head
TEMPERATURE, TOLERANCE = 0.12, 3e-3
# Brightness, red against green, and yellow against blue.
OPPONENTS = ((1 / 3, 2, 1), (1 / 3, -2, 1), (1 / 3, 0, -2))


def label(lesson: Lesson, cell: float, crew: Crew) -> Answer:
    """Label the query on a grid of the given cell."""
    each = min(MOST_IN_CLASS, max(LEAST_IN_CLASS, PROTOTYPES // lesson.classes))
    examples = [_examples(_encode(points, cell), points, each) for points in lesson.supports]
    encoder = _encode(lesson.query, cell)
    own, xyz = lesson.query.labels is not None, encoder.nodes.xyz
    found = [torch.cat(parts) for parts in zip(*examples or [_examples(encoder, lesson.query, each)], strict=True)]
    kept = _draw_by_class(found[1], each)
    prototypes, labels, places = (values[kept] for values in found)
    sampled = _draw(len(xyz), SAMPLE)
    sample = encoder.features(sampled)
    head = KernelHead(prototypes, labels, lesson.classes, sample, places if own else None)
    # The head sees every class equally often, so it needs telling which are common here.
    shares = torch.bincount(head(sample, xyz[sampled]).argmax(1), minlength=lesson.classes) / len(sample)
    prior = PRIOR[own] * (shares + 0.002).log()
    given = torch.full((len(xyz),), -1, dtype=torch.int32)
    if lesson.query.labels is not None:
        given.scatter_reduce_(0, encoder.owner, lesson.query.labels, "amax")

    def answer(tile: Tile) -> tuple[Tensor, Tensor]:
        patch = encoder.patch(tile.rows)
        # The last column carries each node's weight, by which the others are divided after they have spread.
        seeds = torch.cat([head(patch.features, xyz[tile.rows]), torch.ones(len(tile.rows), 1)], dim=1)
        known = (given[tile.rows] >= 0).nonzero()[:, 0]
        seeds[known, given[tile.rows[known]]] += GIVEN
        spread, residual = ops.propagate_labels(
            patch.neighbours, patch.weights, seeds, alpha=ALPHA[own], tolerance=TOLERANCE
        )
        if not residual <= 2 * TOLERANCE:
            raise ValueError(
                f"the scores do not settle on a cell of {cell:g}; choose one that suits the scan with --cell"
            )
        scores = spread[: tile.core, :-1] / spread[: tile.core, -1:] + prior
        confidence, best = (scores / TEMPERATURE).softmax(1).max(1)
        return best.int(), confidence

    tiles = split_into_tiles(xyz, min(TILE, max(20_000, 100 * TILE // lesson.classes)), OVERLAP)
    best, confidence = crew.answer(tiles, answer)
    return Answer(best[encoder.owner], confidence[encoder.owner])


def common_cell(lesson: Lesson) -> float:
    """Return a cell that suits all the scans."""
    return max(choose_cell(points.xyz) for points in (lesson.query, *lesson.supports))


def _encode(points: Points, cell: float) -> GeometricEncoder:
    rgb, opponents = points.colour, torch.tensor(OPPONENTS) / 255
    channels = torch.column_stack([points.xyz[:, :0] if rgb is None else rgb.float() @ opponents, *points.signals])
    return GeometricEncoder(points.xyz, channels, cell)


def _examples(encoder: GeometricEncoder, points: Points, each: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the features, labels and places of up to `each` nodes of each class."""
    assert points.labels is not None
    count, known = len(encoder.nodes.xyz), points.labels >= 0
    # Sorting makes the draw independent of the order of the points.
    keys = torch.from_numpy(np.sort((points.labels[known].long() * count + encoder.owner[known]).numpy()))
    chosen = keys[_draw_by_class(keys // count, each)].unique()
    return encoder.features(chosen % count), chosen // count, encoder.nodes.xyz[chosen % count]


def _draw_by_class(labels: Tensor, each: int) -> Tensor:
    groups = labels.argsort(stable=True).split(labels.bincount().tolist())
    return torch.cat([rows[_draw(len(rows), each)] for rows in groups])


def _draw(size: int, count: int) -> Tensor:
    """Return up to `count` of range(size), the same ones every time."""
    return torch.from_numpy(np.sort(np.random.default_rng(0).choice(size, min(size, count), replace=False)))
