"""Exact k nearest neighbours, with no distance matrix."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastproto import backends
from fastproto.ops.arguments import as_float, as_offsets, as_size, check_offsets, floats, integers
from fastproto.ops.distance import Nearest
from fastproto.ops.pairs import distance_gradients
from fastproto.ops.registration import gradient, operator


def knn(
    points: Tensor,
    k: int,
    *,
    queries: Tensor | None = None,
    offsets: Tensor | Sequence[int] | None = None,
    query_offsets: Tensor | Sequence[int] | None = None,
) -> Nearest:
    """Return each query's k nearest points of its own cloud, ordered by distance and then by index.

    Distances and indices (rows of `points`) are both (queries, k). Where a cloud has too few points the rest is
    (+inf, -1). A point that is not finite is nobody's neighbour; such a query gets (NaN, -1).

    Args:
        points: (points, dim).
        queries: (queries, dim). By default the points themselves, each then among its own neighbours.
        offsets: (clouds + 1,), on the CPU: where the clouds of `points` begin and end.
        query_offsets: the same for `queries`; needed when both `queries` and `offsets` are given.
    """
    points = as_float("points", points)
    if queries is None and query_offsets is not None:
        raise ValueError("query_offsets were given without queries")
    if queries is not None and (offsets is None) != (query_offsets is None):
        raise ValueError("with queries, give both offsets and query_offsets, or neither")
    bounds = as_offsets("offsets", offsets, points)
    if queries is None:
        return Nearest(*_knn(points, points, bounds, bounds, as_size("k", k)))
    queries = as_float("queries", queries)
    return Nearest(*_knn(points, queries, bounds, as_offsets("query_offsets", query_offsets, queries), as_size("k", k)))


@operator(
    floats("queries", "k"),
    integers("queries", "k"),
    points=floats("points", "dim"),
    queries=floats("queries", "dim"),
    offsets=integers("bounds", on_host=True),
    query_offsets=integers("bounds", on_host=True),
    k=int,
)
def _knn(points: Tensor, queries: Tensor, offsets: Tensor, query_offsets: Tensor, k: int) -> tuple[Tensor, Tensor]:
    check_offsets("offsets", offsets, len(points))
    check_offsets("query_offsets", query_offsets, len(queries))
    return backends.run("knn", points, queries, offsets, query_offsets, k)


@gradient(_knn)
def _(needed: Sequence[bool], inputs: Any, outputs: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    points, queries = inputs[:2]
    distances, indices = outputs
    return distance_gradients(queries, points, indices, distances, grad, (needed[1], needed[0]))[::-1]
