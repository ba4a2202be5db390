"""Which rows belong together: by label or other key, and by cloud. Nothing is read back to the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto._kernels.launch import Kernel, split_count
from fastproto._kernels.tiles import LAST_ROW

# Counting reads all keys once per group. Past this many reads a radix sort, with its dozen launches, takes over.
COUNTING_LIMIT = 1 << 27
_VALUES_PER_LAUNCH = 64


def group(keys: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Sort keys in -1..groups - 1, stably. Group g is order[starts[g] : starts[g + 1]]; both are int32."""
    count = keys.numel()
    if max(groups, 1) * max(count, _count_out.tiles["KEYS"]) > COUNTING_LIMIT:
        return sort_into_groups(keys, groups)
    # Zeros, so that a key out of range, whose device assertion is on its way, leads to no stray read.
    order, starts = keys.new_zeros(count, dtype=torch.int32), keys.new_empty(groups + 1, dtype=torch.int32)
    splits = split_count(_count_out.cover("KEYS", count), groups + 1, target=128)
    _count_out((groups + 1, splits), keys, order, starts, count, -(-count // splits))
    return order, starts


def sort_into_groups(keys: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """`group`, where there are many groups."""
    if keys.numel() >= LAST_ROW.value:
        raise ValueError(f"the GPU kernels take fewer than 2**30 pairs or edges, not {keys.numel()}")
    ordered, order = keys.flatten().int().sort(stable=True)
    wanted = torch.arange(groups + 1, dtype=torch.int32, device=keys.device)
    return order.int(), torch.searchsorted(ordered, wanted, out_int32=True)


@Kernel
def _count_out(
    keys: tl.tensor, order: tl.tensor, starts: tl.tensor, count: tl.int32, share: tl.int32, KEYS: tl.constexpr
) -> None:
    """One program places one key's occurrences in one share of the positions, having counted all that precede them."""
    key, begin = tl.program_id(0) - 1, tl.program_id(1) * share
    before, through = tl.zeros([KEYS], tl.int32), tl.zeros([KEYS], tl.int32)
    for first in range(0, count, KEYS):
        positions = first + tl.arange(0, KEYS)
        values = tl.load(keys + positions, positions < count, other=LAST_ROW)
        before += ((values < key) | ((values == key) & (positions < begin))).to(tl.int32)
        through += (values <= key).to(tl.int32)
    tl.store(starts + key + 1, tl.sum(through), begin == 0)
    place, end = tl.sum(before), tl.minimum(begin + share, count)
    for first in range(begin, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        hits = (tl.load(keys + positions, positions < end, other=LAST_ROW) == key).to(tl.int32)
        tl.store(order + place + tl.cumsum(hits, 0) - 1, positions, hits != 0)
        place += tl.sum(hits)


@triton.jit
def class_share(starts: tl.tensor, splits: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """For grid axis 0 of classes * splits: the class, and the range(first, end, step) of this split's tiles."""
    label = tl.program_id(0) // splits
    return label, tl.load(starts + label) + tl.program_id(0) % splits * ROWS, tl.load(starts + label + 1), splits * ROWS


@triton.jit
def edge_owners(order: tl.tensor, places: tl.tensor, end: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Return the rows of a table (rows, k) that hold the grouped edges at `places`; absent from `end` on."""
    edges = tl.load(order + places, places < end, other=-1)
    return edges // k | edges >> 31


def upload(offsets: Tensor, device: torch.device) -> Tensor:
    """Return host offsets on the device, as int32 with padding behind.

    They travel as kernel arguments, which a CUDA graph keeps by value, whereas a copy would keep a host address.
    """
    values = offsets.tolist() + [0] * (-len(offsets) % _VALUES_PER_LAUNCH)
    table = torch.empty(len(values), dtype=torch.int32, device=device)
    for first in range(0, len(values), _VALUES_PER_LAUNCH):
        # Triton always specialises on a tuple's members. Wrapped like this, each is a 64-bit multiple of 16.
        wrapped = tuple(1 << 40 | value << 4 for value in values[first : first + _VALUES_PER_LAUNCH])
        _write_values((1,), table, first, wrapped)
    return table


@Kernel
def _write_values(table: tl.tensor, first: tl.int32, wrapped: tl.tuple) -> None:
    for index in tl.static_range(len(wrapped)):
        tl.store(table + first + index, (wrapped[index] >> 4).to(tl.int32))


@triton.jit
def cloud_of(rows: tl.tensor, offsets: tl.tensor, clouds: tl.tensor) -> tl.tensor:
    """Return the cloud of each row by bisection; 0 for an absent row."""
    cloud, remaining = tl.zeros_like(rows), clouds
    while remaining > 1:
        probe = cloud + remaining // 2
        cloud = tl.where(tl.load(offsets + probe) <= rows, probe, cloud)
        remaining -= remaining // 2
    return cloud
