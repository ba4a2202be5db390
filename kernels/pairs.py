"""Weighted sums of differences between chosen pairs of rows: the gradient of every search.

A program sums for a tile of queries, or for one point over the pairs that chose it, in their order. No sum needs an
atomic, and gathering rows bounds the speed.
"""

import triton.language as tl
from torch import Tensor

from fastproto._kernels.grouping import group
from fastproto._kernels.launch import Kernel
from fastproto._kernels.tiles import at, centred, load, load_row, look_up, span, store


def pair_differences(
    queries: Tensor, points: Tensor, indices: Tensor, weights: Tensor, with_queries: bool, with_points: bool
) -> tuple[Tensor, Tensor]:
    (count, k), dim = indices.shape, points.shape[1]
    for_queries = queries.new_empty(queries.shape if with_queries else 0)
    for_points = points.new_empty(points.shape if with_points else 0)
    if with_queries:
        grid = _sum_for_queries.cover("ROWS", count), _sum_for_queries.cover("WIDTH", dim)
        _sum_for_queries(grid, queries, points, indices, weights, for_queries, count, k, dim)
    if with_points:
        grid = len(points), _sum_for_points.cover("WIDTH", dim)
        _sum_for_points(grid, queries, points, *group(indices, len(points)), weights, for_points, k, dim)
    return for_queries, for_points


@Kernel
def _sum_for_queries(
    queries: tl.tensor, points: tl.tensor, indices: tl.tensor, weights: tl.tensor, sums: tl.tensor,
    count: tl.int32, k: tl.int32, dim: tl.int32, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = span(tl.program_id(0) * ROWS, count, ROWS), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    own = load(queries, rows, columns, dim)
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for column in range(k):
        pairs = rows.to(tl.int64) * k + column
        weight = tl.load(weights + pairs, rows >= 0, other=0)
        chosen = tl.load(indices + pairs, weight != 0, other=-1)
        total += tl.where((chosen >= 0)[:, None], weight[:, None] * (own - load(points, chosen, columns, dim)), 0.0)
    store(sums, rows, columns, dim, total)


@Kernel
def _sum_for_points(
    queries: tl.tensor, points: tl.tensor, order: tl.tensor, starts: tl.tensor, weights: tl.tensor, sums: tl.tensor,
    k: tl.int32, dim: tl.int32, PAIRS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    point, columns = tl.program_id(0), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    own, end = load_row(points, point, columns, dim), tl.load(starts + point + 1)
    total = tl.zeros([WIDTH], tl.float32)
    for first in range(tl.load(starts + point), end, PAIRS):
        pairs = look_up(order, span(first, end, PAIRS))
        weight = tl.load(weights + pairs, pairs >= 0, other=0)
        total -= tl.sum(weight[:, None] * centred(queries, tl.where(weight != 0, pairs // k, -1), columns, dim, own), 0)
    tl.store(at(sums, point, 1, dim) + columns, total, columns < dim)
