"""The nearest prototype of each point, and the nearest point of each prototype.

A program bounds the distances from a tile of points to a tile of one class's slots with one product, which sets the
speed. It then measures directly every pair that the bounds cannot rule out: usually one a point.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto._kernels.grouping import class_share, group
from fastproto._kernels.launch import Kernel, split_count
from fastproto._kernels.metric import NO_PAIR, direct_distances, distance_of, pack, row_of, squared_bounds
from fastproto._kernels.tiles import INFINITY, LAST_ROW, at, look_up, span


def min_distance(points: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    classes, slots, dim = prototypes.shape
    distances, indices = _results(points, len(points), classes)
    grid = (_nearest_slots.cover("ROWS", len(points)) * classes,)
    _nearest_slots(grid, points, prototypes, distances, indices, len(points), classes, slots, dim)
    return distances, indices


def two_way_distance(points: Tensor, labels: Tensor, prototypes: Tensor) -> tuple[Tensor, ...]:
    classes, slots, dim = prototypes.shape
    count = len(points)
    keys = labels.new_full((count + classes * slots,), NO_PAIR.value)
    splits = split_count(_nearest_both_ways.cover("ROWS", count), classes, target=2048)
    _nearest_both_ways(
        (classes * splits,), points, *group(labels, classes), prototypes, keys, count, slots, dim, splits
    )
    results = *_results(points, count), *_results(points, classes, slots)
    _unpack_keys((_unpack_keys.cover("KEYS", len(keys)),), keys, *results, count, len(keys))
    return results


def _results(like: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
    return like.new_empty(shape), like.new_empty(shape, dtype=torch.int64)


@triton.jit
def _occupied(
    prototypes: tl.tensor, first: tl.tensor, count: tl.tensor, dim: tl.tensor, SLOTS: tl.constexpr
) -> tl.tensor:
    slots = span(first, count, SLOTS)
    return tl.where(tl.load(prototypes + slots.to(tl.int64) * dim, slots >= 0, other=INFINITY) == INFINITY, -1, slots)


@triton.jit
def _improve(
    best: tl.tensor, lower: tl.tensor, upper: tl.tensor, queries: tl.tensor, rows: tl.tensor,
    targets: tl.tensor, candidates: tl.tensor, dim: tl.tensor, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return each query's key after meeting the candidates. A NaN bound rules nothing out."""
    present = (rows >= 0)[:, None] & (candidates >= 0)[None, :]
    known = distance_of(best)
    limit = tl.minimum(tl.min(tl.where(present & (upper == upper), upper, INFINITY), 1), known * known)
    waiting = tl.where(present & ~(lower > limit[:, None]), candidates[None, :], LAST_ROW)
    turn = tl.min(waiting, 1)
    while tl.min(turn) < LAST_ROW:
        busy = turn < LAST_ROW
        distances = direct_distances(queries, tl.where(busy, rows, -1), targets, tl.where(busy, turn, -1), dim, DEPTH)
        best = tl.where(busy, tl.minimum(best, pack(distances, turn)), best)
        turn = tl.min(tl.where(waiting > turn[:, None], waiting, LAST_ROW), 1)
    return best


@Kernel
def _nearest_slots(
    points: tl.tensor, prototypes: tl.tensor, distances: tl.tensor, indices: tl.tensor,
    count: tl.int32, classes: tl.int32, slot_count: tl.int32, dim: tl.int32,
    ROWS: tl.constexpr, SLOTS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    label, rows = tl.program_id(0) % classes, span(tl.program_id(0) // classes * ROWS, count, ROWS)
    own = at(prototypes, label, slot_count, dim)
    best = tl.full([ROWS], NO_PAIR, tl.int64)
    for first in range(0, slot_count, SLOTS):
        slots = _occupied(own, first, slot_count, dim, SLOTS)
        lower, upper = squared_bounds(points, rows, own, slots, dim, DEPTH)
        best = _improve(best, lower, upper, points, rows, own, slots, dim, DEPTH)
    places = rows.to(tl.int64) * classes + label
    tl.store(distances + places, distance_of(best), rows >= 0)
    tl.store(indices + places, row_of(best), rows >= 0)


@Kernel
def _nearest_both_ways(
    points: tl.tensor, order: tl.tensor, starts: tl.tensor, prototypes: tl.tensor, keys: tl.tensor,
    count: tl.int32, slot_count: tl.int32, dim: tl.int32, splits: tl.int32,
    ROWS: tl.constexpr, SLOTS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """`keys` holds the points' and then the slots'. An integer minimum does not depend on the order of arrival."""
    label, begin, end, step = class_share(starts, splits, ROWS)
    own, own_keys = at(prototypes, label, slot_count, dim), at(keys + count, label, 1, slot_count)
    for position in range(begin, end, step):
        rows = look_up(order, span(position, end, ROWS))
        best = tl.full([ROWS], NO_PAIR, tl.int64)
        for first in range(0, slot_count, SLOTS):
            slots = _occupied(own, first, slot_count, dim, SLOTS)
            lower, upper = squared_bounds(points, rows, own, slots, dim, DEPTH)
            best = _improve(best, lower, upper, points, rows, own, slots, dim, DEPTH)
            back = tl.full([SLOTS], NO_PAIR, tl.int64)
            back = _improve(back, tl.trans(lower), tl.trans(upper), own, slots, points, rows, dim, DEPTH)
            tl.atomic_min(own_keys + slots, back, slots >= 0, sem="relaxed")
        tl.store(keys + rows, best, rows >= 0)


@Kernel
def _unpack_keys(
    keys: tl.tensor, to_prototype: tl.tensor, slots: tl.tensor, to_point: tl.tensor, rows: tl.tensor,
    count: tl.int32, total: tl.int32, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    packed = tl.load(keys + places, places < total, other=0)
    tl.store(to_prototype + places, distance_of(packed), places < count)
    tl.store(slots + places, row_of(packed), places < count)
    tl.store(to_point + (places - count), distance_of(packed), (places >= count) & (places < total))
    tl.store(rows + (places - count), row_of(packed), (places >= count) & (places < total))
