"""An order of 3-D points that keeps near ones together, and boxes around runs of it. They affect only speed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto._kernels.grouping import cloud_of
from fastproto._kernels.launch import Kernel
from fastproto._kernels.tiles import INFINITY, look_up, span


def spatial_order(points: Tensor, offsets: Tensor, clouds: int) -> Tensor:
    """Return int64 rows along a Morton curve within each cloud. `offsets` are on the device; there is a point."""
    count, dim = points.shape
    low = points.nan_to_num(torch.inf, torch.inf, torch.inf).amin(0)
    high = points.nan_to_num(-torch.inf, -torch.inf, -torch.inf).amax(0)
    codes = points.new_empty(count, dtype=torch.int64)
    bits = min((63 - clouds.bit_length()) // 3, 20)
    _morton_codes((_morton_codes.cover("ROWS", count),), points, low, high, offsets, codes, count, dim, clouds, bits)
    return codes.argsort(stable=True)


def boxes(points: Tensor, order: Tensor, size: int, fan: int) -> tuple[Tensor, Tensor]:
    """Return boxes around each run of `size` points of the order, and around each `fan` of those.

    A box is its three lowest coordinates and its three highest, negated. One around no finite point is +inf.
    """
    groups = -(-len(points) // (size * fan))
    tiles = points.new_empty(groups, fan, 6)
    _bound_tiles((groups * fan,), points, order, tiles, *points.shape, SIZE=size)
    return tiles, tiles.amin(1)


@triton.jit
def coordinate(points: tl.tensor, rows: tl.tensor, axis: tl.constexpr, dim: tl.tensor) -> tl.tensor:
    """Return one of three coordinates; zero for an absent row or axis."""
    return tl.load(points + rows.to(tl.int64) * dim + axis, tl.where(axis < dim, rows, -1) >= 0, other=0)


@Kernel
def _morton_codes(
    points: tl.tensor, low: tl.tensor, high: tl.tensor, offsets: tl.tensor, codes: tl.tensor,
    count: tl.int32, dim: tl.int32, clouds: tl.int32, bits: tl.int32, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, axes = span(tl.program_id(0) * ROWS, count, ROWS), tl.arange(0, 4)
    extent = tl.max(tl.load(high + axes, axes < dim, other=0) - tl.load(low + axes, axes < dim, other=0))
    code = cloud_of(rows, offsets, clouds).to(tl.int64) << (3 * bits)
    for axis in tl.static_range(3):
        place = (coordinate(points, rows, axis, dim) - tl.load(low + axis, axis < dim, other=0)) / extent
        cell = (tl.where((place >= 0) & (place < 2), place, 0.0) * (1 << bits)).to(tl.int64)
        cell = tl.minimum(cell, (1 << bits) - 1)
        # Spread the bits to every third place.
        cell = (cell | cell << 32) & 0x1F00000000FFFF
        cell = (cell | cell << 16) & 0x1F0000FF0000FF
        cell = (cell | cell << 8) & 0x100F00F00F00F00F
        cell = (cell | cell << 4) & 0x10C30C30C30C30C3
        code |= ((cell | cell << 2) & 0x1249249249249249) << axis
    tl.store(codes + rows, code, rows >= 0)


@Kernel
def _bound_tiles(
    points: tl.tensor, order: tl.tensor, tiles: tl.tensor, count: tl.int32, dim: tl.int32, SIZE: tl.constexpr
) -> None:
    rows = look_up(order, span(tl.program_id(0) * SIZE, count, SIZE))
    for axis in tl.static_range(3):
        values = coordinate(points, rows, axis, dim)
        counted = (rows >= 0) & (tl.abs(values) < INFINITY)
        tl.store(tiles + tl.program_id(0) * 6 + axis, tl.min(tl.where(counted, values, INFINITY)))
        tl.store(tiles + tl.program_id(0) * 6 + axis + 3, tl.min(tl.where(counted, -values, INFINITY)))
