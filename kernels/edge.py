"""EdgeConv's second layer and maximum. A program takes a tile of points through their edges, one each at a time.

Nothing is stored per edge: the backward recomputes each edge, once for each of its three sums, so
that none needs an atomic. Small products on gathered rows bound the speed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto._kernels.grouping import group
from fastproto._kernels.launch import INCOMING_EDGES, Kernel, split_count
from fastproto._kernels.tiles import INFINITY, at, dot, load, look_up, span, store


def edge_conv(neighbour_term: Tensor, centre_term: Tensor, neighbours: Tensor, weight: Tensor, slope: float) -> Tensor:
    return _convolve(neighbour_term, centre_term, neighbours, weight, slope, None, None)


def edge_conv_statistics(
    neighbour_term: Tensor, centre_term: Tensor, neighbours: Tensor, weight: Tensor, slope: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    winners = neighbours.new_empty(len(neighbours), len(weight))
    sums = weight.new_empty(_convolve_edges.cover("ROWS", len(neighbours)), 3, len(weight), dtype=torch.float64)
    maximum = _convolve(neighbour_term, centre_term, neighbours, weight, slope, winners, sums)
    totals = sums.sum(0)
    mean, mean_square = totals[1:] / totals[0].clamp_min(1)
    return maximum, mean.float(), (mean_square - mean.square()).clamp_min(0).float(), winners


def _convolve(
    neighbour_term: Tensor, centre_term: Tensor, neighbours: Tensor, weight: Tensor, slope: float,
    winners: Tensor | None, sums: Tensor | None,
) -> Tensor:  # fmt: skip
    maximum = weight.new_empty(len(neighbours), len(weight))
    grid = _convolve_edges.cover("ROWS", len(neighbours)), _convolve_edges.cover("WIDTH", len(weight))
    inputs = neighbour_term, centre_term, neighbours, weight, float(slope), *neighbours.shape, *weight.shape
    _convolve_edges(grid, *inputs, maximum, winners, sums, STATISTICS=sums is not None)
    return maximum


def edge_conv_backward(
    neighbour_term: Tensor, centre_term: Tensor, neighbours: Tensor, weight: Tensor, slope: float, *gradients: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`gradients` are the reference's winners, grad, mean, gain and shift."""
    count = len(neighbours)
    height, side = (_differentiate_edges.cover("WIDTH", size) for size in weight.shape)
    splits = split_count(_differentiate_edges.cover("ROWS", count), height * side, target=1024)
    # Each tile of outputs has its own share of the terms' gradients, and each split its share of the weight's.
    for_neighbours, for_centres = (weight.new_empty(height, *centre_term.shape) for _ in range(2))
    for_weight = weight.new_empty(splits, *weight.shape)
    inputs = neighbour_term, centre_term, neighbours, weight, float(slope), *neighbours.shape, *weight.shape, *gradients
    grid = splits, height, side
    # Grouping comes first: it refuses more edges than the launches can number.
    _differentiate_edges(grid, *inputs, *group(neighbours, count), for_neighbours, **INCOMING_EDGES, WEIGHT=False)
    _differentiate_edges(grid, *inputs, None, None, for_centres, INCOMING=False, WEIGHT=False)
    _differentiate_edges(grid, *inputs, None, None, for_weight, INCOMING=False, WEIGHT=True)
    return for_neighbours.sum(0), for_centres.sum(0), for_weight.sum(0)


@triton.jit
def _hidden(
    neighbour_term: tl.tensor, centre_term: tl.tensor, ends: tl.tensor, centres: tl.tensor, slope: tl.tensor,
    columns: tl.tensor, hidden: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Return a tile of the edges' activations, zero where the far end is absent, and the activation's slope."""
    centres = tl.where(ends >= 0, centres, -1)
    sums = load(neighbour_term, ends, columns, hidden) + load(centre_term, centres, columns, hidden)
    slopes = tl.where(sums > 0, 1.0, slope)
    return sums * slopes, slopes


@triton.jit
def _values(
    neighbour_term: tl.tensor, centre_term: tl.tensor, ends: tl.tensor, centres: tl.tensor, slope: tl.tensor,
    weight: tl.tensor, channels: tl.tensor, hidden: tl.tensor, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    values = tl.zeros([ends.shape[0], channels.shape[0]], tl.float32)
    for first in range(0, hidden, DEPTH):
        inner = first + tl.arange(0, DEPTH)
        active, _ = _hidden(neighbour_term, centre_term, ends, centres, slope, inner, hidden)
        values = dot(active, tl.trans(load(weight, channels, inner, hidden)), values)
    return values


@Kernel
def _convolve_edges(
    neighbour_term: tl.tensor, centre_term: tl.tensor, neighbours: tl.tensor, weight: tl.tensor, slope: tl.float32,
    count: tl.int32, k: tl.int32, outputs: tl.int32, hidden: tl.int32,
    maximum: tl.tensor, winners: tl.tensor, sums: tl.tensor,
    STATISTICS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each point's moments follow Welford's rule; `sums` takes the tile's edges, sum and sum of squares in float64."""
    rows, columns = span(tl.program_id(0) * ROWS, count, ROWS), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    channels = tl.where(columns < outputs, columns, -1)
    best, winner = tl.full([ROWS, WIDTH], -INFINITY, tl.float32), tl.full([ROWS, WIDTH], -1, tl.int32)
    mean, spread = tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)
    edges = tl.zeros([ROWS], tl.float32)
    for column in range(k):
        ends = tl.load(neighbours + rows.to(tl.int64) * k + column, rows >= 0, other=-1).to(tl.int32)
        values = _values(neighbour_term, centre_term, ends, rows, slope, weight, channels, hidden, DEPTH)
        live = (ends >= 0)[:, None]
        wins = live & ((values > best) | (values != values))
        best = tl.where(wins, values, best)
        if STATISTICS:
            winner = tl.where(wins, column, winner)
            edges += (ends >= 0).to(tl.float32)
            change = tl.where(live, values - mean, 0.0)
            step = change / tl.maximum(edges, 1.0)[:, None]
            mean, spread = mean + step, spread + change * (change - step)
    store(maximum, rows, columns, outputs, best)
    if STATISTICS:
        store(winners, rows, columns, outputs, winner)
        counts, wide = edges.to(tl.float64)[:, None], mean.to(tl.float64)
        places = at(sums, tl.program_id(0), 3, outputs) + columns
        tl.store(places, tl.sum(counts), columns < outputs)
        tl.store(places + outputs, tl.sum(counts * wide, 0), columns < outputs)
        tl.store(places + 2 * outputs, tl.sum(counts * wide * wide + spread.to(tl.float64), 0), columns < outputs)


@Kernel
def _differentiate_edges(
    neighbour_term: tl.tensor, centre_term: tl.tensor, neighbours: tl.tensor, weight: tl.tensor, slope: tl.float32,
    count: tl.int32, k: tl.int32, outputs: tl.int32, hidden: tl.int32,
    winners: tl.tensor, grad: tl.tensor, mean: tl.tensor, gain: tl.tensor, shift: tl.tensor,
    order: tl.tensor, starts: tl.tensor, result: tl.tensor,
    INCOMING: tl.constexpr, WEIGHT: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Sum over each point's own edges, for its centre term or the weight, or over those that end at it."""
    columns, inner = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    channels = tl.where(columns < outputs, columns, -1)
    own_mean, own_gain = tl.load(mean + columns, channels >= 0, 0), tl.load(gain + columns, channels >= 0, 0)
    own_shift = tl.load(shift + columns, channels >= 0, 0)
    grad_weight = tl.zeros([WIDTH, WIDTH], tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = span(first, count, ROWS)
        steps = k
        if INCOMING:
            begin, end = look_up(starts, rows), look_up(starts + 1, rows)
            steps = tl.max(end - begin)
        grad_term = tl.zeros([ROWS, WIDTH], tl.float32)
        for step in tl.range(steps, disable_licm=True):
            # `absent` is -1 or 0. Triton 3.6 fails to compile this loop with selections in its place.
            if INCOMING:
                edges = tl.load(order + begin + step, begin + step < end, other=-1)
                absent = edges >> 31
                ends, centres, column = rows | absent, edges // k | absent, (edges % k)[:, None]
            else:
                ends = tl.load(neighbours + rows * k + step, rows >= 0, other=-1).to(tl.int32)
                absent = ends >> 31
                centres, column = rows | absent, step
            values = _values(neighbour_term, centre_term, ends, centres, slope, weight, channels, hidden, DEPTH)
            won = load(winners, centres, columns, outputs).to(tl.int32) == column
            changes = (
                own_gain * (values - own_mean) + own_shift + tl.where(won, load(grad, centres, columns, outputs), 0.0)
            )
            changes = tl.where((ends >= 0)[:, None] & (channels >= 0)[None, :], changes, 0.0)
            active, slopes = _hidden(neighbour_term, centre_term, ends, centres, slope, inner, hidden)
            if WEIGHT:
                grad_weight = dot(tl.trans(changes), active, grad_weight)
            else:
                grad_term += slopes * dot(changes, load(weight, channels, inner, hidden), None)
        if not WEIGHT:
            store(at(result, tl.program_id(1), count, hidden), rows, inner, hidden, grad_term)
    if WEIGHT:
        store(at(result, tl.program_id(0), outputs, hidden), channels, inner, hidden, grad_weight)
