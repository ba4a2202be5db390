"""How a block becomes the cloud that an encoder sees."""

from collections.abc import Hashable
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from fastproto.checks import check_choice
from fastproto.data.datasets import PROTOCOLS

VOXEL = 0.02  # metres


class Stream(IntEnum):
    """The independent uses of one seed."""

    BLOCK = 1
    TRAINING = 2
    TEST = 3
    EPOCH = 4
    MODEL = 5
    ROOM = 6
    BOOTSTRAP = 7


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    """Return random numbers that depend on the arguments alone."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))


class Cloud(NamedTuple):
    points: np.ndarray  # (points, 9) float32; an encoder takes the channels that it needs from the front
    labels: np.ndarray  # (points,) int64; -1 is ignored
    key: Hashable | None = None  # set when the same points will come again: equal keys mean equal points
    base_labels: np.ndarray | None = None  # in training: 1, 2, ... for the base classes by rising id, 0 for all else


class Protocol(NamedTuple):
    """A way to draw a block's points."""

    name: str
    points: int  # exactly, or at most for "corrected"
    augment: bool
    jitter: bool  # part of the corrected augmentation, except on ScanNet

    @classmethod
    def of(cls, name: str, points: int | None = None, *, augment: bool = False, dataset: str = "") -> Self:
        check_choice("protocol", name, PROTOCOLS)
        return cls(name, points or PROTOCOLS[name], augment, dataset != "scannet")

    def sample(self, block: np.ndarray, rng: np.random.Generator, target: int = -1) -> tuple[Cloud, np.ndarray]:
        """Return a cloud of a block (points, 7), and the rows that it holds. Only "classic" looks at `target`."""
        if self.name == "classic":
            rows = classic_rows(block[:, 6] == target, self.points, rng)
        elif self.name == "uniform":
            rows = uniform_rows(len(block), self.points, rng)
        else:
            return self._corrected(block, rng)
        return make_cloud(block.take(rows, axis=0), rng if self.augment else None), rows

    def _corrected(self, block: np.ndarray, rng: np.random.Generator) -> tuple[Cloud, np.ndarray]:
        xyz = np.ascontiguousarray(block[:, :3].T)
        if self.augment:
            xyz = _turned(xyz, rng) * rng.uniform(0.8, 1.2)
            if self.jitter:
                xyz += rng.normal(0, 0.005, xyz.shape).clip(-0.02, 0.02)
        rows = voxel_rows(xyz, rng)
        if self.augment or len(rows) > self.points:
            rows = rng.permutation(rows)[: self.points]
        sample = block.take(rows, axis=0)
        sample[:, :3] = xyz.take(rows, axis=1).T
        if self.augment and rng.random() < 0.2:
            sample[:, 3:6] = 0
        return make_cloud(sample), rows


def voxel_rows(xyz: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw one of the points (3, points) in each voxel, in COSeg's order: by the FNV hash of the voxel's index."""
    hashes = np.full(xyz.shape[1], 14695981039346656037, dtype=np.uint64)
    for cells in ((xyz - xyz.min(axis=1, keepdims=True)) / VOXEL).astype(np.uint64):
        hashes = hashes * np.uint64(1099511628211) ^ cells
    order = hashes.argsort()
    hashes = hashes[order]
    starts = np.flatnonzero(np.concatenate([[True], hashes[1:] != hashes[:-1]]))
    # The lowest ticket wins, so the sort's order among equals, which differs between CPUs, has no effect.
    tickets = rng.integers(1 << 31, size=len(order))[order] << 32 | order
    return np.minimum.reduceat(tickets, starts) & 0xFFFFFFFF


def uniform_rows(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw rows blindly, with repeats only when there are too few."""
    return rng.choice(size, count, replace=size < count)


def classic_rows(is_target: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw the target's share from the target, then the rest from all points. The target's density leaks its labels."""
    size, target = len(is_target), np.flatnonzero(is_target)
    share = len(target) if size < count else count * len(target) // size
    rest = rng.choice(size, count - share, replace=size < count)
    return np.concatenate([rng.choice(target, share, replace=False), rest])


def make_cloud(sample: np.ndarray, augmentation: np.random.Generator | None = None) -> Cloud:
    """Turn rows of a block into nine channels: xyz from the minimum, rgb / 255, and xyz scaled to [0, 1]."""
    # Channels are rows here, as NumPy reduces slowly over the long axis of a narrow array.
    columns = np.ascontiguousarray(sample.T)
    xyz = columns[:3] - columns[:3].min(axis=1, keepdims=True)
    if augmentation is not None:
        xyz = _turned(xyz, augmentation) + augmentation.normal(0, 0.01, xyz.shape).clip(-0.05, 0.05)
    return Cloud(nine_channels(xyz, columns[3:6] / 255), columns[6].astype(np.int64))


def nine_channels(xyz: np.ndarray, rgb: np.ndarray) -> np.ndarray:
    """Return (points, 9) for two arrays (3, points): those two, then xyz scaled to [0, 1]."""
    shifted = xyz - xyz.min(axis=1, keepdims=True)
    extent = shifted.max(axis=1, keepdims=True)
    channels = np.concatenate([xyz, rgb, shifted / np.where(extent > 0, extent, 1)])
    return np.ascontiguousarray(channels.T, dtype=np.float32)


def _turned(xyz: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    angle = rng.uniform(0, 2 * np.pi)
    cos, sin = np.cos(angle), np.sin(angle)
    return np.stack([cos * xyz[0] - sin * xyz[1], sin * xyz[0] + cos * xyz[1], xyz[2]])


def relabel(cloud: Cloud, table: np.ndarray, base_table: np.ndarray | None = None) -> Cloud:
    """Map class ids to labels, and to base labels, through tables whose last entry serves id -1."""
    base_labels = None if base_table is None else base_table[cloud.labels]
    return cloud._replace(labels=table[cloud.labels], base_labels=base_labels)
