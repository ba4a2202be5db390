"""What the searches share: bounds on distances from tensor cores, distances by direct differences, and sort keys.

The expanded form only rules pairs out. Every distance that decides or is returned is computed directly.
"""

import triton
import triton.language as tl

from fastproto._kernels.tiles import LAST_ROW, centred, dot, load, load_row

# The key of (+inf, -1), above that of any pair.
NO_PAIR = tl.constexpr(0x7F800000_FFFFFFFF)


@triton.jit
def pack(distances: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Return int64 keys that order pairs by distance, NaN first, and then by row."""
    bits = tl.where(distances == distances, distances.to(tl.int32, bitcast=True), -1)
    return (bits.to(tl.int64) << 32) | rows.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def distance_of(keys: tl.tensor) -> tl.tensor:
    return (keys >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def row_of(keys: tl.tensor) -> tl.tensor:
    return keys.to(tl.int32)


@triton.jit
def squared_bounds(
    left: tl.tensor, left_rows: tl.tensor, right: tl.tensor, right_rows: tl.tensor, dim: tl.tensor, DEPTH: tl.constexpr
) -> tl.tuple:
    """Return (left_rows, right_rows) lower and upper bounds on the square of `direct_distances`; NaN if unknown.

    Both sides are centred on the first left row, so the gap between the bounds follows the spread of the data.
    """
    anchor = tl.min(tl.where(left_rows >= 0, left_rows, LAST_ROW))
    anchor = tl.where(anchor < LAST_ROW, anchor, -1)
    products = tl.zeros([left_rows.shape[0], right_rows.shape[0]], tl.float32)
    left_norms, right_norms = tl.zeros(left_rows.shape, tl.float32), tl.zeros(right_rows.shape, tl.float32)
    for first in range(0, dim, DEPTH):
        inner = first + tl.arange(0, DEPTH)
        centre = load_row(left, anchor, inner, dim)
        near, far = centred(left, left_rows, inner, dim, centre), centred(right, right_rows, inner, dim, centre)
        products = dot(near, tl.trans(far), products)
        left_norms += tl.sum(near * near, 1)
        right_norms += tl.sum(far * far, 1)
    norms = left_norms[:, None] + right_norms[None, :]
    # In units of 2**-24: centring, the split operands and the sums within a step, then four sums a step; and underflow.
    error = norms * ((80 + dim // DEPTH * 5) * 2.0**-24) + 1e-34
    squared = norms - 2 * products
    return squared - error, squared + error


@triton.jit
def direct_distances(
    left: tl.tensor, left_rows: tl.tensor, right: tl.tensor, right_rows: tl.tensor, dim: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """Return the distance of each left row to the right row in the same place; a single left row meets them all."""
    total = tl.zeros([right_rows.shape[0], DEPTH], tl.float32)
    for first in range(0, dim, DEPTH):
        inner = first + tl.arange(0, DEPTH)
        difference = load(left, left_rows, inner, dim) - load(right, right_rows, inner, dim)
        total += difference * difference
    return tl.sqrt_rn(tl.sum(total, 1))
