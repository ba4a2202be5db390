"""Saved episodes: the .h5 files of AttMPTI and QGE, and the .pt files of COSeg."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from fastproto.data.damage import parsing
from fastproto.data.datasets import Dataset
from fastproto.data.episodes import Episode
from fastproto.data.loading import ahead
from fastproto.data.pickles import load_plain
from fastproto.data.protocols import Cloud, nine_channels

H5_ARRAYS = ("support_ptclouds", "support_masks", "query_ptclouds", "query_labels", "sampled_classes")
PT_ENTRIES = ("support_feat", "support_label", "query_feat", "query_label", "sampled_classes")
LEAK_CHANCE = 1e-4


class _Content(NamedTuple):
    """A file's clouds (points, 9) with their masks or labels, by way and then by shot."""

    support: list[np.ndarray]
    masks: list[np.ndarray]
    query: list[np.ndarray]
    labels: list[np.ndarray]
    classes: np.ndarray


class SavedEpisodes:
    """The episodes of a folder, in the order of their numbers. Every file is checked on opening."""

    def __init__(self, folder: Path, dataset: Dataset, workers: int = 0) -> None:
        self.dataset = dataset
        classic, corrected = (list(folder.glob(f"[!.]*{suffix}")) for suffix in (".h5", ".pt"))
        if bool(classic) == bool(corrected):
            raise ValueError(f"{folder} holds {'both .h5 and' if classic else 'no .h5 episodes and no'} .pt episodes")
        self.ragged = bool(corrected)
        self.paths = sorted(classic + corrected, key=lambda path: (len(path.stem), path.stem))
        classes: dict[int, None] = {}
        shapes, leaks, self.points = set(), [], 0
        episodes = ahead(self.__getitem__, range(len(self)), workers)
        for episode in tqdm(episodes, "checking", len(self), unit="file", leave=False, disable=None):
            classes |= dict.fromkeys(episode.classes)
            shapes.add((len(episode.query), len(episode.support) // len(episode.query)))
            self.points = max(self.points, *(len(cloud.labels) for cloud in episode.query))
            leaks += [shows_leak(cloud.labels == way) for way, cloud in enumerate(episode.query, start=1)]
        if len(shapes) > 1:
            raise ValueError(f"{folder} mixes episodes of different (ways, shots): {sorted(shapes)}")
        self.classes, (self.ways, self.shots) = tuple(classes), shapes.pop()
        # COSeg's clouds come in voxel order, where a run of one class at the start says nothing.
        self.leaking = bool(classic) and sum(leaks) > len(leaks) / 2

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: int) -> Episode:
        return read_episode(self.paths[number], self.dataset)

    def __iter__(self) -> Iterator[Episode]:
        return (self[number] for number in range(len(self)))


def shows_leak(foreground: np.ndarray) -> bool:
    """Return whether a cloud starts with a longer run of foreground than a blind draw would give."""
    return bool(foreground.mean() ** foreground.argmin() < LEAK_CHANCE)


def read_episode(path: Path, dataset: Dataset) -> Episode:
    support, masks, query, labels, classes = _read_pt(path) if path.suffix == ".pt" else _read_h5(path)
    ways, shots = len(query), len(support) // len(query)
    if not all(np.isfinite(points).all() for points in support + query):
        raise ValueError(f"{path} holds NaN or infinite points")
    if not all(np.isin(values, range(ways + 1)).all() for values in masks + labels):
        raise ValueError(f"{path} has masks or labels outside 0 to {ways}")
    if len(np.intersect1d(classes, range(len(dataset.class_names)))) < ways:
        raise ValueError(f"{path} has classes {classes.tolist()}, which are not distinct ids of {dataset.name}")

    # Masks are binary, except QGE's. Those hold episode labels, and another way's points belong to neither side.
    binary, support_labels = max(mask.max() for mask in masks) <= 1, []
    for index, mask in enumerate(masks):
        way = index // shots + 1
        support_labels.append(np.where(mask == (1 if binary else way), way, np.where(mask == 0, 0, -1)))
    if len({int(values.max()) for values in support_labels} - {0, -1}) < ways:
        raise ValueError(f"{path} has a way with no foreground in its support")
    return Episode(path.stem, tuple(map(int, classes)), _clouds(support, support_labels), _clouds(query, labels))


def _read_h5(path: Path) -> _Content:
    import h5py

    with parsing(path, "cannot be read as HDF5"), h5py.File(path, "r") as file:
        content = {name: np.asarray(file[name]) for name in H5_ARRAYS if name in file}
    support, masks, query, labels, classes = _entries(path, content, H5_ARRAYS)
    if not (
        classes.ndim == 1
        and (masks.ndim, labels.ndim) == (3, 2)
        and min(masks.size, labels.size) > 0
        and (support.shape, query.shape) == ((*masks.shape, 9), (*labels.shape, 9))
        and len(masks) == len(labels) == classes.size
    ):
        raise ValueError(
            f"{path} has support {support.shape}, masks {masks.shape}, query {query.shape}, labels {labels.shape} and "
            f"classes {classes.shape}; expected (N, K, P, 9), (N, K, P), (N, P, 9), (N, P) and (N,)"
        )
    return _Content([*np.concatenate(support)], [*np.concatenate(masks)], [*query], [*labels], classes)


def _read_pt(path: Path) -> _Content:
    *lists, classes = _entries(path, load_plain(path, path.read_bytes()), PT_ENTRIES)
    expected = "expected lists of N x K support and N query clouds (points, 6), their labels (points,), and N classes"
    with parsing(path, f"is not an episode ({expected})"):
        support, masks, query, labels = ([np.asarray(part) for part in parts] for parts in lists)
        classes = np.asarray(classes)
    if not (
        classes.shape == (len(query),) == (len(labels),) != (0,)
        and len(support) == len(masks) > 0
        and len(support) % len(query) == 0
        and all(values.ndim == 1 and values.size for values in masks + labels)
        and [points.shape for points in support + query] == [(len(values), 6) for values in masks + labels]
    ):
        found = [[array.shape for array in part] for part in (support, masks, query, labels)]
        raise ValueError(f"{path} holds the shapes {found} and classes {classes.shape}; {expected}")
    support, query = ([nine_channels(*np.split(points.T.copy(), 2)) for points in part] for part in (support, query))
    return _Content(support, masks, query, labels, classes)


def _entries(path: Path, content: Any, names: Sequence[str]) -> list[Any]:
    if missing := [name for name in names if not isinstance(content, dict) or name not in content]:
        raise ValueError(f"{path} is not an episode: it lacks {', '.join(missing)}")
    return [content[name] for name in names]


def _clouds(points: list[np.ndarray], labels: list[np.ndarray]) -> list[Cloud]:
    return [Cloud(p.astype(np.float32, copy=False), n.astype(np.int64)) for p, n in zip(points, labels, strict=True)]
