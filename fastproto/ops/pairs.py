"""The gradient of distances between chosen pairs of rows, shared by every search."""

from typing import Any

import torch
from torch import Tensor

from fastproto import backends
from fastproto.ops.arguments import check_range, floats, integers
from fastproto.ops.registration import OnRequest, operator


def distance_gradients(
    queries: Tensor, points: Tensor, indices: Tensor, distances: Tensor, grad: Tensor, needed: tuple[bool, bool]
) -> tuple[Tensor, Tensor]:
    """Return the gradients for `queries` and `points` of distances[i, j] = |queries[i] - points[indices[i, j]]|.

    With one pair per query the axis j may be left out. A pair at distance zero, or with index -1, contributes
    nothing. A gradient that is not `needed` is empty.
    """
    weights = torch.where((distances == 0) | (grad == 0), 0, grad / distances)
    if indices.ndim == 1:
        indices, weights = indices[:, None], weights[:, None]
    return _pair_differences(queries, points, indices, weights, *needed)


@operator(
    OnRequest("with_queries", floats("queries", "dim")),
    OnRequest("with_points", floats("points", "dim")),
    queries=floats("queries", "dim"),
    points=floats("points", "dim"),
    indices=integers("queries", "k"),
    weights=floats("queries", "k"),
    with_queries=bool,
    with_points=bool,
)
def _pair_differences(queries: Tensor, points: Tensor, indices: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    check_range("indices", indices, len(points))
    return backends.run("pair_differences", queries, points, indices, *rest)
