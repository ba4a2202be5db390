"""Cutting a scan into overlapping tiles."""

from typing import NamedTuple

import torch
from torch import Tensor


class Tile(NamedTuple):
    rows: Tensor  # int64: the points that the tile answers for, then those around it
    core: int  # how many it answers for


def split_into_tiles(xyz: Tensor, most: int, overlap: float) -> list[Tile]:
    """Halve the points along their longest side until no part has more than `most`. Each lies in one tile's core."""

    def split(core: Tensor, around: Tensor) -> list[Tile]:
        if len(core) <= most:
            return [Tile(torch.cat([core, around]), len(core))]
        sample = xyz[core[:: max(1, len(core) // 10_000)]]
        along = xyz[:, int(sample.quantile(torch.tensor([0.05, 0.95]), dim=0).diff(dim=0).argmax())]
        values = along[core]
        middle = values.median()
        lower = values < middle
        if not lower.any():
            lower = torch.arange(len(core)) < len(core) // 2
        low, high = core[lower], core[~lower]
        near_low, near_high = torch.cat([high, around]), torch.cat([low, around])
        near_low, near_high = near_low[along[near_low] <= middle + overlap], near_high[along[near_high] >= middle - overlap]
        return split(low, near_low) + split(high, near_high)

    return split(torch.arange(len(xyz)), torch.arange(0))
