"""The ball query, and the sums of a kernel point convolution.

A ball keeps its lowest rows, so a tile of centres reads its clouds in row order and stops when all are full: the work
is at most quadratic in a cloud's size. The sums step a tile of points through their edges, or backward through those
that end at them, so none needs an atomic. Gathering rows bounds their speed.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastproto._kernels.grouping import cloud_of, edge_owners, group, upload
from fastproto._kernels.launch import Kernel
from fastproto._kernels.space import coordinate
from fastproto._kernels.tiles import anywhere, load, look_up, span, store

_LARGEST = tl.constexpr(3.4028234663852886e38)


def ball_query(xyz: Tensor, offsets: Tensor, k: int, radius: float) -> Tensor:
    indices = xyz.new_full((len(xyz), k), -1, dtype=offsets.dtype)
    inputs = xyz, upload(offsets, xyz.device), indices, float(radius), len(xyz), len(offsets) - 1, k
    _fill_balls((_fill_balls.cover("ROWS", len(xyz)),), *inputs)
    return indices


def kernel_point_sums(features: Tensor, xyz: Tensor, neighbours: Tensor, kernel_points: Tensor, reach: float) -> Tensor:
    sums = features.new_empty(*features.shape, len(kernel_points))
    grid = tuple(map(_spread_to_kernels.cover, ("ROWS", "WIDTH", "KERNELS"), sums.shape))
    _spread_to_kernels(
        grid, features, xyz, neighbours, kernel_points, sums, float(reach), *sums.shape, neighbours.shape[1]
    )
    return sums


def kernel_point_sums_backward(
    grad: Tensor, xyz: Tensor, neighbours: Tensor, kernel_points: Tensor, reach: float
) -> Tensor:
    result = grad.new_empty(grad.shape[:2])
    inputs = grad, xyz, *group(neighbours, len(xyz)), kernel_points, result, float(reach), *grad.shape
    grid = tuple(map(_collect_from_kernels.cover, ("ROWS", "WIDTH"), result.shape))
    _collect_from_kernels(grid, *inputs, neighbours.shape[1])
    return result


@Kernel
def _fill_balls(
    xyz: tl.tensor, offsets: tl.tensor, indices: tl.tensor, radius: tl.float32,
    count: tl.int32, clouds: tl.int32, k: tl.int32, ROWS: tl.constexpr, POINTS: tl.constexpr,
) -> None:  # fmt: skip
    rows = span(tl.program_id(0) * ROWS, count, ROWS)
    cloud, limit = cloud_of(rows, offsets, clouds), tl.minimum(radius * radius, _LARGEST)
    begin, end = tl.load(offsets + cloud, rows >= 0, other=count), tl.load(offsets + cloud + 1, rows >= 0, other=0)
    first, found = tl.min(begin), tl.zeros([ROWS], tl.int32)
    while anywhere((first < end) & (found < k)):
        others, squares = span(first, count, POINTS), tl.zeros([ROWS, POINTS], tl.float32)
        for axis in tl.static_range(3):
            gaps = coordinate(xyz, others, axis, 3)[None, :] - coordinate(xyz, rows, axis, 3)[:, None]
            squares += gaps * gaps
        inside = (squares <= limit) & (others[None, :] >= begin[:, None]) & (others[None, :] < end[:, None])
        slots = found[:, None] + tl.cumsum(inside.to(tl.int32), 1) - 1
        tl.store(indices + rows.to(tl.int64)[:, None] * k + slots, others[None, :], inside & (slots < k))
        first, found = first + POINTS, found + tl.sum(inside.to(tl.int32), 1)


@triton.jit
def _influence(
    xyz: tl.tensor, centres: tl.tensor, ends: tl.tensor, kernel_points: tl.tensor, slots: tl.tensor, reach: tl.tensor
) -> tl.tensor:
    """Return (edges, 1, kernels), zero for an edge that lacks an end."""
    squares = tl.zeros([ends.shape[0], slots.shape[0]], tl.float32)
    for axis in tl.static_range(3):
        offsets = coordinate(xyz, ends, axis, 3) - coordinate(xyz, centres, axis, 3)
        gaps = offsets[:, None] - coordinate(kernel_points, slots, axis, 3)[None, :]
        squares += gaps * gaps
    influence = 1 - tl.sqrt(squares) / reach
    return tl.where((influence < 0) | ((centres | ends) < 0)[:, None], 0.0, influence)[:, None, :]


@triton.jit
def _entries(
    sums: tl.tensor, rows: tl.tensor, columns: tl.tensor, slots: tl.tensor, dim: tl.tensor, kernels: tl.tensor
) -> tl.tuple:
    """Return the addresses of a tile of (points, dim, kernels), and which exist."""
    places = (rows.to(tl.int64)[:, None] * dim + columns[None, :]) * kernels
    inside = (rows >= 0)[:, None] & (columns < dim)[None, :]
    return sums + places[:, :, None] + slots[None, None, :], inside[:, :, None] & (slots >= 0)[None, None, :]


@Kernel
def _spread_to_kernels(
    features: tl.tensor, xyz: tl.tensor, neighbours: tl.tensor, kernel_points: tl.tensor, sums: tl.tensor,
    reach: tl.float32, count: tl.int32, dim: tl.int32, kernels: tl.int32, k: tl.int32,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, KERNELS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = span(tl.program_id(0) * ROWS, count, ROWS), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    slots, total = span(tl.program_id(2) * KERNELS, kernels, KERNELS), tl.zeros([ROWS, WIDTH, KERNELS], tl.float32)
    for column in range(k):
        ends = tl.load(neighbours + rows.to(tl.int64) * k + column, rows >= 0, other=-1).to(tl.int32)
        total += load(features, ends, columns, dim)[:, :, None] * _influence(
            xyz, rows, ends, kernel_points, slots, reach
        )
    addresses, inside = _entries(sums, rows, columns, slots, dim, kernels)
    tl.store(addresses, total, inside)


@Kernel
def _collect_from_kernels(
    grad: tl.tensor, xyz: tl.tensor, order: tl.tensor, starts: tl.tensor, kernel_points: tl.tensor, result: tl.tensor,
    reach: tl.float32, count: tl.int32, dim: tl.int32, kernels: tl.int32, k: tl.int32,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, KERNELS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = span(tl.program_id(0) * ROWS, count, ROWS), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    begin, end, total = look_up(starts, rows), look_up(starts + 1, rows), tl.zeros([ROWS, WIDTH, KERNELS], tl.float32)
    for first in range(0, kernels, KERNELS):
        slots = span(first, kernels, KERNELS)
        for step in range(tl.max(end - begin)):
            centres = edge_owners(order, begin + step, end, k)
            addresses, inside = _entries(grad, centres, columns, slots, dim, kernels)
            total += tl.load(addresses, inside, other=0) * _influence(xyz, centres, rows, kernel_points, slots, reach)
    store(result, rows, columns, dim, tl.sum(total, 2))
