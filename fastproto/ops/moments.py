"""Mean and covariance of each class."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastproto import backends
from fastproto.ops.arguments import as_float, as_index, as_size, check_range, floats, integers
from fastproto.ops.registration import gradient, operator

_FEATURES, _MEAN, _MATRICES = floats("points", "dim"), floats("classes", "dim"), floats("classes", "dim", "dim")


class Moments(NamedTuple):
    mean: Tensor  # (classes, dim)
    covariance: Tensor  # (classes, dim, dim)
    count: Tensor  # type: ignore[assignment]  # (classes,) int64


def class_moments(features: Tensor, labels: Tensor, classes: int) -> Moments:
    """Return each class's mean, covariance (divided by count - 1) and number of points.

    A class of one point has zero covariance, and an empty class a zero mean as well.

    Args:
        features: (points, dim).
        labels: (points,), in -1..classes - 1. Rows labelled -1 are never read.
    """
    features, labels = as_float("features", features), as_index("labels", labels)
    return Moments(*_class_moments(features, labels, as_size("classes", classes)))


@operator(_MEAN, _MATRICES, integers("classes"), features=_FEATURES, labels=integers("points"), classes=int)
def _class_moments(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    check_range("labels", labels, classes)
    return backends.run("class_moments", features, labels, classes)


@operator(_FEATURES, features=_FEATURES, labels=integers("points"), mean=_MEAN, matrices=_MATRICES, shifts=_MEAN)
def _class_affine(features: Tensor, labels: Tensor, mean: Tensor, matrices: Tensor, shifts: Tensor) -> Tensor:
    check_range("labels", labels, len(mean))
    return backends.run("class_affine", features, labels, mean, matrices, shifts)


@gradient(_class_moments, of=(0, 1))
def _(needed: Sequence[bool], inputs: Any, outputs: Any, grad_mean: Tensor, grad_covariance: Tensor) -> tuple[Tensor]:
    features, labels, _ = inputs
    mean, _, count = outputs
    matrices = (grad_covariance + grad_covariance.mT) / (count - 1).clamp_min(1)[:, None, None]
    return (_class_affine(features, labels, mean, matrices, grad_mean / count.clamp_min(1)[:, None]),)
