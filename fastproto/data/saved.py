"""Episodes saved as .h5 files by AttMPTI's or QGE's code."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastproto.data.datasets import Dataset
from fastproto.data.episodes import Episode
from fastproto.data.protocols import Cloud

ARRAYS = ("support_ptclouds", "support_masks", "query_ptclouds", "query_labels", "sampled_classes")
LEAK_CHANCE = 1e-4


class SavedEpisodes:
    """The episodes of a folder, in the order of their numbers. Every file is checked on opening."""

    def __init__(self, folder: Path, dataset: Dataset) -> None:
        self.dataset = dataset
        self.paths = sorted(folder.glob("[!.]*.h5"), key=lambda path: (len(path.stem), path.stem))
        if not self.paths:
            raise ValueError(f"{folder} holds no .h5 episodes")
        classes: dict[int, None] = {}
        shapes, leaks = set(), []
        for episode in self:
            classes |= dict.fromkeys(episode.classes)
            shapes.add((len(episode.query), len(episode.support) // len(episode.query), len(episode.query[0].labels)))
            leaks += [shows_leak(cloud.labels == way) for way, cloud in enumerate(episode.query, start=1)]
        if len(shapes) > 1:
            raise ValueError(f"{folder} mixes episodes of different (ways, shots, points): {sorted(shapes)}")
        self.classes = tuple(classes)
        self.ways, self.shots, self.points = shapes.pop()
        self.leaking = sum(leaks) > len(leaks) / 2

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[Episode]:
        return (read_episode(path, self.dataset) for path in self.paths)


def shows_leak(foreground: np.ndarray) -> bool:
    """Return whether a cloud starts with a longer run of foreground than a blind draw would give."""
    return bool(foreground.mean() ** foreground.argmin() < LEAK_CHANCE)


def read_episode(path: Path, dataset: Dataset) -> Episode:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            if missing := [name for name in ARRAYS if name not in file]:
                raise ValueError(f"{path} is not an episode: it lacks {', '.join(missing)}")
            support, masks, query, labels, classes = (np.asarray(file[name]) for name in ARRAYS)
    except OSError as error:
        raise ValueError(f"{path} cannot be read as HDF5: {error}") from error

    ways = classes.size
    if not (
        classes.ndim == 1
        and (masks.ndim, labels.ndim) == (3, 2)
        and min(masks.size, labels.size) > 0
        and (support.shape, query.shape) == ((*masks.shape, 9), (*labels.shape, 9))
        and len(masks) == len(labels) == ways
    ):
        raise ValueError(
            f"{path} has support {support.shape}, masks {masks.shape}, query {query.shape}, labels {labels.shape} and "
            f"classes {classes.shape}; expected (N, K, P, 9), (N, K, P), (N, P, 9), (N, P) and (N,)"
        )
    if not (np.isfinite(support).all() and np.isfinite(query).all()):
        raise ValueError(f"{path} holds NaN or infinite points")
    if not all(np.isin(values, range(ways + 1)).all() for values in (masks, labels)):
        raise ValueError(f"{path} has masks or labels outside 0 to {ways}")
    if len(np.intersect1d(classes, range(len(dataset.class_names)))) < ways:
        raise ValueError(f"{path} has classes {classes.tolist()}, which are not distinct ids of {dataset.name}")

    # AttMPTI's masks are binary. QGE's hold episode labels, and another way's points belong to neither side.
    way = np.arange(1, ways + 1)[:, None, None]
    foreground = masks == (way if masks.max() > 1 else 1)
    if not foreground.any(axis=(1, 2)).all():
        raise ValueError(f"{path} has a way with no foreground in its support")
    support_labels = np.where(foreground, way, np.where(masks == 0, 0, -1))
    return Episode(path.stem, tuple(map(int, classes)), _clouds(support, support_labels), _clouds(query, labels))


def _clouds(points: np.ndarray, labels: np.ndarray) -> list[Cloud]:
    labels = labels.astype(np.int64).reshape(-1, labels.shape[-1])
    return list(map(Cloud, points.astype(np.float32).reshape(*labels.shape, 9), labels))
