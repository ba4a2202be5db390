"""Seeded few-shot episodes and pre-training batches. Each is a pure function of the seed and its number."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastproto.data.blocks import Blocks
from fastproto.data.datasets import POINTS, PROTOCOLS, Dataset
from fastproto.data.protocols import Cloud, Stream, classic_rows, generator, make_cloud, relabel, uniform_rows

CACHED_SAMPLES = 2048  # 90 KB each at 2,048 points
DRAW_ATTEMPTS = 100


class Episode(NamedTuple):
    """One task. Label 0 is background and label n is `classes[n - 1]`."""

    name: str
    classes: tuple[int, ...]  # the data set's ids
    support: list[Cloud]  # by way, then by shot
    query: list[Cloud]  # one per way

    def describe(self, dataset: Dataset) -> str:
        return f"episode {self.name} ({', '.join(dataset.names(self.classes))})"


class Sampler:
    """Draws episodes from blocks.

    With `fixed`, a block gives the same points in every unaugmented `uniform` episode, so its features can be cached.
    """

    def __init__(
        self,
        blocks: Blocks,
        *,
        ways: int = 1,
        shots: int = 1,
        protocol: str = PROTOCOLS[0],
        points: int = POINTS,
        seed: int = 0,
        augment: bool = False,
        fixed: bool = True,
    ) -> None:
        if protocol not in PROTOCOLS:
            raise ValueError(f"protocol must be one of {', '.join(PROTOCOLS)}, not {protocol!r}")
        self.blocks, self.ways, self.shots, self.protocol = blocks, ways, shots, protocol
        self.points, self.seed, self.augment = points, seed, augment
        self.fixed = fixed and protocol == "uniform" and not augment
        self._eligible = [blocks.eligible(index) for index in range(len(blocks.dataset.class_names))]
        self._fixed_cloud = functools.lru_cache(CACHED_SAMPLES)(self._seeded_cloud)
        self._identity = object()  # keeps this sampler's keys apart from those of any other

    def require(self, classes: Sequence[int]) -> None:
        """Raise unless episodes can be drawn from these classes."""
        if self.ways > len(classes):
            raise ValueError(f"{self.ways} ways need as many classes, and the fold has {len(classes)}")
        if scarce := [index for index in classes if len(self._eligible[index]) <= self.shots]:
            raise self._shortage(scarce)

    def episode(self, name: str, classes: Sequence[int], rng: np.random.Generator, ignored: Sequence[int]) -> Episode:
        """Draw an episode of the given classes. Query points of the `ignored` classes get label -1."""
        query_table = _label_table(self.blocks, classes)
        query_table[list(ignored)] = -1
        support, query = [], []
        for way, (target, drawn) in enumerate(zip(classes, self._draw_blocks(classes, rng), strict=True), start=1):
            first, *others = (self._cloud(int(block), target, rng) for block in drawn)
            query.append(relabel(first, query_table))
            support_table = _label_table(self.blocks, [target], first=way)
            support += [relabel(cloud, support_table) for cloud in others]
        return Episode(name, tuple(classes), support, query)

    def _draw_blocks(self, classes: Sequence[int], rng: np.random.Generator) -> np.ndarray:
        """Return distinct blocks (ways, 1 + shots). Scarce classes may share blocks, so a draw can need repeating."""
        for _ in range(DRAW_ATTEMPTS):
            drawn: list[int] = []
            for target in classes:
                free = self._eligible[target]
                free = free[~np.isin(free, drawn)] if drawn else free
                if len(free) <= self.shots:
                    break
                drawn.extend(rng.choice(free, 1 + self.shots, replace=False))
            else:
                return np.reshape(drawn, (len(classes), -1))
        raise self._shortage(classes)

    def _cloud(self, index: int, target: int, rng: np.random.Generator) -> Cloud:
        if self.fixed:
            return self._fixed_cloud(index)
        block = self.blocks[index]
        if self.protocol == "classic":
            rows = classic_rows(block[:, 6] == target, self.points, rng)
        else:
            rows = uniform_rows(len(block), self.points, rng)
        return make_cloud(block[rows], rng if self.augment else None)

    def _seeded_cloud(self, index: int) -> Cloud:
        block = self.blocks[index]
        rows = uniform_rows(len(block), self.points, generator(self.seed, Stream.BLOCK, index))
        return make_cloud(block[rows])._replace(key=(self._identity, index))

    def _shortage(self, classes: Sequence[int]) -> ValueError:
        names = self.blocks.dataset.class_names
        found = ", ".join(f"{names[index]} has {len(self._eligible[index])}" for index in classes)
        return ValueError(
            f"too few blocks in {self.blocks.folder}: a {self.shots}-shot episode needs {self.shots + 1} of its own "
            f"for each class, with over 5 % of their points in that class, but {found}"
        )


class TrainingEpisodes:
    """An endless list of episodes of a fold's base classes."""

    def __init__(self, sampler: Sampler, fold: int) -> None:
        self.sampler = sampler
        self.classes = sampler.blocks.dataset.base_classes(fold)
        self.ignored = () if sampler.protocol == "classic" else sampler.blocks.dataset.test_classes(fold)
        sampler.require(self.classes)

    def __getitem__(self, step: int) -> Episode:
        rng = generator(self.sampler.seed, Stream.TRAINING, step)
        classes = rng.permutation(self.classes)[: self.sampler.ways].tolist()
        return self.sampler.episode(str(step), classes, rng, self.ignored)

    def describe(self, step: int) -> str:
        return self[step].describe(self.sampler.blocks.dataset)


class EvaluationEpisodes:
    """`repeats` episodes for each combination of a fold's test classes. Fewer repeats give a subset of more."""

    def __init__(self, sampler: Sampler, fold: int, repeats: int) -> None:
        self.sampler, self.repeats = sampler, repeats
        self.classes = sampler.blocks.dataset.test_classes(fold)
        sampler.require(self.classes)
        self.combinations = list(itertools.combinations(self.classes, sampler.ways))

    def __len__(self) -> int:
        return len(self.combinations) * self.repeats

    def __getitem__(self, number: int) -> Episode:
        combination, repeat = divmod(number, self.repeats)
        rng = generator(self.sampler.seed, Stream.TEST, combination, repeat)
        return self.sampler.episode(str(number), self.combinations[combination], rng, ())

    def __iter__(self) -> Iterator[Episode]:
        return (self[number] for number in range(len(self)))


class PretrainingBatches:
    """An endless list of batches, epoch after epoch, of the blocks that show a base class.

    Base classes are labelled 1, 2, ... by rising id. All else, test classes included, is 0.
    """

    def __init__(self, blocks: Blocks, fold: int, *, size: int, points: int, seed: int, augment: bool) -> None:
        self.blocks, self.size, self.points, self.seed, self.augment = blocks, size, points, seed, augment
        self.classes = blocks.dataset.base_classes(fold)
        self._table = _label_table(blocks, self.classes)
        self._pool = np.unique(np.concatenate([blocks.eligible(index) for index in self.classes]))
        self.steps_per_epoch = len(self._pool) // size
        if not self.steps_per_epoch:
            raise ValueError(f"{blocks.folder} has {len(self._pool)} blocks of base classes, and a batch needs {size}")

    def __getitem__(self, step: int) -> list[Cloud]:
        epoch, batch = divmod(step, self.steps_per_epoch)
        order = generator(self.seed, Stream.EPOCH, epoch).permutation(self._pool)
        rng = generator(self.seed, Stream.TRAINING, step)
        clouds = []
        for index in order[batch * self.size : (batch + 1) * self.size]:
            block = self.blocks[index]
            sample = block[uniform_rows(len(block), self.points, rng)]
            clouds.append(relabel(make_cloud(sample, rng if self.augment else None), self._table))
        return clouds

    def describe(self, step: int) -> str:
        return f"batch {step}"


def _label_table(blocks: Blocks, classes: Sequence[int], first: int = 1) -> np.ndarray:
    """Return a table for `relabel` that numbers the classes from `first`, keeps -1, and gives 0 to all else."""
    table = np.zeros(len(blocks.dataset.class_names) + 1, dtype=np.int64)
    table[list(classes)] = np.arange(first, first + len(classes))
    table[-1] = -1
    return table
