"""Labelling with no weights: geometric features, a kernel over prototypes, and propagation along surfaces."""

import numpy as np
import torch
from torch import Tensor

from fastproto import ops
from fastproto.driver import distributed
from fastproto.driver.segmenting.head import H, KernelHead
from fastproto.driver.segmenting.lesson import Answer, Lesson, Points
from fastproto.driver.segmenting.tiles import Tile, split_into_tiles
from fastproto.encoders.geometric import GeometricEncoder, choose_cell

TILE = 150_000  # nodes
OVERLAP = 24.0  # cells: several times the distance that a score spreads
SAMPLE = 2000  # nodes that stand for the query
P = dict(alpha=0.98, own_alpha=0.95, seed=10.0, prior=0.03, own_prior=0.06, T=0.12)
# Brightness, red against green, and yellow against blue.
OPPONENTS = torch.tensor([[1 / 3, 2, 1], [1 / 3, -2, 1], [1 / 3, 0, -2]]) / 255


def label(lesson: Lesson, cell: float) -> Answer:
    """Label the query on a grid of the given cell."""
    examples = [_examples(_encode(points, cell), points, lesson) for points in lesson.supports]
    encoder = _encode(lesson.query, cell)
    own, xyz = lesson.query.labels is not None, encoder.nodes.xyz
    examples = examples or [_examples(encoder, lesson.query, lesson)]
    prototypes, labels, places = map(torch.cat, zip(*examples, strict=True))
    sampled = encoder.owner[_draw(len(encoder.owner), SAMPLE)] if False else _draw(len(xyz), SAMPLE)
    sample = encoder.features(sampled)
    head = KernelHead(prototypes, labels, lesson.classes, sample, places if own else None)
    # The head sees every class equally often, so it needs telling which are common here.
    shares = torch.bincount(head(sample, xyz[sampled]).argmax(1), minlength=lesson.classes) / len(sample)
    prior = P["own_prior" if own else "prior"] * (shares + 0.002).log()
    given = torch.full((len(xyz),), -1, dtype=torch.int32)
    if lesson.query.labels is not None:
        given.scatter_reduce_(0, encoder.owner, lesson.query.labels, "amax")

    def answer(tile: Tile) -> tuple[Tensor, Tensor]:
        patch = encoder.patch(tile.rows)
        # The last column carries each node's weight, by which the others are divided after they have spread.
        seeds = torch.cat([head(patch.features, xyz[tile.rows]), torch.ones(len(tile.rows), 1)], dim=1)
        known = (given[tile.rows] >= 0).nonzero()[:, 0]
        seeds[known, given[tile.rows[known]]] += P["seed"]
        spread = ops.propagate_labels(patch.neighbours, patch.weights, seeds, alpha=P["own_alpha" if own else "alpha"], tolerance=3e-3).scores
        scores = spread[: tile.core, :-1] / spread[: tile.core, -1:] + prior
        confidence, best = (scores / P["T"]).softmax(1).max(1)
        return best.int(), confidence

    tiles = split_into_tiles(xyz, min(TILE, max(20_000, 100 * TILE // lesson.classes)), OVERLAP)
    mine = [tiles[index] for index in distributed.share(len(tiles))]
    answers = distributed.gather([answer(tile) for tile in distributed.progress(mine, "labelling", len(mine), "tile")])
    best, confidence = torch.empty_like(given), torch.empty(len(xyz))
    for tile, found in zip(tiles, answers, strict=True):
        best[tile.rows[: tile.core]], confidence[tile.rows[: tile.core]] = found
    return Answer(best[encoder.owner], confidence[encoder.owner])


def common_cell(lesson: Lesson) -> float:
    """Return a cell that suits all the scans."""
    return max(choose_cell(points.xyz) for points in (lesson.query, *lesson.supports))


def _encode(points: Points, cell: float) -> GeometricEncoder:
    colour = torch.empty(len(points.xyz), 0) if points.colour is None else points.colour.float() @ OPPONENTS
    return GeometricEncoder(points.xyz, torch.column_stack([colour, *points.signals]), cell)


def _examples(encoder: GeometricEncoder, points: Points, lesson: Lesson) -> tuple[Tensor, Tensor, Tensor]:
    """Return the features, labels and places of as many nodes of each class as it has, up to an equal share."""
    assert points.labels is not None
    count, known = len(encoder.nodes.xyz), points.labels >= 0
    keys = np.sort((points.labels[known].long() * count + encoder.owner[known]).numpy())
    each = max(4, H["protos"] // lesson.classes // max(1, len(lesson.supports)))
    groups = np.split(keys, np.searchsorted(keys, np.arange(1, lesson.classes) * count))
    chosen = torch.cat([torch.from_numpy(group)[_draw(len(group), each)] for group in groups]).unique()
    return encoder.features(chosen % count), chosen // count, encoder.nodes.xyz[chosen % count]


def _draw(size: int, count: int) -> Tensor:
    """Return up to `count` of range(size), the same ones every time."""
    return torch.from_numpy(np.sort(np.random.default_rng(0).choice(size, min(size, count), replace=False)))
