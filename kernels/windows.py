"""Window attention with contextual relative positions. Nothing is stored per pair.

One sort lists the points three ways: by cell, the sparse ones by region, and all by region. A program takes one head
of a tile of a list, and steps each row through the run of its partners. Loads from the position tables bound the speed.

The backward recomputes each pair from the query's side and from the key's, so no sum needs an atomic. A row tallies
its pairs by bin in registers, and one product of the tallies with the rows' vectors gives the tables' gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto._kernels.grouping import sort_into_groups
from fastproto._kernels.launch import Kernel, split_count
from fastproto._kernels.space import coordinate
from fastproto._kernels.tiles import INFINITY, at, dot, load, look_up, span, store

CHANNELS = tl.constexpr(16)
QUERY, KEY, VALUE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
BY_CELL, SPARSE_BY_REGION, BY_REGION = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # A float32 of this size has no fraction.


def window_attention(qkv: Tensor, tables: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    count, _, heads, _ = qkv.shape
    attended, log_sums = qkv.new_empty(count, heads, CHANNELS.value), qkv.new_empty(count, heads)
    _window_sums((_window_sums.cover("ROWS", count), heads), *_inputs(2, qkv, tables, *rest), attended, log_sums)
    return attended, log_sums


def window_attention_backward(qkv: Tensor, tables: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """`rest` ends with the reference's log_sums, grad and baselines."""
    (count, _, heads, _), depth = qkv.shape, _window_gradients.cover("BINS", tables.shape[2])
    splits = split_count(_window_gradients.cover("ROWS", count), 2 * heads * depth, target=1024)
    # Pairs within cells and pairs across them have their own share of qkv's gradient, and each split of the tables'.
    for_qkv, for_tables = qkv.new_zeros(2, *qkv.shape), tables.new_zeros(2 * splits, *tables.shape)
    inputs = *_inputs(3, qkv, tables, *rest[:-3]), *rest[-3:]
    for keys in False, True:
        _window_gradients((2 * splits, heads, depth), *inputs, for_qkv, for_tables, KEYS=keys)
    return for_qkv.sum(0), for_tables.sum(0)


def _inputs(
    lists: int, qkv: Tensor, tables: Tensor,
    xyz: Tensor, cells: Tensor, regions: Tensor, sparse: Tensor, window: float, scale: float,
) -> tuple[Any, ...]:  # fmt: skip
    """Return the kernels' first arguments. Window w of list l is group l * (count + 1) + w + 1."""
    (count, _, heads, _), bins = qkv.shape, tables.shape[2]
    is_sparse = sparse.new_zeros(count + 1, dtype=torch.bool).index_fill_(0, sparse + 1, True)[1:]
    firsts = torch.arange(1, 1 + lists * (count + 1), count + 1, device=qkv.device)
    groups = torch.stack([cells, torch.where(is_sparse, regions, -1), regions][:lists]) + firsts[:, None]
    order, starts = sort_into_groups(groups, lists * (count + 1))
    geometry = float(2 * window), float(4 * window / bins), float(scale)
    return qkv, tables, xyz, cells, regions, order, starts, *geometry, count, heads, bins


@triton.jit
def _run(starts: tl.tensor, listing: tl.tensor, windows: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Return where each window's run of a list begins and ends. Window -1 has an empty one."""
    bounds = starts + listing.to(tl.int64) * (count + 1) + 1
    return look_up(bounds, windows), look_up(bounds + 1, windows)


@triton.jit
def _partners(
    order: tl.tensor, places: tl.tensor, end: tl.tensor, listing: tl.tensor,
    cells: tl.tensor, own_cells: tl.tensor, count: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Return the rows at `places` of a list. In a region, those of a row's own cell are absent."""
    rows = tl.load(order + places, places < end, other=-1) - listing * count
    cell = tl.load(cells + rows, tl.where(listing == BY_CELL, -1, rows) >= 0, other=-2).to(tl.int32)
    return tl.where((rows >= 0) & (cell != own_cells), rows, -1)


@triton.jit
def _place(xyz: tl.tensor, rows: tl.tensor) -> tl.tuple:
    return coordinate(xyz, rows, 0, 3), coordinate(xyz, rows, 1, 3), coordinate(xyz, rows, 2, 3)


@triton.jit
def _bin(offset: tl.tensor, reach: tl.tensor, step: tl.tensor, bins: tl.tensor) -> tl.tensor:
    """Scans lie on a millimetre grid, so many offsets are at a bin's edge: both divisions must round exactly."""
    rounded = tl.div_rn((offset * 1e5 + _ROUNDER) - _ROUNDER, 1e5)
    place = tl.div_rn((rounded + reach) - 1e-4, step)
    return tl.minimum(tl.where(place > 0, place, 0.0), (bins - 1).to(tl.float32)).to(tl.int32)


@triton.jit
def _bins(query: tl.tuple, key: tl.tuple, reach: tl.tensor, step: tl.tensor, bins: tl.tensor) -> tl.tuple:
    x, y, z = query[0] - key[0], query[1] - key[1], query[2] - key[2]
    return _bin(x, reach, step, bins), _bin(y, reach, step, bins), _bin(z, reach, step, bins)


@triton.jit
def _position(tables: tl.tensor, part: tl.constexpr, pair: tl.tuple, bins: tl.tensor) -> tl.tensor:
    """Return the sum of the pairs' three rows of one table of this program's head."""
    table = at(tables, 3 * tl.program_id(1) + part, 3 * bins, CHANNELS) + tl.arange(0, CHANNELS)[None, :]
    x = tl.load(table + (3 * pair[0])[:, None] * CHANNELS)
    y = tl.load(table + (3 * pair[1] + 1)[:, None] * CHANNELS)
    return (x + y) + tl.load(table + (3 * pair[2] + 2)[:, None] * CHANNELS)


@triton.jit
def _columns(part: tl.constexpr, heads: tl.tensor) -> tl.tensor:
    return (heads * part + tl.program_id(1)) * CHANNELS + tl.arange(0, CHANNELS)


@triton.jit
def _vectors(qkv: tl.tensor, rows: tl.tensor, part: tl.constexpr, heads: tl.tensor) -> tl.tensor:
    return load(qkv, rows, _columns(part, heads), 3 * heads * CHANNELS)


@triton.jit
def _of_head(values: tl.tensor, rows: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return values + rows.to(tl.int64) * heads + tl.program_id(1)


@Kernel
def _window_sums(
    qkv: tl.tensor, tables: tl.tensor, xyz: tl.tensor, cells: tl.tensor, regions: tl.tensor,
    order: tl.tensor, starts: tl.tensor, reach: tl.float32, step: tl.float32, scale: tl.float32,
    count: tl.int32, heads: tl.int32, bins: tl.int32, attended: tl.tensor, log_sums: tl.tensor, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A running softmax over a query's cell, and then over the sparse points of its region."""
    rows = look_up(order, span(tl.program_id(0) * ROWS, count, ROWS))
    own_cells, own_regions, here = look_up(cells, rows), look_up(regions, rows), _place(xyz, rows)
    q, result = scale * _vectors(qkv, rows, QUERY, heads), tl.zeros([ROWS, CHANNELS], tl.float32)
    peak, total = tl.full([ROWS], -INFINITY, tl.float32), tl.zeros([ROWS], tl.float32)
    for across in tl.static_range(2):
        listing = tl.full([], across, tl.int32)
        begin, end = _run(starts, listing, own_regions if across else own_cells, count)
        for index in range(tl.max(end - begin)):
            keys = _partners(order, begin + index, end, listing, cells, own_cells, count)
            pair, k = _bins(here, _place(xyz, keys), reach, step, bins), _vectors(qkv, keys, KEY, heads)
            terms = q * (k + _position(tables, QUERY, pair, bins)) + k * _position(tables, KEY, pair, bins)
            logit = tl.where(keys >= 0, tl.sum(terms, 1), -INFINITY)
            higher = tl.maximum(peak, logit)
            shift = tl.where(higher == -INFINITY, 0.0, higher)
            weight, decay = tl.exp(logit - shift), tl.exp(peak - shift)
            value = _vectors(qkv, keys, VALUE, heads) + _position(tables, VALUE, pair, bins)
            result = result * decay[:, None] + tl.where((keys >= 0)[:, None], weight[:, None] * value, 0.0)
            total, peak = total * decay + weight, higher
    store(attended, rows, _columns(0, heads), heads * CHANNELS, result / tl.where(total == 0, 1.0, total)[:, None])
    tl.store(_of_head(log_sums, rows, heads), peak + tl.log(total), rows >= 0)


@triton.jit
def _query_side(
    qkv: tl.tensor, log_sums: tl.tensor, grad: tl.tensor, baselines: tl.tensor,
    rows: tl.tensor, scale: tl.tensor, heads: tl.tensor,
) -> tl.tuple:  # fmt: skip
    log_sum = tl.load(_of_head(log_sums, rows, heads), rows >= 0, other=0)
    baseline = tl.load(_of_head(baselines, rows, heads), rows >= 0, other=0)
    change = load(grad, rows, _columns(0, heads), heads * CHANNELS)
    return scale * _vectors(qkv, rows, QUERY, heads), change, log_sum, baseline


@triton.jit
def _tally(tallies: tl.tuple, pair: tl.tuple, slots: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Add each row's value to its bin of each axis's (rows, slots)."""
    x = tl.where(pair[0][:, None] == slots[None, :], tallies[0] + values[:, None], tallies[0])
    y = tl.where(pair[1][:, None] == slots[None, :], tallies[1] + values[:, None], tallies[1])
    return x, y, tl.where(pair[2][:, None] == slots[None, :], tallies[2] + values[:, None], tallies[2])


@triton.jit
def _add_to_table(
    tables: tl.tensor, part: tl.constexpr, tallies: tl.tuple, vectors: tl.tensor, slots: tl.tensor, bins: tl.tensor
) -> None:
    table = at(tables, 3 * tl.program_id(1) + part, 3 * bins, CHANNELS)
    for axis in tl.static_range(3):
        columns = axis * CHANNELS + tl.arange(0, CHANNELS)
        total = load(table, slots, columns, 3 * CHANNELS) + dot(tl.trans(tallies[axis]), vectors, None)
        tl.debug_barrier()
        store(table, slots, columns, 3 * CHANNELS, total)


@Kernel
def _window_gradients(
    qkv: tl.tensor, tables: tl.tensor, xyz: tl.tensor, cells: tl.tensor, regions: tl.tensor,
    order: tl.tensor, starts: tl.tensor, reach: tl.float32, step: tl.float32, scale: tl.float32,
    count: tl.int32, heads: tl.int32, bins: tl.int32,
    log_sums: tl.tensor, grad: tl.tensor, baselines: tl.tensor, for_qkv: tl.tensor, for_tables: tl.tensor,
    KEYS: tl.constexpr, ROWS: tl.constexpr, BINS: tl.constexpr,
) -> None:  # fmt: skip
    """Rows are queries, for q and the tables of queries and values, or keys, for k, v and the table of keys.

    Even programs take the pairs within cells and odd ones those across. Each tallies one tile of bins.
    """
    across, splits, slots = tl.program_id(0) % 2, tl.num_programs(0) // 2, span(tl.program_id(2) * BINS, bins, BINS)
    own_list = across * (SPARSE_BY_REGION if KEYS else BY_REGION)
    listing = across * (BY_REGION if KEYS else SPARSE_BY_REGION)
    width, last = 3 * heads * CHANNELS, (own_list + 1) * count
    for_qkv, for_tables = at(for_qkv, across, count, width), at(for_tables, tl.program_id(0), 3 * bins, width)
    listed = tl.load(starts + own_list * (count + 1) + 1)
    for first in range(listed + tl.program_id(0) // 2 * ROWS, last, splits * ROWS):
        rows = tl.maximum(look_up(order, span(first, last, ROWS)) - own_list * count, -1)
        own_cells, here = look_up(cells, rows), _place(xyz, rows)
        begin, end = _run(starts, listing, tl.where(across == 0, own_cells, look_up(regions, rows)), count)
        if KEYS:
            k, v = _vectors(qkv, rows, KEY, heads), _vectors(qkv, rows, VALUE, heads)
        else:
            q, change, log_sum, baseline = _query_side(qkv, log_sums, grad, baselines, rows, scale, heads)
        result, for_values = tl.zeros([ROWS, CHANNELS], tl.float32), tl.zeros([ROWS, CHANNELS], tl.float32)
        nothing = tl.zeros([ROWS, BINS], tl.float32)
        slope_tallies, weight_tallies = (nothing, nothing, nothing), (nothing, nothing, nothing)
        for index in range(tl.max(end - begin)):
            others = _partners(order, begin + index, end, listing, cells, own_cells, count)
            if KEYS:
                q, change, log_sum, baseline = _query_side(qkv, log_sums, grad, baselines, others, scale, heads)
                pair = _bins(_place(xyz, others), here, reach, step, bins)
            else:
                k, v = _vectors(qkv, others, KEY, heads), _vectors(qkv, others, VALUE, heads)
                pair = _bins(here, _place(xyz, others), reach, step, bins)
            for_q, key_term = k + _position(tables, QUERY, pair, bins), _position(tables, KEY, pair, bins)
            weight = tl.where(others >= 0, tl.exp(tl.sum(q * for_q + k * key_term, 1) - log_sum), 0.0)
            slope = weight * (tl.sum(change * (v + _position(tables, VALUE, pair, bins)), 1) - baseline)
            slope = tl.where(others >= 0, slope, 0.0)
            slope_tallies = _tally(slope_tallies, pair, slots, slope)
            if KEYS:
                result, for_values = result + slope[:, None] * (q + key_term), for_values + weight[:, None] * change
            else:
                result, weight_tallies = result + slope[:, None] * for_q, _tally(weight_tallies, pair, slots, weight)
        written = tl.where(tl.program_id(2) == 0, rows, -1)
        if KEYS:
            store(for_qkv, written, _columns(KEY, heads), width, result)
            store(for_qkv, written, _columns(VALUE, heads), width, for_values)
            _add_to_table(for_tables, KEY, slope_tallies, k, slots, bins)
        else:
            store(for_qkv, written, _columns(QUERY, heads), width, scale * result)
            _add_to_table(for_tables, QUERY, slope_tallies, q, slots, bins)
            _add_to_table(for_tables, VALUE, weight_tallies, change, slots, bins)
        tl.debug_barrier()
