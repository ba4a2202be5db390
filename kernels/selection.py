"""The smallest int64 keys of each row of a tile, kept in registers by a bitonic network."""

import triton
import triton.language as tl

from fastproto._kernels.metric import NO_PAIR
from fastproto._kernels.tiles import anywhere


@triton.constexpr_function
def _levels(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def _order_runs(keys: tl.tensor, level: tl.tensor, falling: tl.tensor) -> tl.tensor:
    """Sort each bitonic run of 2**level keys: downward in the columns marked `falling`, else upward."""
    ROWS: tl.constexpr = keys.shape[0]
    SIZE: tl.constexpr = keys.shape[1]
    for bit in tl.static_range(_levels(SIZE) - 1, -1, -1):
        if bit < level:
            couples = tl.reshape(keys, [ROWS, SIZE >> (bit + 1), 2, 1 << bit])
            # The sum may wrap, and the difference is the partner all the same.
            partners = tl.reshape(tl.sum(couples, 2, keep_dims=True) - couples, [ROWS, SIZE])
            wants_larger = ((tl.arange(0, SIZE) >> bit & 1) != 0) != falling
            keys = tl.where((partners > keys) == wants_larger[None, :], partners, keys)
    return keys


@triton.jit
def sort(keys: tl.tensor, DESCENDING: tl.constexpr) -> tl.tensor:
    # Unrolled, the network would take several times as long to compile.
    for level in range(1, _levels(keys.shape[1]) + 1):
        keys = _order_runs(keys, level, (tl.arange(0, keys.shape[1]) >> level & 1) != DESCENDING)
    return keys


@triton.jit
def merge(best: tl.tensor, keys: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Return the smallest of sorted `best` and of `keys`, sorted; just `best` if no key is below its row's limit."""
    if anywhere(keys < limit[:, None]):
        best = _order_runs(tl.minimum(best, sort(keys, 1)), _levels(keys.shape[1]), False)
    return best


@triton.jit
def last_of(best: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Return the last of the first `count` keys of each sorted row."""
    return tl.min(tl.where(tl.arange(0, best.shape[1])[None, :] >= count - 1, best, NO_PAIR), 1)
