"""Seeded few-shot episodes and pre-training clouds. Each is a pure function of the seed and its number."""

import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastproto.data.blocks import Blocks
from fastproto.data.datasets import Dataset
from fastproto.data.protocols import Cloud, Protocol, Stream, generator, relabel

CACHED_POINTS = 1 << 23  # of fixed samples, at 44 bytes each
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

    With `fixed`, a block gives the same points in every episode, so its features can be cached. That needs a
    protocol that is blind to labels, and no augmentation.
    """

    def __init__(
        self,
        blocks: Blocks,
        *,
        ways: int = 1,
        shots: int = 1,
        protocol: str = "uniform",
        points: int | None = None,
        seed: int = 0,
        augment: bool = False,
        fixed: bool = True,
    ) -> None:
        self.blocks, self.ways, self.shots, self.seed = blocks, ways, shots, seed
        self.protocol = Protocol.of(protocol, points, augment=augment, dataset=blocks.dataset.name)
        self.fixed = fixed and protocol != "classic" and not augment
        self._eligible = [blocks.eligible(index) for index in range(len(blocks.dataset.class_names))]
        self._fixed_cloud = functools.lru_cache(CACHED_POINTS // self.protocol.points)(self._seeded_cloud)

    def settings(self) -> dict[str, Any]:
        name, points, *_ = self.protocol
        return {"ways": self.ways, "shots": self.shots, "protocol": name, "points": points, "seed": self.seed}

    def usable(self, classes: Sequence[int]) -> tuple[int, ...]:
        """Return the classes that have blocks enough for any episode among them. A small sample lacks some."""
        if self.ways > len(classes):
            raise ValueError(f"{self.ways} ways need as many classes, and the fold has {len(classes)}")
        kept = list(classes)
        for size in range(1, self.ways + 1):
            scarce = [index for index in kept if len(self._eligible[index]) < size * (self.shots + 1)]
            for group in itertools.combinations(scarce, size):
                blocks = set().union(*(self._eligible[index] for index in group))
                if set(group) <= set(kept) and len(blocks) < size * (self.shots + 1):
                    kept.remove(min(group, key=lambda index: len(self._eligible[index])))
        if len(kept) < self.ways:
            raise self._shortage(classes)
        return tuple(kept)

    def episode(self, name: str, classes: Sequence[int], rng: np.random.Generator, fold: int | None = None) -> Episode:
        """Draw an episode of the given classes. `fold` makes it one for training on that fold's base classes."""
        dataset = self.blocks.dataset
        query_table, base_table = _label_table(dataset, classes), None
        if fold is not None:
            base_table = _label_table(dataset, dataset.base_classes(fold))
            if self.protocol.name != "classic":
                query_table[list(dataset.test_classes(fold))] = -1
        support, query = [], []
        for way, (target, drawn) in enumerate(zip(classes, self._draw_blocks(classes, rng), strict=True), start=1):
            first, *others = (self._cloud(int(block), target, rng) for block in drawn)
            query.append(relabel(first, query_table, base_table))
            support_table = _label_table(dataset, [target], first=way)
            support += [relabel(cloud, support_table, base_table) for cloud in others]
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
        return self._fixed_cloud(index) if self.fixed else self.protocol.sample(self.blocks[index], rng, target)[0]

    def _seeded_cloud(self, index: int) -> Cloud:
        cloud, _ = self.protocol.sample(self.blocks[index], generator(self.seed, Stream.BLOCK, index))
        return cloud._replace(key=hashlib.sha256(cloud.points.data).digest())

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
        self.sampler, self.fold = sampler, fold
        self.classes = sampler.usable(sampler.blocks.dataset.base_classes(fold))

    def __getitem__(self, number: int) -> Episode:
        rng = generator(self.sampler.seed, Stream.TRAINING, number)
        classes = rng.permutation(self.classes)[: self.sampler.ways].tolist()
        return self.sampler.episode(str(number), classes, rng, self.fold)

    def describe(self, number: int) -> str:
        return self[number].describe(self.sampler.blocks.dataset)


class EvaluationEpisodes:
    """`repeats` episodes for each combination of a fold's test classes. Fewer repeats give a subset of more."""

    def __init__(self, sampler: Sampler, fold: int, repeats: int) -> None:
        self.sampler, self.repeats = sampler, repeats
        self.classes = sampler.usable(sampler.blocks.dataset.test_classes(fold))
        self.ragged = sampler.protocol.name == "corrected"
        self.combinations = list(itertools.combinations(self.classes, sampler.ways))

    def __len__(self) -> int:
        return len(self.combinations) * self.repeats

    def __getitem__(self, number: int) -> Episode:
        combination, repeat = divmod(number, self.repeats)
        rng = generator(self.sampler.seed, Stream.TEST, combination, repeat)
        return self.sampler.episode(str(number), self.combinations[combination], rng)

    def __iter__(self) -> Iterator[Episode]:
        return (self[number] for number in range(len(self)))


class PretrainingClouds:
    """An endless list of clouds, epoch after epoch, of the blocks that show a base class.

    Base classes are labelled 1, 2, ... by rising id. All else, test classes included, is 0.
    """

    def __init__(self, blocks: Blocks, fold: int, protocol: Protocol, seed: int) -> None:
        self.blocks, self.protocol, self.seed = blocks, protocol, seed
        classes = blocks.dataset.base_classes(fold)
        self._table = _label_table(blocks.dataset, classes)
        pool = np.unique(np.concatenate([blocks.eligible(index) for index in classes]))
        if not len(pool):
            raise ValueError(f"no block in {blocks.folder} shows any of {', '.join(blocks.dataset.names(classes))}")
        self.epoch = len(pool)
        self._order = functools.lru_cache(2)(lambda epoch: generator(seed, Stream.EPOCH, epoch).permutation(pool))

    def __getitem__(self, number: int) -> Cloud:
        cloud, _ = self.protocol.sample(self.blocks[self._block(number)], generator(self.seed, Stream.TRAINING, number))
        return relabel(cloud, self._table)

    def describe(self, number: int) -> str:
        return self.blocks.names[self._block(number)]

    def _block(self, number: int) -> int:
        return self._order(number // self.epoch)[number % self.epoch]


def _label_table(dataset: Dataset, classes: Sequence[int], first: int = 1) -> np.ndarray:
    """Return a table for `relabel` that numbers the classes from `first`, keeps -1, and gives 0 to all else."""
    table = np.zeros(len(dataset.class_names) + 1, dtype=np.int64)
    table[list(classes)] = np.arange(first, first + len(classes))
    table[-1] = -1
    return table
