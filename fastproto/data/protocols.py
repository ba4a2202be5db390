"""How a block becomes the cloud that an encoder sees."""

from collections.abc import Hashable
from enum import IntEnum
from typing import NamedTuple

import numpy as np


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
    points: np.ndarray  # (points, 9) float32
    labels: np.ndarray  # (points,) int64; -1 is ignored
    key: Hashable | None = None  # set when the same points will come again: equal keys mean equal points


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
        angle = augmentation.uniform(0, 2 * np.pi)
        cos, sin = np.cos(angle), np.sin(angle)
        xyz = np.stack([cos * xyz[0] - sin * xyz[1], sin * xyz[0] + cos * xyz[1], xyz[2]])
        xyz += augmentation.normal(0, 0.01, xyz.shape).clip(-0.05, 0.05)
    shifted = xyz - xyz.min(axis=1, keepdims=True)
    extent = shifted.max(axis=1, keepdims=True)
    channels = np.concatenate([xyz, columns[3:6] / 255, shifted / np.where(extent > 0, extent, 1)])
    return Cloud(np.ascontiguousarray(channels.T, dtype=np.float32), columns[6].astype(np.int64))


def relabel(cloud: Cloud, table: np.ndarray) -> Cloud:
    """Map labels through a table whose last entry serves label -1."""
    return cloud._replace(labels=table[cloud.labels])
