"""Matrix roots, and the Sylvester equation of their gradient, by scaled Newton-Schulz steps in float64.

Both iterate on a pair of matrices, with two launches a step: one makes the factor T = linear * I - cubic * M, and one
applies it. A program computes one tile of a product. The chain of launches bounds the speed, not the arithmetic.
"""

import math
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto._kernels.launch import Kernel
from fastproto._kernels.tiles import at, load, span, store

# How far the last factor's eigenvalues may lie from 1, in sum. The step that applies it squares this.
_TOLERANCE = tl.constexpr(1e-3)
# A gain of sqrt(3) would send the top of the spectrum to zero.
_LARGEST_GAIN = 1.72
# Eigenvalues below this fraction of the trace are lost in float64 rounding.
_RESOLUTION = 1e-16
# Float32 gives a singular covariance eigenvalues this far below zero, over its trace. The ridge may not cover them.
_NOISE = 2.0**-23
# As in the reference: eigenvalues down to this fraction of the trace below zero are taken for such rounding.
_ROUNDING = 1e-5


def matrix_roots(matrices: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    batch, dim, _ = matrices.shape
    root, inverse_root = torch.empty_like(matrices), torch.empty_like(matrices)
    pairs = matrices.new_empty(batch, 2, dim, dim, dtype=torch.float64)
    scales = matrices.new_empty(batch, dtype=torch.float64)
    _start_roots(_grid(_start_roots, batch, dim), matrices, pairs, scales, dim, ridge)
    floor = _floor(ridge, dim)
    if ridge and floor < _NOISE:
        pairs[:, 0] += _lift(pairs[:, 0], floor)
    pairs, factors = _iterate(pairs, math.sqrt(floor), sylvester=False)
    _finish_roots(_grid(_finish_roots, batch, dim), pairs, factors, scales, root, inverse_root, dim)
    return root, inverse_root


def solve_sylvester(roots: Tensor, right_sides: Tensor, ridge: float) -> Tensor:
    """The sign of [[R, C], [0, -R]] is [[I, 2 X], [0, -I]]. The pair is its upper two blocks."""
    pairs = torch.stack([roots + roots.mT, right_sides], 1).double()
    norms = torch.linalg.vector_norm(pairs[:, 0], dim=(1, 2), keepdim=True)
    pairs, _ = _iterate(pairs / norms[:, None], math.sqrt(_floor(ridge, roots.shape[1])), sylvester=True)
    deviation = (pairs[:, 0].diagonal(dim1=1, dim2=2) - 1).abs().sum(1)[:, None, None]
    # Doubling R has already halved the solution.
    return torch.where(deviation < 10 * _TOLERANCE.value**2, pairs[:, 1], torch.nan).masked_fill(norms == 0, 0).float()


def _floor(ridge: float, dim: int) -> float:
    """Return the least eigenvalue to converge for, as a fraction of the trace: half the ridge's shift."""
    return max(ridge / (1 + ridge) / dim / 2, _RESOLUTION)


def _lift(matrices: Tensor, floor: float) -> Tensor:
    """Return what raises every eigenvalue to `floor`, from the sign of the excess; NaN if that is too much."""
    excess = matrices - floor * torch.eye(matrices.shape[1], dtype=matrices.dtype, device=matrices.device)
    # An eigenvalue too near the floor for its sign to converge needs no lifting.
    sign = _iterate(torch.stack([excess, excess], 1), floor / 1000, sylvester=False)[0][:, 0]
    lift = (sign @ excess - excess) / 2
    size = torch.linalg.vector_norm(lift, dim=(1, 2), keepdim=True)
    return torch.where(size < _ROUNDING + floor * matrices.shape[1] ** 0.5, (lift + lift.mT) / 2, torch.nan)


@lru_cache(maxsize=64)
def _gains(lowest: float, dim: int) -> tuple[float, ...]:
    """Return the gain of each step x -> (3 g x - (g x)^3) / 2 on the way from [lowest, 1] to 1."""
    gains = []
    while dim * (1 - lowest) > _TOLERANCE.value / 2:
        gains.append(gain := min(math.sqrt(3 / (1 + lowest + lowest**2)), _LARGEST_GAIN))
        lowest = min(x * (3 - x * x) / 2 for x in (gain * lowest, gain))
    return *gains, 1.0


def _iterate(pairs: Tensor, lowest: float, *, sylvester: bool) -> tuple[Tensor, Tensor]:
    """Return the converged pairs (batch, 2, dim, dim) and the last factors. `pairs` is overwritten."""
    batch, _, dim, _ = pairs.shape
    factors, updated = torch.empty_like(pairs), torch.empty_like(pairs)
    making, applying = _grid(_make_factors, batch * (1 + sylvester), dim), _grid(_apply_factors, batch * 2, dim)
    for gain in _gains(lowest, dim):
        _make_factors(making, pairs, factors, dim, 1.5 * gain, 0.5 * gain**3, SYLVESTER=sylvester)
        _apply_factors(applying, pairs, factors, updated, dim, SYLVESTER=sylvester)
        pairs, updated = updated, pairs
    return pairs, factors


def _grid(kernel: Kernel, matrices: int, dim: int) -> tuple[int, int, int]:
    return matrices, kernel.cover("WIDTH", dim), kernel.cover("WIDTH", dim)


@triton.jit
def _tile(dim: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    return span(tl.program_id(1) * WIDTH, dim, WIDTH), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, dim: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    rows, columns = _tile(dim, WIDTH)
    total = tl.zeros([WIDTH, WIDTH], tl.float64)
    for first in range(0, dim, DEPTH):
        near = load(left, rows, first + tl.arange(0, DEPTH), dim)
        far = load(right, span(first, dim, DEPTH), columns, dim)
        total = tl.dot(near, far, total, input_precision="ieee", out_dtype=tl.float64)
    return total


@triton.jit
def _diagonal(matrix: tl.tensor, first: tl.tensor, dim: tl.tensor, other: tl.constexpr) -> tl.tensor:
    places = first + tl.arange(0, 256)
    return tl.load(matrix + places.to(tl.int64) * (dim + 1), places < dim, other=other).to(tl.float64)


@Kernel
def _start_roots(
    matrices: tl.tensor, pairs: tl.tensor, scales: tl.tensor, dim: tl.int32, ridge: tl.float32, WIDTH: tl.constexpr
) -> None:
    """Write Y, the shifted symmetric part over its own trace, and Z = I."""
    index = tl.program_id(0)
    matrix = at(matrices, index, dim, dim)
    trace = tl.zeros([], tl.float64)
    for first in range(0, dim, 256):
        trace += tl.sum(_diagonal(matrix, first, dim, 0))
    scale = trace + trace * ridge
    tl.store(scales + index, scale, tl.program_id(1) + tl.program_id(2) == 0)
    rows, columns = _tile(dim, WIDTH)
    inside = (rows >= 0)[:, None] & (columns < dim)[None, :]
    mirrored = tl.load(matrix + columns.to(tl.int64)[None, :] * dim + rows[:, None], inside, other=0)
    values = (load(matrix, rows, columns, dim).to(tl.float64) + mirrored.to(tl.float64)) / 2
    identity = (rows[:, None] == columns[None, :]).to(tl.float64)
    # A zero matrix iterates as the identity. Any other of zero trace is indefinite, and becomes infinite here.
    scaled = tl.where(
        tl.abs(values) + tl.abs(trace) == 0, identity / dim, (values + identity * (trace * ridge / dim)) / scale
    )
    store(at(pairs, 2 * index, dim, dim), rows, columns, dim, scaled)
    store(at(pairs, 2 * index + 1, dim, dim), rows, columns, dim, identity)


@Kernel
def _make_factors(
    pairs: tl.tensor, factors: tl.tensor, dim: tl.int32, linear: tl.float32, cubic: tl.float32,
    SYLVESTER: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """For roots (Y, Z), M = Z Y. For Sylvester (R, C), M = R R, and a second factor is E = cubic * (C R - R C)."""
    index = tl.program_id(0) if SYLVESTER else 2 * tl.program_id(0)
    first, second = at(pairs, index // 2 * 2, dim, dim), at(pairs, index // 2 * 2 + 1, dim, dim)
    rows, columns = _tile(dim, WIDTH)
    factor = -cubic * _product(first if SYLVESTER else second, at(pairs, index, dim, dim), dim, WIDTH, DEPTH)
    if SYLVESTER and index % 2 == 1:
        factor += cubic * _product(second, first, dim, WIDTH, DEPTH)
    else:
        factor = tl.where(rows[:, None] == columns[None, :], factor + linear, factor)
    store(at(factors, index, dim, dim), rows, columns, dim, factor)


@Kernel
def _apply_factors(
    pairs: tl.tensor, factors: tl.tensor, updated: tl.tensor, dim: tl.int32,
    SYLVESTER: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """(Y, Z) becomes (Y T, T Z), and (R, C) becomes (R T, C T + R E)."""
    index = tl.program_id(0)
    left, right = at(pairs, index, dim, dim), at(factors, index // 2 * 2, dim, dim)
    if not SYLVESTER and index % 2 == 1:
        left, right = right, left
    total = _product(left, right, dim, WIDTH, DEPTH)
    if SYLVESTER and index % 2 == 1:
        total += _product(at(pairs, index - 1, dim, dim), at(factors, index, dim, dim), dim, WIDTH, DEPTH)
    rows, columns = _tile(dim, WIDTH)
    store(at(updated, index, dim, dim), rows, columns, dim, total)


@Kernel
def _finish_roots(
    pairs: tl.tensor, factors: tl.tensor, scales: tl.tensor, root: tl.tensor, inverse_root: tl.tensor, dim: tl.int32,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Undo the scaling. No eigenvalue of the last factor is below 1, so its diagonal shows any that is above."""
    index = tl.program_id(0)
    deviation = tl.zeros([], tl.float64)
    for first in range(0, dim, 256):
        deviation += tl.sum(tl.abs(_diagonal(at(factors, 2 * index, dim, dim), first, dim, 1) - 1))
    scale = tl.where(deviation < _TOLERANCE, tl.sqrt(tl.load(scales + index)), float("nan"))
    rows, columns = _tile(dim, WIDTH)
    forward = load(at(pairs, 2 * index, dim, dim), rows, columns, dim) * scale
    inverse = load(at(pairs, 2 * index + 1, dim, dim), rows, columns, dim) * tl.where(scale == 0, 0.0, 1 / scale)
    store(at(root, index, dim, dim), rows, columns, dim, forward)
    store(at(inverse_root, index, dim, dim), rows, columns, dim, inverse)
