"""The Stratified Transformer's attention, with nothing stored per pair."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastproto import backends
from fastproto.ops.arguments import as_float, as_index, check_arrays, check_range, floats, integers
from fastproto.ops.balls import check_space
from fastproto.ops.registration import gradient, operator

CHANNELS, MOST_BINS = 16, 1024
_QKV, _TABLES = floats("points", "parts", "heads", "dim"), floats("heads", "parts", "bins", "axes", "dim")
_ATTENDED, _PER_HEAD = floats("points", "heads", "dim"), floats("points", "heads")
_INPUTS: dict[str, Any] = {
    "qkv": _QKV,
    "tables": _TABLES,
    "xyz": floats("points", "axes"),
    "cells": integers("points"),
    "regions": integers("points"),
    "sparse": integers("count"),
    "window": float,
    "scale": float,
}
_PUBLIC_INPUTS = {"qkv": _QKV, "tables": floats("parts", "bins", "heads", "dim", "axes")}


def window_attention(
    qkv: Tensor, tables: Tensor, xyz: Tensor, cells: Tensor, regions: Tensor, sparse: Tensor, window: float
) -> Tensor:
    """Attend from each point to the points of its cell, and to the sparse points of its region in other cells.

    With q scaled by dim ** -0.5, the logit of query i and key j is q_i k_j + q_i eq_ij + k_j ek_ij, and the value is
    v_j + ev_ij. Each e is a sum over the axes of one row of its table: the bin of xyz[i] - xyz[j] among equal bins
    that span -2 window..2 window. Offsets are rounded to 1e-5 and lowered by 1e-4, in float32, and those outside the
    span take its first or last bin. A point without keys gives zeros.

    Args:
        qkv: (points, 3, heads, dim): queries, keys and values. dim is at most 16.
        tables: (3, bins, heads, dim, 3): for queries, keys and values, with the axis last.
        xyz: (points, 3). The result is piecewise constant in it.
        cells, regions: (points,): the number of each point's small and large window, in 0..points - 1, or -1 for none.
        sparse: (count,): the rows that are keys throughout their region; -1 is skipped.
        window: the side of a cell.

    Returns:
        (points, heads, dim).
    """
    qkv, tables, xyz = as_float("qkv", qkv), as_float("tables", tables), as_float("xyz", xyz).detach()
    indices = as_index("cells", cells), as_index("regions", regions), as_index("sparse", sparse)
    dim = int(check_arrays(_PUBLIC_INPUTS, {"qkv": qkv, "tables": tables})["dim"])
    if dim > CHANNELS:
        raise ValueError(f"qkv may have at most {CHANNELS} channels in a head, not {dim}")
    tables = tables.permute(2, 0, 1, 4, 3).contiguous()
    if dim < CHANNELS:
        qkv, tables = pad(qkv, (0, CHANNELS - dim)), pad(tables, (0, CHANNELS - dim))
    attended = _window_attention(qkv, tables, xyz.to(qkv.dtype), *indices, window, dim**-0.5)[0]
    return attended[..., :dim] if dim < CHANNELS else attended


def _run(kernel: str, *inputs: Any) -> tuple[Tensor, Tensor]:
    qkv, tables, xyz, cells, regions, sparse, window = inputs[:7]
    check_space(xyz, window=window)
    if qkv.shape[1] != 3 or qkv.shape[3] != CHANNELS:
        raise ValueError(f"qkv must have shape (points, 3, heads, {CHANNELS}), not {tuple(qkv.shape)}")
    if not 1 <= tables.shape[2] <= MOST_BINS:
        raise ValueError(f"tables must have 1 to {MOST_BINS} bins, not {tables.shape[2]}")
    check_range("cells, regions and sparse", torch.cat([cells, regions, sparse]), len(qkv))
    return backends.run(kernel, *inputs)


@operator(_ATTENDED, _PER_HEAD, **_INPUTS)
def _window_attention(*inputs: Any) -> tuple[Tensor, Tensor]:
    return _run("window_attention", *inputs)


@operator(_QKV, _TABLES, **_INPUTS, log_sums=_PER_HEAD, grad=_ATTENDED, baselines=_PER_HEAD)
def _window_attention_backward(*inputs: Any) -> tuple[Tensor, Tensor]:
    return _run("window_attention_backward", *inputs)


@gradient(_window_attention, of=(0, 1))
def _(needed: Sequence[bool], inputs: Any, outputs: Any, grad: Tensor, grad_log_sums: Tensor) -> tuple[Any, ...]:
    attended, log_sums = outputs
    baselines = (grad * attended).sum(2) - grad_log_sums
    return *_window_attention_backward(*inputs, log_sums, grad, baselines), None
