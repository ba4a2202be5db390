"""Cutting a scan into overlapping tiles, and sharing them out."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.driver import distributed
from fastproto.driver.machine import choose_device
from fastproto.driver.segmenting.lesson import Answer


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
        near_low, near_high = (
            near_low[along[near_low] <= middle + overlap],
            near_high[along[near_high] >= middle - overlap],
        )
        return split(low, near_low) + split(high, near_high)

    return split(torch.arange(len(xyz)), torch.arange(0))


class Crew:
    """The processes that label one scan: all that `torchrun` started if they work `together`, else this one."""

    def __init__(self, device: str | None, together: bool, verbose: bool) -> None:
        self._together, self._verbose = together, verbose
        self.device = distributed.join(device) if together else choose_device(device)

    def say(self, text: str, *, always: bool = False) -> None:
        if text and (self._verbose or always) and (distributed.is_main() or not self._together):
            print(text, flush=True)

    def in_main(self, work: Callable[[], None]) -> None:
        return distributed.from_main(work) if self._together else work()

    def answer(self, tiles: list[Tile], work: Callable[[Tile], tuple[Tensor, Tensor]]) -> Answer:
        """Return the labels and confidences that `work` gives for the tiles' cores, in the order of the points."""
        mine = [tiles[index] for index in distributed.share(len(tiles))] if self._together else tiles
        shown = distributed.progress(mine, "labelling", len(mine), "tile") if self._verbose else mine
        found = [(labels.int().numpy(), confidence.numpy()) for labels, confidence in map(work, shown)]
        count = sum(tile.core for tile in tiles)
        result = Answer(torch.empty(count, dtype=torch.int32), torch.empty(count))
        for tile, parts in zip(tiles, distributed.gather(found) if self._together else found, strict=True):
            for whole, part in zip(result, parts, strict=True):
                whole[tile.rows[: tile.core]] = torch.from_numpy(part)
        return result
