"""Attention in which each class's centred points are both keys and values.

A hundred queries cannot fill a GPU, so a class's points are split among programs, each with a running softmax, and
merged by their peaks. A program writes one tile of channels and computes its own scores; products bound the speed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto._kernels.grouping import class_share, group
from fastproto._kernels.launch import Kernel, split_count
from fastproto._kernels.tiles import INFINITY, MOST_SPLITS, at, centred, dot, load, load_row, look_up, span, store


def class_attention(queries: Tensor, features: Tensor, labels: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    classes, count, dim = queries.shape
    grid, splits = _split(queries, len(features))
    partial, peaks, totals = (queries.new_empty(classes, splits, count, *shape) for shape in ((dim,), (), ()))
    inputs = queries, features, *group(labels, classes), mean
    _attend(grid, *inputs, None, None, None, partial, peaks, totals, count, dim, splits, BACKWARD=False)
    attended, log_sums = torch.empty_like(queries), queries.new_empty(classes, count)
    grid = classes * count, _merge_attention.cover("WIDTH", dim)
    _merge_attention(grid, partial, peaks, totals, attended, log_sums, count, dim, splits)
    return attended, log_sums


def class_attention_backward(
    queries: Tensor, features: Tensor, labels: Tensor, mean: Tensor,
    log_sums: Tensor, grad: Tensor, baselines: Tensor, with_features: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    classes, count, dim = queries.shape
    grid, splits = _split(queries, len(features))
    partial = queries.new_empty(classes, splits, count, dim)
    inputs = queries, features, *group(labels, classes), mean, log_sums, grad, baselines
    _attend(grid, *inputs, partial, None, None, count, dim, splits, BACKWARD=True)
    if not with_features:
        return partial.sum(1), features.new_empty(0)
    grad_features, side = torch.zeros_like(features), _attend_to_features.cover("WIDTH", dim)
    splits = split_count(_attend_to_features.cover("ROWS", len(features)), classes * side, target=2048)
    _attend_to_features((classes * splits, side), *inputs, grad_features, count, dim, splits)
    return partial.sum(1), grad_features


def _split(queries: Tensor, points: int) -> tuple[tuple[int, ...], int]:
    classes, count, dim = queries.shape
    height, side = _attend.cover("QUERIES", count), _attend.cover("WIDTH", dim)
    splits = split_count(_attend.cover("ROWS", points) // 2, classes * height * side, limit=MOST_SPLITS.value)
    return (classes * splits, height, side), splits


@triton.jit
def _scores(
    queries: tl.tensor, slots: tl.tensor, features: tl.tensor, rows: tl.tensor, mean: tl.tensor, label: tl.tensor,
    count: tl.tensor, dim: tl.tensor, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return (slots, rows): the class's queries times its centred points."""
    total = tl.zeros([slots.shape[0], rows.shape[0]], tl.float32)
    for first in range(0, dim, DEPTH):
        inner = first + tl.arange(0, DEPTH)
        keys = centred(features, rows, inner, dim, load_row(mean, label, inner, dim))
        total = dot(load(at(queries, label, count, dim), slots, inner, dim), tl.trans(keys), total)
    return total


@triton.jit
def _score_gradients(
    queries: tl.tensor, slots: tl.tensor, features: tl.tensor, rows: tl.tensor, mean: tl.tensor, label: tl.tensor,
    log_sums: tl.tensor, grad: tl.tensor, baselines: tl.tensor, count: tl.tensor, dim: tl.tensor, DEPTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the attention weights and the gradient of the scores, both (slots, rows) and zero where absent."""
    log_sum = tl.load(at(log_sums, label, 1, count) + slots, slots >= 0, other=0)
    baseline = tl.load(at(baselines, label, 1, count) + slots, slots >= 0, other=0)
    weights = tl.exp(_scores(queries, slots, features, rows, mean, label, count, dim, DEPTH) - log_sum[:, None])
    changes = _scores(grad, slots, features, rows, mean, label, count, dim, DEPTH) - baseline[:, None]
    present = (slots >= 0)[:, None] & (rows >= 0)[None, :]
    return tl.where(present, weights, 0.0), tl.where(present, weights * changes, 0.0)


@triton.jit
def _shift(peak: tl.tensor) -> tl.tensor:
    return tl.where(peak == -INFINITY, 0.0, peak)


@Kernel
def _attend(
    queries: tl.tensor, features: tl.tensor, order: tl.tensor, starts: tl.tensor, mean: tl.tensor,
    log_sums: tl.tensor, grad: tl.tensor, baselines: tl.tensor, partial: tl.tensor, peaks: tl.tensor, totals: tl.tensor,
    count: tl.int32, dim: tl.int32, splits: tl.int32,
    BACKWARD: tl.constexpr, QUERIES: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Sum a split's centred points, weighted by exp(score - peak), or backward by the gradient of the score."""
    label, begin, end, step = class_share(starts, splits, ROWS)
    slots, columns = span(tl.program_id(1) * QUERIES, count, QUERIES), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    centre = load_row(mean, label, columns, dim)
    result = tl.zeros([QUERIES, WIDTH], tl.float32)
    peak, total = tl.full([QUERIES], -INFINITY, tl.float32), tl.zeros([QUERIES], tl.float32)
    for first in range(begin, end, step):
        rows = look_up(order, span(first, end, ROWS))
        if BACKWARD:
            _, weights = _score_gradients(
                queries, slots, features, rows, mean, label, log_sums, grad, baselines, count, dim, DEPTH
            )
        else:
            scores = _scores(queries, slots, features, rows, mean, label, count, dim, DEPTH)
            scores = tl.where((rows >= 0)[None, :], scores, -INFINITY)
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp(scores - _shift(higher)[:, None]), tl.exp(peak - _shift(higher))
            result, total, peak = result * decay[:, None], total * decay + tl.sum(weights, 1), higher
        result = dot(weights, centred(features, rows, columns, dim, centre), result)
    store(at(partial, tl.program_id(0), count, dim), slots, columns, dim, result)
    if not BACKWARD:
        slots = tl.where(tl.program_id(2) == 0, slots, -1)
        tl.store(at(peaks, tl.program_id(0), 1, count) + slots, peak, slots >= 0)
        tl.store(at(totals, tl.program_id(0), 1, count) + slots, total, slots >= 0)


@Kernel
def _merge_attention(
    partial: tl.tensor, peaks: tl.tensor, totals: tl.tensor, attended: tl.tensor, log_sums: tl.tensor,
    count: tl.int32, dim: tl.int32, splits: tl.int32, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    query, columns = tl.program_id(0), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    split = tl.arange(0, MOST_SPLITS)
    rows = tl.where(split < splits, (query // count * splits + split) * count + query % count, -1)
    peak = tl.load(peaks + rows, rows >= 0, other=-INFINITY)
    shift = _shift(tl.max(peak))
    decay = tl.exp(peak - shift)
    total = tl.sum(tl.load(totals + rows, rows >= 0, other=0) * decay)
    result = tl.sum(load(partial, rows, columns, dim) * decay[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(at(attended, query, 1, dim) + columns, result, columns < dim)
    tl.store(log_sums + query, shift + tl.log(total), tl.program_id(1) == 0)


@Kernel
def _attend_to_features(
    queries: tl.tensor, features: tl.tensor, order: tl.tensor, starts: tl.tensor, mean: tl.tensor,
    log_sums: tl.tensor, grad: tl.tensor, baselines: tl.tensor, grad_features: tl.tensor,
    count: tl.int32, dim: tl.int32, splits: tl.int32,
    QUERIES: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    label, begin, end, step = class_share(starts, splits, ROWS)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    for first in range(begin, end, step):
        rows = look_up(order, span(first, end, ROWS))
        result = tl.zeros([ROWS, WIDTH], tl.float32)
        for slot in range(0, count, QUERIES):
            slots = span(slot, count, QUERIES)
            weights, grad_scores = _score_gradients(
                queries, slots, features, rows, mean, label, log_sums, grad, baselines, count, dim, DEPTH
            )
            result = dot(tl.trans(weights), load(at(grad, label, count, dim), slots, columns, dim), result)
            result = dot(tl.trans(grad_scores), load(at(queries, label, count, dim), slots, columns, dim), result)
        store(grad_features, rows, columns, dim, result)
