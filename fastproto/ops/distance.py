"""Distances to the nearest prototype of each class, and back, with no distance matrix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastproto import backends
from fastproto.ops.arguments import as_float, as_index, check_range, floats, integers
from fastproto.ops.pairs import distance_gradients
from fastproto.ops.registration import gradient, operator

_POINTS, _PROTOTYPES = floats("points", "dim"), floats("classes", "slots", "dim")


class Nearest(NamedTuple):
    distances: Tensor  # Euclidean, not squared
    indices: Tensor  # int64; -1 where there is none


class TwoWay(NamedTuple):
    to_prototype: Tensor  # (points,)
    nearest_prototype: Tensor  # (points,) int64, a slot of the point's class
    to_point: Tensor  # (classes, slots)
    nearest_point: Tensor  # (classes, slots) int64, a row of the points


def min_distance(points: Tensor, prototypes: Tensor) -> Nearest:
    """Return each point's distance to the nearest prototype of each class, and its slot: both (points, classes).

    Ties go to the lowest slot. A slot of +inf is empty, and a class with no other gives (+inf, -1). NaN shows in
    the distances that it touches. The gradient at distance zero is zero.

    Args:
        points: (points, dim).
        prototypes: (classes, slots, dim).
    """
    return Nearest(*_min_distance(as_float("points", points), as_float("prototypes", prototypes)))


def two_way_distance(points: Tensor, labels: Tensor, prototypes: Tensor) -> TwoWay:
    """Within each class, return each point's nearest prototype and each prototype's nearest point, in one pass.

    The rules of `min_distance` hold. Ignored points, empty slots and the prototypes of a class with no points
    give (+inf, -1).

    Args:
        points: (points, dim).
        labels: (points,), in -1..classes - 1. Rows labelled -1 are never read.
        prototypes: (classes, slots, dim).
    """
    points, prototypes = as_float("points", points), as_float("prototypes", prototypes)
    return TwoWay(*_two_way_distance(points, as_index("labels", labels), prototypes))


@operator(floats("points", "classes"), integers("points", "classes"), points=_POINTS, prototypes=_PROTOTYPES)
def _min_distance(points: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    return backends.run("min_distance", points, prototypes)


@operator(
    floats("points"),
    integers("points"),
    floats("classes", "slots"),
    integers("classes", "slots"),
    points=_POINTS,
    labels=integers("points"),
    prototypes=_PROTOTYPES,
)
def _two_way_distance(points: Tensor, labels: Tensor, prototypes: Tensor) -> tuple[Tensor, ...]:
    check_range("labels", labels, len(prototypes))
    return backends.run("two_way_distance", points, labels, prototypes)


def _rows(classes: Tensor, slots: Tensor, prototypes: Tensor) -> Tensor:
    """Return the rows of the flattened prototypes."""
    return torch.where(slots < 0, -1, slots + classes * prototypes.shape[1])


@gradient(_min_distance)
def _(needed: Sequence[bool], inputs: Any, outputs: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    points, prototypes = inputs
    distances, slots = outputs
    rows = _rows(torch.arange(prototypes.shape[0], device=slots.device), slots, prototypes)
    grad_points, grad_rows = distance_gradients(
        points, prototypes.flatten(0, 1), rows, distances, grad, (needed[0], needed[1])
    )
    return grad_points, grad_rows.view(prototypes.shape) if needed[1] else None


@gradient(_two_way_distance, of=(0, 2))
def _(needed: Sequence[bool], inputs: Any, outputs: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    points, labels, prototypes = inputs
    to_prototype, slots, to_point, nearest_point = outputs
    flat, rows = prototypes.flatten(0, 1), _rows(labels, slots, prototypes)
    from_points = distance_gradients(points, flat, rows, to_prototype, grads[0], (needed[0], needed[2]))
    from_rows = distance_gradients(
        flat, points, nearest_point.flatten(), to_point.flatten(), grads[1].flatten(), (needed[2], needed[0])
    )
    grad_prototypes = (from_points[1] + from_rows[0]).view(prototypes.shape) if needed[2] else None
    return from_points[0] + from_rows[1], None, grad_prototypes
