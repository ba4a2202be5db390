"""Exact k nearest neighbours. A program keeps the best keys of a few queries in registers; merging bounds the speed.

Up to three channels it visits boxes of points, nearest first, while one can still hold a neighbour. Beyond three it
ranks all points by a lower bound, measures the best few directly, and checks that no other could have won. A k beyond
what registers hold takes several rounds, each above the last key of the one before.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto._kernels.grouping import cloud_of, upload
from fastproto._kernels.launch import FEW_NEIGHBOURS, MANY_NEIGHBOURS, Kernel
from fastproto._kernels.metric import NO_PAIR, direct_distances, distance_of, pack, row_of, squared_bounds
from fastproto._kernels.selection import last_of, merge, sort
from fastproto._kernels.space import boxes, coordinate, spatial_order
from fastproto._kernels.tiles import INFINITY, LAST_ROW, anywhere, load, look_up, span

# Keys kept beyond those wanted, so that close calls at the k-th place are nearly always among them.
_SPARE = tl.constexpr(8)


def knn(points: Tensor, queries: Tensor, offsets: Tensor, query_offsets: Tensor, k: int) -> tuple[Tensor, Tensor]:
    (count, dim), clouds = queries.shape, len(offsets) - 1
    distances, indices = queries.new_empty(count, k), queries.new_empty(count, k, dtype=torch.int64)
    if not count or not k:
        return distances, indices
    same_clouds = offsets.tolist() == query_offsets.tolist()
    bounds = upload(offsets, points.device)
    query_bounds = bounds if same_clouds else upload(query_offsets, points.device)
    shared = points, queries, bounds, query_bounds, distances, indices, count, clouds, k, dim
    if dim > 3 or not len(points):
        _search_features((_search_features.cover("QUERIES", count),), *shared, **_variant(k + _SPARE.value))
        return distances, indices
    variant, order = _variant(k), spatial_order(points, bounds, clouds)
    same = same_clouds and queries.data_ptr() == points.data_ptr()
    query_order = order if same else spatial_order(queries, query_bounds, clouds)
    tree = boxes(points, order, variant["KEPT"], _search_space.tiles["FAN"])
    _search_space((_search_space.cover("QUERIES", count),), *shared, order, query_order, *tree, **variant)
    return distances, indices


def _variant(kept: int) -> dict[str, int]:
    return FEW_NEIGHBOURS if kept <= FEW_NEIGHBOURS["KEPT"] else MANY_NEIGHBOURS


@triton.jit
def _reach(
    queries: tl.tensor, rows: tl.tensor, offsets: tl.tensor, query_offsets: tl.tensor, clouds: tl.tensor, dim: tl.tensor
) -> tl.tuple:
    """Return the queries that are finite, and the range of points that each may meet: none for the others."""
    faults = tl.zeros([rows.shape[0], 32], tl.int32)
    for first in range(0, dim, 32):
        faults |= tl.where(tl.abs(load(queries, rows, first + tl.arange(0, 32), dim)) < INFINITY, 0, 1)
    live = tl.where(tl.max(faults, 1) == 0, rows, -1)
    cloud = cloud_of(rows, query_offsets, clouds)
    return live, tl.load(offsets + cloud, live >= 0, other=LAST_ROW), tl.load(offsets + cloud + 1, live >= 0, other=0)


@triton.jit
def _write(
    distances: tl.tensor, indices: tl.tensor, rows: tl.tensor, live: tl.tensor, best: tl.tensor,
    done: tl.tensor, wanted: tl.tensor, k: tl.tensor,
) -> None:  # fmt: skip
    columns = tl.arange(0, best.shape[1])[None, :]
    places, inside = rows.to(tl.int64)[:, None] * k + done + columns, (rows >= 0)[:, None] & (columns < wanted)
    tl.store(distances + places, tl.where((live >= 0)[:, None], distance_of(best), float("nan")), inside)
    tl.store(indices + places, row_of(best), inside)


@triton.jit
def _eligible(distances: tl.tensor, candidates: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Return the keys of pairs that are at a finite distance and were not written in an earlier round."""
    keys = pack(distances, candidates)
    return tl.where((candidates >= 0) & (distances < INFINITY) & (keys > floor[:, None]), keys, NO_PAIR)


@triton.jit
def _measure(
    queries: tl.tensor, rows: tl.tensor, points: tl.tensor, candidates: tl.tensor, floor: tl.tensor, dim: tl.tensor
) -> tl.tensor:
    """Return the keys of candidates (rows, kept) by direct differences, one query at a time."""
    distances = tl.zeros(candidates.shape, tl.float32)
    for index in range(rows.shape[0]):
        here = tl.arange(0, rows.shape[0]) == index
        row, chosen = tl.max(tl.where(here, rows, -1), 0, keep_dims=True), tl.where(here[:, None], candidates, -1)
        measured = direct_distances(
            queries, row, points, tl.max(chosen, 0), dim, 32 if candidates.shape[1] <= 32 else 16
        )
        distances = tl.where(here[:, None], measured[None, :], distances)
    return _eligible(distances, candidates, floor)


@Kernel
def _search_features(
    points: tl.tensor, queries: tl.tensor, offsets: tl.tensor, query_offsets: tl.tensor,
    distances: tl.tensor, indices: tl.tensor, count: tl.int32, clouds: tl.int32, k: tl.int32, dim: tl.int32,
    KEPT: tl.constexpr, QUERIES: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    rows = span(tl.program_id(0) * QUERIES, count, QUERIES)
    live, begin, end = _reach(queries, rows, offsets, query_offsets, clouds, dim)
    floor = tl.full([QUERIES], -1, tl.int64)
    done, direct = 0, tl.zeros([], tl.int1)
    while done < k:
        wanted = tl.minimum(k - done, KEPT - _SPARE)
        best = tl.full([QUERIES, KEPT], NO_PAIR, tl.int64)
        for first in range(tl.min(begin), tl.max(end), KEPT):
            tile = span(first, tl.max(end), KEPT)
            candidates = tl.where((tile[None, :] >= begin[:, None]) & (tile[None, :] < end[:, None]), tile[None, :], -1)
            if direct:
                keys = _measure(queries, live, points, candidates, floor, dim)
            else:
                # Tensor cores take few columns, but not few rows.
                lower, upper = squared_bounds(points, tile, queries, live, dim, DEPTH)
                lower, upper = tl.trans(lower), tl.trans(upper)
                passed = distance_of(floor)[:, None]
                keys = pack(tl.where((lower > 0) & (lower < INFINITY), lower, 0.0), candidates)
                keys = tl.where((candidates < 0) | (upper < passed * passed), NO_PAIR, keys)
            best = merge(best, keys, tl.max(best, 1))
        horizon = tl.max(best, 1)
        best = sort(_measure(queries, live, points, row_of(best), floor, dim), 0)
        last = last_of(best, wanted)
        # No point left out is nearer than the horizon. If that does not settle it, the round is repeated directly.
        settled = (horizon == NO_PAIR) | (distance_of(last) * distance_of(last) < distance_of(horizon))
        direct = ~direct & anywhere(~settled)
        if not direct:
            _write(distances, indices, rows, live, best, done, wanted, k)
            done, floor = done + wanted, last


@triton.jit
def _gaps(
    queries: tl.tensor, rows: tl.tensor, begin: tl.tensor, end: tl.tensor, dim: tl.tensor,
    corners: tl.tensor, first: tl.tensor, SIZE: tl.constexpr, FAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return (rows, FAN) lower bounds on the distance to boxes of SIZE points; +inf outside the query's cloud."""
    box = first + tl.arange(0, FAN)
    needed = box * SIZE < tl.max(end)
    squared = tl.zeros([rows.shape[0], FAN], tl.float32)
    for axis in tl.static_range(3):
        own = coordinate(queries, rows, axis, dim)[:, None]
        low, high = tl.load(corners + box * 6 + axis, needed, 0), -tl.load(corners + box * 6 + axis + 3, needed, 0)
        gap = tl.maximum(tl.maximum(low[None, :] - own, own - high[None, :]), 0.0)
        squared += gap * gap
    shared = (box[None, :] * SIZE < end[:, None]) & ((box[None, :] + 1) * SIZE > begin[:, None])
    # The margin covers a different fusing of products and sums here and in the distances.
    return tl.where(shared, tl.sqrt_rn(tl.maximum(squared - 1e-37, 0.0)) * (1 - 1e-6), INFINITY)


@triton.jit
def _take_nearest(gaps: tl.tensor, limit: tl.tensor) -> tl.tuple:
    """Return the nearest box within some query's limit, or -1, and the gaps without it."""
    columns = tl.arange(0, gaps.shape[1])
    nearest = tl.min(tl.where(gaps <= distance_of(limit)[:, None], gaps, INFINITY), 0)
    box = row_of(tl.min(tl.where(nearest < INFINITY, pack(nearest, columns), NO_PAIR)))
    return box, tl.where(columns[None, :] == box, INFINITY, gaps)


@Kernel
def _search_space(
    points: tl.tensor, queries: tl.tensor, offsets: tl.tensor, query_offsets: tl.tensor,
    distances: tl.tensor, indices: tl.tensor, count: tl.int32, clouds: tl.int32, k: tl.int32, dim: tl.int32,
    order: tl.tensor, query_order: tl.tensor, tiles: tl.tensor, groups: tl.tensor,
    KEPT: tl.constexpr, QUERIES: tl.constexpr, FAN: tl.constexpr,
) -> None:  # fmt: skip
    """Both orders keep the clouds in place, so a cloud's offsets bound positions in the order as well as rows."""
    position = tl.program_id(0) * QUERIES
    rows = look_up(query_order, span(position, count, QUERIES))
    live, begin, end = _reach(queries, rows, offsets, query_offsets, clouds, dim)
    # Sweeps of FAN groups start as far along the points as these queries are along theirs, which is usually near.
    SWEEP: tl.constexpr = KEPT * FAN * FAN
    lowest = tl.min(begin) // SWEEP
    sweeps = tl.cdiv(tl.max(end), SWEEP) - lowest
    home = (position.to(tl.int64) * tl.load(offsets + clouds) // count // SWEEP).to(tl.int32)
    floor = tl.full([QUERIES], -1, tl.int64)
    for done in range(0, k, KEPT):
        wanted = tl.minimum(k - done, KEPT)
        best, limit = tl.full([QUERIES, KEPT], NO_PAIR, tl.int64), tl.full([QUERIES], NO_PAIR, tl.int64)
        for sweep in range(sweeps):
            first = (lowest + (tl.maximum(home - lowest, 0) + sweep) % sweeps) * FAN
            group, outer = _take_nearest(_gaps(queries, live, begin, end, dim, groups, first, KEPT * FAN, FAN), limit)
            while group >= 0:
                base = (first + group) * FAN
                tile, inner = _take_nearest(_gaps(queries, live, begin, end, dim, tiles, base, KEPT, FAN), limit)
                while tile >= 0:
                    members = look_up(order, span((base + tile) * KEPT, tl.max(end), KEPT))
                    squared = tl.zeros([QUERIES, KEPT], tl.float32)
                    for axis in tl.static_range(3):
                        own, other = coordinate(queries, live, axis, dim), coordinate(points, members, axis, dim)
                        squared += (own[:, None] - other[None, :]) * (own[:, None] - other[None, :])
                    inside = (members[None, :] >= begin[:, None]) & (members[None, :] < end[:, None])
                    keys = _eligible(tl.sqrt_rn(squared), tl.where(inside, members[None, :], -1), floor)
                    best = merge(best, keys, limit)
                    limit = last_of(best, wanted)
                    tile, inner = _take_nearest(inner, limit)
                group, outer = _take_nearest(outer, limit)
        _write(distances, indices, rows, live, best, done, wanted, k)
        floor = limit
