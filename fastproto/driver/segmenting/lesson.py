"""What a labeller is given and what it returns."""

from typing import NamedTuple

from torch import Tensor


class Points(NamedTuple):
    """The usable points of a scan."""

    xyz: Tensor  # (points, 3) float32, from an origin among them; in metres if the file has units
    colour: Tensor | None  # (points, 3) uint8
    signals: list[Tensor]  # intensity and returns, each (points,) and spanning about 1
    labels: Tensor | None  # (points,) int32: 0..classes - 1, or -1


class Lesson(NamedTuple):
    """All scans have the same channels. Without supports, the query has the labels."""

    query: Points
    supports: list[Points]
    classes: int


class Answer(NamedTuple):
    labels: Tensor  # (points,): 0..classes - 1
    confidence: Tensor  # (points,) in 0..1
