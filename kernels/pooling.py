"""The maximum over neighbours. A program steps a tile of queries through their neighbours, or backward a tile of points
through the queries that list them, so no sum needs an atomic. Gathering rows bounds the speed.
"""

import triton.language as tl
from torch import Tensor

from fastproto._kernels.grouping import edge_owners, group
from fastproto._kernels.launch import Kernel
from fastproto._kernels.tiles import INFINITY, load, look_up, span, store


def neighbour_max(features: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    (count, k), dim = neighbours.shape, features.shape[1]
    maximum, winners = features.new_empty(count, dim), neighbours.new_empty(count, dim)
    _pool(
        (_pool.cover("ROWS", count), _pool.cover("WIDTH", dim)), features, neighbours, maximum, winners, count, k, dim
    )
    return maximum, winners


def neighbour_max_backward(grad: Tensor, neighbours: Tensor, winners: Tensor, points: int) -> Tensor:
    k, dim = neighbours.shape[1], grad.shape[1]
    result, grid = grad.new_empty(points, dim), (_unpool.cover("ROWS", points), _unpool.cover("WIDTH", dim))
    _unpool(grid, grad, winners, *group(neighbours, points), result, points, k, dim)
    return result


@Kernel
def _pool(
    features: tl.tensor, neighbours: tl.tensor, maximum: tl.tensor, winners: tl.tensor,
    count: tl.int32, k: tl.int32, dim: tl.int32, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = span(tl.program_id(0) * ROWS, count, ROWS), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    best, winner = tl.full([ROWS, WIDTH], -INFINITY, tl.float32), tl.full([ROWS, WIDTH], -1, tl.int32)
    for step in range(k):  # From the last, so that the first of equals wins.
        ends = tl.load(neighbours + rows.to(tl.int64) * k + (k - 1 - step), rows >= 0, other=-1).to(tl.int32)
        values = load(features, ends, columns, dim)
        wins = (ends >= 0)[:, None] & ((values >= best) | (values != values))
        best, winner = tl.where(wins, values, best), tl.where(wins, ends[:, None], winner)
    store(maximum, rows, columns, dim, best)
    store(winners, rows, columns, dim, winner)


@Kernel
def _unpool(
    grad: tl.tensor, winners: tl.tensor, order: tl.tensor, starts: tl.tensor, result: tl.tensor,
    count: tl.int32, k: tl.int32, dim: tl.int32, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = span(tl.program_id(0) * ROWS, count, ROWS), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    begin, end = look_up(starts, rows), look_up(starts + 1, rows)
    total, previous = tl.zeros([ROWS, WIDTH], tl.float32), tl.full([ROWS], -1, tl.int32)
    for step in range(tl.max(end - begin)):
        queries = edge_owners(order, begin + step, end, k)
        # A query that lists a point twice comes twice in a row.
        won = (load(winners, queries, columns, dim).to(tl.int32) == rows[:, None]) & (queries != previous)[:, None]
        total, previous = total + tl.where(won, load(grad, queries, columns, dim), 0.0), queries
    store(result, rows, columns, dim, total)
