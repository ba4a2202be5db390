"""Mean and covariance of each class, and the map that is their gradient.

A program takes a share of one class's rows and a tile of channels. Sums of rows are float64, and so exact for equal
rows. Products are of centred rows, in the upper triangle only; they bound the speed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto._kernels.grouping import class_share, group
from fastproto._kernels.launch import Kernel, split_count
from fastproto._kernels.tiles import MOST_SPLITS, at, centred, dot, load, load_row, look_up, span, store


def class_moments(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    points, dim = features.shape
    order, starts = group(labels, classes)
    side = _sum_products.cover("WIDTH", dim)
    programs = classes * side * (side + 1) // 2
    splits = split_count(_sum_products.cover("ROWS", points) // 4, programs, limit=MOST_SPLITS.value)
    sums = features.new_empty(classes, splits, dim, dtype=torch.float64)
    products = features.new_empty(classes, splits, dim, dim)
    mean, covariance = features.new_empty(classes, dim), features.new_empty(classes, dim, dim)
    count = labels.new_empty(classes)
    _sum_rows((classes * splits, _sum_rows.cover("WIDTH", dim)), features, order, starts, sums, dim, splits)
    _sum_products((classes * splits, side, side), features, order, starts, sums, mean, products, dim, splits)
    side = _merge_products.cover("WIDTH", dim)
    _merge_products((classes, side, side), products, starts, covariance, count, dim, splits)
    return mean, covariance, count


def class_affine(features: Tensor, labels: Tensor, mean: Tensor, matrices: Tensor, shifts: Tensor) -> Tensor:
    (points, dim), classes = features.shape, len(mean)
    result, side = torch.zeros_like(features), _map_rows.cover("WIDTH", dim)
    splits = split_count(_map_rows.cover("ROWS", points), classes * side, target=2048)
    _map_rows((classes * splits, side), features, *group(labels, classes), mean, matrices, shifts, result, dim, splits)
    return result


@Kernel
def _sum_rows(
    features: tl.tensor, order: tl.tensor, starts: tl.tensor, sums: tl.tensor, dim: tl.int32, splits: tl.int32,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    _, begin, end, step = class_share(starts, splits, ROWS)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros([ROWS, WIDTH], tl.float64)
    for first in range(begin, end, step):
        total += load(features, look_up(order, span(first, end, ROWS)), columns, dim).to(tl.float64)
    tl.store(at(sums, tl.program_id(0), 1, dim) + columns, tl.sum(total, 0), columns < dim)


@triton.jit
def _mean(sums: tl.tensor, splits: tl.tensor, count: tl.tensor, columns: tl.tensor, dim: tl.tensor) -> tl.tuple:
    """Return the mean in float32, and what that rounding left over."""
    mean = tl.sum(load(sums, span(0, splits, MOST_SPLITS), columns, dim), 0) / tl.maximum(count, 1).to(tl.float64)
    rounded = mean.to(tl.float32)
    return rounded, (mean - rounded.to(tl.float64)).to(tl.float32)


@Kernel
def _sum_products(
    features: tl.tensor, order: tl.tensor, starts: tl.tensor, sums: tl.tensor, mean: tl.tensor, products: tl.tensor,
    dim: tl.int32, splits: tl.int32, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(1) > tl.program_id(2):
        return
    label, begin, end, step = class_share(starts, splits, ROWS)
    count = end - tl.load(starts + label)
    down, across = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    left_mean, left_rest = _mean(at(sums, label, splits, dim), splits, count, down, dim)
    right_mean, right_rest = _mean(at(sums, label, splits, dim), splits, count, across, dim)
    if (tl.program_id(0) % splits == 0) & (tl.program_id(1) == 0):
        tl.store(at(mean, label, 1, dim) + across, right_mean + right_rest, across < dim)
    total = tl.zeros([WIDTH, WIDTH], tl.float32)
    for first in range(begin, end, step):
        rows = look_up(order, span(first, end, ROWS))
        left = tl.where((rows >= 0)[:, None], load(features, rows, down, dim) - left_mean - left_rest, 0.0)
        right = tl.where((rows >= 0)[:, None], load(features, rows, across, dim) - right_mean - right_rest, 0.0)
        total = dot(tl.trans(left), right, total)
    store(at(products, tl.program_id(0), dim, dim), tl.where(down < dim, down, -1), across, dim, total)


@Kernel
def _merge_products(
    products: tl.tensor, starts: tl.tensor, covariance: tl.tensor, counts: tl.tensor, dim: tl.int32, splits: tl.int32,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(1) > tl.program_id(2):
        return
    label = tl.program_id(0)
    count = tl.load(starts + label + 1) - tl.load(starts + label)
    tl.store(counts + label, count, tl.program_id(2) == 0)
    down, across = span(tl.program_id(1) * WIDTH, dim, WIDTH), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros([WIDTH, WIDTH], tl.float64)
    for split in range(splits):
        total += load(at(products, label * splits + split, dim, dim), down, across, dim).to(tl.float64)
    total = (total / tl.maximum(count - 1, 1).to(tl.float64)).to(tl.float32)
    # Each entry above the diagonal is written to both of its places, so the result is exactly symmetric.
    matrix, down, across = at(covariance, label, dim, dim), down.to(tl.int64)[:, None], across.to(tl.int64)[None, :]
    tl.store(matrix + down * dim + across, total, (down >= 0) & (down <= across) & (across < dim))
    tl.store(matrix + across * dim + down, total, (down >= 0) & (down < across) & (across < dim))


@Kernel
def _map_rows(
    features: tl.tensor, order: tl.tensor, starts: tl.tensor, mean: tl.tensor, matrices: tl.tensor, shifts: tl.tensor,
    result: tl.tensor, dim: tl.int32, splits: tl.int32, ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    label, begin, end, step = class_share(starts, splits, ROWS)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    for first in range(begin, end, step):
        rows = look_up(order, span(first, end, ROWS))
        total = tl.zeros([ROWS, WIDTH], tl.float32)
        for channel in range(0, dim, DEPTH):
            inner = channel + tl.arange(0, DEPTH)
            left = centred(features, rows, inner, dim, load_row(mean, label, inner, dim))
            total = dot(left, load(at(matrices, label, dim, dim), span(channel, dim, DEPTH), columns, dim), total)
        store(result, rows, columns, dim, total + load_row(shifts, label, columns, dim)[None, :])
