"""Max pooling over neighbours, with no per-edge tensor."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastproto import backends
from fastproto.ops.arguments import as_float, as_index, as_size, check_range, floats, integers
from fastproto.ops.registration import gradient, operator

_FEATURES, _NEIGHBOURS = floats("points", "dim"), integers("queries", "k")
_MAXIMUM, _WINNERS = floats("queries", "dim"), integers("queries", "dim")


def neighbour_max(features: Tensor, neighbours: Tensor) -> Tensor:
    """Return each channel's maximum over each query's neighbours. Of equals, the first listed takes the gradient.

    Args:
        features: (points, dim).
        neighbours: (queries, k) rows; -1 is skipped, and a query with no neighbour gives -inf.

    Returns:
        (queries, dim).
    """
    return _neighbour_max(as_float("features", features), as_index("neighbours", neighbours))[0]


@operator(_MAXIMUM, _WINNERS, features=_FEATURES, neighbours=_NEIGHBOURS)
def _neighbour_max(features: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    check_range("neighbours", neighbours, len(features))
    return backends.run("neighbour_max", features, neighbours)


@operator(_FEATURES, grad=_MAXIMUM, neighbours=_NEIGHBOURS, winners=_WINNERS, points=int)
def _neighbour_max_backward(grad: Tensor, neighbours: Tensor, winners: Tensor, points: int) -> Tensor:
    check_range("neighbours", neighbours, as_size("points", points))
    check_range("winners", winners, points)
    return backends.run("neighbour_max_backward", grad, neighbours, winners, points)


@gradient(_neighbour_max)
def _(needed: Sequence[bool], inputs: Any, outputs: Any, grad: Tensor) -> tuple[Tensor]:
    features, neighbours = inputs
    return (_neighbour_max_backward(grad, neighbours, outputs[1], features.shape[0]),)
